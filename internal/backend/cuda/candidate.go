package cuda

import (
	"fmt"
	"slices"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// A candidate is one kernel that can run a stage. S is one layer of that stage: a matmul, a grouped GEMM or an
// attention launch.
//
// To add a kernel, write its source, implement this interface, and list the candidate in matmulKernels,
// groupedGEMMKernels or attentionKernels. The tuner does the rest.
type candidate[S any] interface {
	// String names the candidate in logs and reports.
	fmt.Stringer
	// supports reports whether the candidate runs the layer on this card, and could be the fastest for a bucket
	// of the given rows. A candidate is compiled only if it supports some bucket.
	supports(card *driver.Device, layer S, rows int) bool
	// kernel returns the source file and the macros to compile.
	kernel(layer S) kernel.Spec
	// launch queues the compiled kernel for a bucket of the given rows.
	launch(q *queue, spec kernel.Spec, layer S, rows int)
	// cost estimates how many operands the kernel loads for each multiply-add when its tiles are full. Once a
	// candidate is far slower than a rival of lower cost, the tuner does not try it on larger buckets.
	cost() float64
}

// A fastKernel is a candidate that needs instructions or a library that only some cards have. The stage's other
// candidates are its plain twins: they run on every card, and give the same bits. A server uses a fast kernel only
// once a Guard has passed it.
type fastKernel interface {
	// family names the kernel in logs and reports, such as "wgmma attention". All its tilings share the name.
	family() string
}

// A tunable is one layer of a stage whose candidates have the type C.
type tunable[C any] interface {
	// String names the stage and its shape.
	fmt.Stringer
	// run queues the layer's work with a candidate.
	run(q *queue, c C, rows int)
	// prepareProbe gives run valid, random inputs, and returns the memory that run will write.
	prepareProbe(t *tuner, c C, rows int) []region

	// kind names the kind of stage in the log.
	kind() string
	// describe returns all that the guard's child needs to rebuild the layer.
	describe(p *plan) layerDescription
	// stageTrial gives the layer the inputs of one of the guard's trials.
	stageTrial(pr *prober, bucket, variant int) *trial
	// prepareTrial uploads whatever a candidate needs for the staged trial. It returns the work, which can be captured.
	prepareTrial(pr *prober, t *trial, c C) (work func())
}

// A region is the first rows of a matrix.
type region struct {
	view
	rows int
}

// A choice records which candidate runs each bucket, for all the layers of a stage that have one shape.
type choice[S tunable[C], C interface {
	comparable
	candidate[S]
}] struct {
	layers []S
	// shape is a struct without pointers. It has all that the choice depends on, other than the card.
	shape any
	// baseline runs every bucket on every card, and defines the bits that the candidates must give.
	baseline   C
	candidates []C
	// library, if set, returns further candidates that are known only at run time, and the form of the layer on
	// which to compare their bits.
	library func(t *tuner, layer S, rows int) (probe S, found []C)
	// libraryFamily is the family of the library's candidates, if they are fast kernels. It must be listed in
	// libraryFamilies. If a guard has restricted the choice, algorithms identifies the candidates that have passed.
	libraryFamily string
	algorithms    []string

	buckets []int
	chosen  []C // parallel to buckets; the baseline until the tuner has run
}

// add includes a layer, and lists the kernels that it may need. The first layer also hands the choice to the tuner.
func (c *choice[S, C]) add(p *plan, layer S) {
	if len(c.layers) == 0 {
		c.chosen = slices.Repeat([]C{c.baseline}, len(c.buckets))
		p.choices = append(p.choices, c)
	}
	c.layers = append(c.layers, layer)
	for _, k := range c.offered(p.card, layer, c.buckets...) {
		p.need(k.kernel(layer))
	}
}

// offered returns the baseline, and then the other candidates that support any of the buckets.
func (c *choice[S, C]) offered(card *driver.Device, layer S, buckets ...int) []C {
	found := []C{c.baseline}
	for _, k := range c.candidates {
		supports := func(rows int) bool { return k.supports(card, layer, rows) }
		if k != c.baseline && slices.ContainsFunc(buckets, supports) {
			found = append(found, k)
		}
	}
	return found
}

// at returns the candidate of the smallest bucket that holds the rows, or else that of the largest bucket.
func (c *choice[S, C]) at(rows int) C {
	i, _ := slices.BinarySearch(c.buckets, rows)
	return c.chosen[min(i, len(c.chosen)-1)]
}

// task returns work that runs a layer with the given candidate, whichever was chosen.
func (c *choice[S, C]) task(layer S, k C) *task {
	return &task{issue: func(q *queue, rows int) { layer.run(q, k, rows) }}
}
