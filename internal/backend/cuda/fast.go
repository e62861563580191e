package cuda

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// This file decides which fast kernels a plan keeps, loads those, and reports which kernels the tuner has chosen.
//
// A plan is always made with every fast kernel that the card supports, and the refused ones are withdrawn afterwards.
// Its buffers therefore do not depend on any verdict.

// anyChoice is a choice of any kind of stage.
type anyChoice interface {
	tune(*tuner) error
	// fastSpecs returns the kernels of each family that the choice may need. A library's family has none.
	fastSpecs(*driver.Device) map[string][]kernel.Spec
	withdraw(family string)
	probes(*plan) []probe
	restrict(p *plan, passed func(probe) []string)
	rivalSpecs(*driver.Device) []kernel.Spec
	runTrials(*prober) (verdict, error)
	addInUse(kernelsInUse)
}

// familyOf returns a candidate's family, or "" if it is not a fast kernel.
func familyOf(candidate any) string {
	if fast, ok := candidate.(fastKernel); ok {
		return fast.family()
	}
	return ""
}

// Families lists the families of fast kernels, for any card.
func Families() []string {
	all := slices.Concat(familiesOf(matmulKernels), familiesOf(groupedGEMMKernels), familiesOf(attentionKernels),
		libraryFamilies)
	slices.Sort(all)
	return slices.Compact(all)
}

// libraryFamilies has every value of choice.libraryFamily.
var libraryFamilies = []string{libraryExperts{}.family()}

func familiesOf[C any](candidates []C) (families []string) {
	for _, k := range candidates {
		if family := familyOf(k); family != "" {
			families = append(families, family)
		}
	}
	return families
}

func (c *choice[S, C]) fastSpecs(card *driver.Device) map[string][]kernel.Spec {
	specs := map[string][]kernel.Spec{}
	if c.library != nil && c.libraryFamily != "" {
		specs[c.libraryFamily] = nil
	}
	for _, layer := range c.layers {
		for _, k := range c.offered(card, layer, c.buckets...) {
			if family := familyOf(k); family != "" && !slices.Contains(specs[family], k.kernel(layer)) {
				specs[family] = append(specs[family], k.kernel(layer))
			}
		}
	}
	return specs
}

// withdraw must be called before the choice is tuned.
func (c *choice[S, C]) withdraw(family string) {
	c.candidates = slices.DeleteFunc(slices.Clone(c.candidates), func(k C) bool { return familyOf(k) == family })
	if c.libraryFamily == family {
		c.library = nil
	}
}

// probes returns a probe for each family on each layer.
func (c *choice[S, C]) probes(p *plan) (probes []probe) {
	for _, family := range slices.Sorted(maps.Keys(c.fastSpecs(p.card))) {
		for _, layer := range c.layers {
			probes = append(probes, probe{family, layer.describe(p)})
		}
	}
	return probes
}

// restrict keeps a fast kernel only if it has passed on every layer. passed names the kernels that have passed a probe.
func (c *choice[S, C]) restrict(p *plan, passed func(probe) []string) {
	for family := range c.fastSpecs(p.card) {
		seen := map[string]bool{}
		for i, layer := range c.layers {
			own := probe{family, layer.describe(p)}
			if seen[own.encode()] {
				continue
			}
			seen[own.encode()] = true
			names := passed(own)
			failed := func(k C) bool { return familyOf(k) == family && !slices.Contains(names, identify(k, layer)) }
			c.candidates = slices.DeleteFunc(slices.Clone(c.candidates), failed)
			if family != c.libraryFamily {
				continue
			}
			if i == 0 {
				c.algorithms = slices.Clone(names)
			}
			c.algorithms = slices.DeleteFunc(c.algorithms, func(name string) bool {
				return !slices.Contains(names, name)
			})
			if len(c.algorithms) == 0 {
				c.library = nil
			}
		}
	}
}

// fastSpecs returns the kernels of each family that the plan has not withdrawn.
func (p *plan) fastSpecs() map[string][]kernel.Spec {
	all := map[string][]kernel.Spec{}
	for _, c := range p.choices {
		for family, specs := range c.fastSpecs(p.card) {
			all[family] = append(all[family], specs...)
		}
	}
	return all
}

