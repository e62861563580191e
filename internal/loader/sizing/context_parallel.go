package sizing

import (
	"cmp"

	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/parallel"
)

// contextsToFit is how many contexts of the longest length the KV cache must hold, with a whole copy on every rank,
// for that layout to be the default. One would not be enough: the choice leaves out the drafter and the vision tower,
// and the longest context must still fit once they have taken their memory.
const contextsToFit = 2

// ChoosesContextRanks reports whether DefaultLayout has a choice to make: several ranks serve a latent cache, and the
// user has not said how many of them split it.
func (o Options) ChoosesContextRanks(m *model.Model) bool {
	return o.Layout.Context == 0 && o.Layout.Ranks > 1 && parallel.Latent(m.Program)
}

// DefaultLayout returns o.Layout with the default for --decode-context-parallel-size, unless the user gave that flag.
// m must have no drafter.
//
// If contexts fit with a copy of the latent cache on every GPU, the result has a Context of 1, which needs only two
// collectives in a layer. Otherwise Context stays zero, so all the ranks split the cache. The CPU always splits it,
// because its ranks share one memory.
//
// The layout affects the bits of the results. So the choice depends on the GPU's total memory, and neither on the
// memory that happens to be free nor on speculative decoding.
func (o Options) DefaultLayout(m *model.Model, d Device) parallel.Layout {
	if !o.ChoosesContextRanks(m) || d.Defaults().GPUMemory == 0 {
		return o.Layout
	}
	copied := o.Layout
	copied.Context = 1
	if o.contextsFit(m, copied, d) {
		return copied
	}
	return o.Layout
}

// contextsFit reports whether a GPU's KV cache would hold contextsToFit of the longest contexts in a layout. It is
// false if the model cannot be sized at all, and Size then reports why.
func (o Options) contextsFit(m *model.Model, layout parallel.Layout, d Device) bool {
	program, err := parallel.Rank(m.Program, layout, 0)
	if err != nil {
		return false
	}
	defaults := d.Defaults()
	limits := o.stepLimits(program, defaults, false)
	limits.Context = min(cmp.Or(o.MaxModelLen, m.MaxLen), m.MaxLen)
	groups, _ := program.CacheGroups()
	limits.Pages = contextsToFit * groups.Pages(limits.Context)
	var demand capacity.Demand
	if _, err := d.Measure(program, limits, &demand); err != nil {
		return false
	}
	budget := int(o.GPUShare()*float64(defaults.GPUMemory)) - CUDAContextBytes(layout.Ranks)
	cacheBytes := cmp.Or(o.CacheBytes, budget-demand.Weights-demand.Working)
	return cacheBytes >= (limits.Pages+contextsToFit*demand.StatePages)*demand.Page
}