// plainSpecs returns the plan's other kernels. It must be called before any fast kernel is withdrawn.
func (p *plan) plainSpecs() []kernel.Spec {
	fast := slices.Concat(slices.Collect(maps.Values(p.fastSpecs()))...)
	return slices.DeleteFunc(slices.Clone(p.specs), func(spec kernel.Spec) bool { return slices.Contains(fast, spec) })
}

// loadKernels loads a plan's plain kernels, and the fast ones that the options allow. It withdraws the others.
func (g *GPU) loadKernels(p *plan, o Options) error {
	if err := g.load(p.plainSpecs()...); err != nil {
		return err
	}
	if o.Guard != nil || o.CacheTuning {
		for _, c := range p.choices {
			c.restrict(p, func(own probe) []string { return o.Guard.passed(g, own) })
		}
	}
	for family, specs := range p.fastSpecs() {
		refused, err := g.loadFast(specs)
		switch {
		case err == nil:
		case driver.OutOfMemory(err), o.Guard == nil && !refused:
			return err // without a guard, the caller is a test that must learn of a compiler's error
		case o.Guard != nil:
			return o.Guard.revoke(family, "it could not be loaded: "+err.Error())
		default:
			if o.Log != nil {
				o.Log.Warn(refusedMessage, "family", family, "cause", err)
			}
			for _, c := range p.choices {
				c.withdraw(family)
			}
		}
	}
	return nil
}

// loadFast is load for kernels that the driver may refuse, and reports whether it did. They get an owner of their own,
// because a stream is useless after an error.
func (g *GPU) loadFast(specs []kernel.Spec) (refused bool, _ error) {
	if !slices.ContainsFunc(specs, func(spec kernel.Spec) bool { _, loaded := g.functions[spec]; return !loaded }) {
		return false, nil
	}
	owner := g.NewStream()
	g.fastOwners = append(g.fastOwners, owner)
	err := g.loadInto(owner, specs)
	return owner.Err() != nil, err
}

// fastConstant plans the filling of a table that only one family reads. It is skipped if the family is withdrawn, so
// it may make driver calls that have never been tried on this card.
func (m *memory) fastConstant(family string, fill func(*queue)) {
	if m.fastConstants == nil {
		m.fastConstants = map[string][]func(*queue){}
	}
	m.fastConstants[family] = append(m.fastConstants[family], fill)
}

func (p *plan) fillFastConstants(q *queue, family string) {
	for _, fill := range p.fastConstants[family] {
		fill(q)
	}
}

// kernelsInUse has, for each kind of stage and each family, the fewest rows that the family serves in any layer.
type kernelsInUse map[string]map[string]int

func (c *choice[S, C]) addInUse(inUse kernelsInUse) {
	kind := c.layers[0].kind()
	if inUse[kind] == nil {
		inUse[kind] = map[string]int{}
	}
	from := 1
	for i, k := range c.chosen {
		name := familyOf(k)
		switch {
		case name != "":
		case k == c.baseline || slices.Contains(c.candidates, k):
			name = "mma.sync"
		default:
			name = k.String()
		}
		if known := inUse[kind][name]; known == 0 || from < known {
			inUse[kind][name] = from
		}
		from = c.buckets[i] + 1
	}
}

// KernelsInUse describes the tuner's choices, as the keys and values of a log record. A key is a kind of stage. Its
// value lists the families that serve some layer of that kind, and the rows from which they do.
func (e *Executor) KernelsInUse() (fields []any) {
	inUse := kernelsInUse{}
	for _, c := range e.choices {
		c.addInUse(inUse)
	}
	for _, kind := range slices.Sorted(maps.Keys(inUse)) {
		from := inUse[kind]
		names := slices.Sorted(maps.Keys(from))
		slices.SortStableFunc(names, func(a, b string) int { return from[a] - from[b] })
		for i, name := range names {
			if from[name] > 1 {
				names[i] = fmt.Sprintf("%s from %d rows", name, from[name])
			}
		}
		fields = append(fields, kind, strings.Join(names, ", "))
	}
	return fields
}
