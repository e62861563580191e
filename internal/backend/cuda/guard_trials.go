package cuda

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// This file compares one layer's fast kernels with their twin, in the guard's child process. The tuner compares
// kernels on typical steps. A trial is a step that is made to be awkward: its rows fill no tile, and every byte that
// a kernel must not use is poison.

// poison makes a NaN in BF16, F16, FP32 and FP8 alike.
const poison = 0xff

// trialsPerBucket counts the variants of a trial. The first has fewer rows than its bucket, and the second fills it.
const trialsPerBucket = 2

// A trial is a staged step, on which several kernels can run.
type trial struct {
	bucket, rows int
	// poisoned is the memory that is poisoned before every run, and compared the memory that must then be equal.
	poisoned, compared []region
	seqs               []trialSeq // in attention
}

// A prober runs the trials of one family on one layer.
type prober struct {
	*tuner
	family string
	report func(childReport)
	rng    *rand.Rand
}

// probeLayer gives a rebuilt plan its memory, and runs its trials. An error says nothing about the family.
func (g *GPU) probeLayer(p *plan, family string, report func(childReport)) (verdict, error) {
	q := g.newQueue()
	pr := &prober{tuner: newTuner(p, q, q), family: family, report: report, rng: rand.New(rand.NewPCG(1, 1))}
	allocate(q, slices.Concat(p.weights, p.working)...)
	for _, fill := range p.constants {
		fill(q)
	}
	pr.randomizeWeights(0)
	if err := q.Finish(); err != nil {
		return verdict{}, err
	}
	v, err := p.choices[0].runTrials(pr)
	if q.Err() == nil {
		q.Close()
	}
	return v, err
}

// runTrials tries each of our kernels on the smallest and the largest bucket that it supports. A library has other
// algorithms for each bucket, so it is tried on them all, but only the largest gets every variant.
func (c *choice[S, C]) runTrials(pr *prober) (v verdict, _ error) {
	layer := c.layers[0]
	q := pr.scratch
	var subject string
	// fast runs work that involves the family, and reports whether it has succeeded.
	fast := func(what string, work func()) bool {
		subject = what
		pr.report(childReport{Phase: runningFast, Subject: subject})
		work()
		return q.Finish() == nil
	}
	failure := func() (verdict, error) {
		if driver.OutOfMemory(q.Err()) {
			return verdict{}, q.Err()
		}
		return verdict{Refusal: fmt.Sprintf("%s failed: %v", subject, q.Err())}, nil
	}
	if !fast(fmt.Sprintf("describing the %v to it", layer), func() { pr.fillFastConstants(q, pr.family) }) {
		return failure()
	}

	var dropped []string
	for _, bucket := range c.buckets {
		kernels := c.startingOrEndingAt(pr, bucket)
		isLibrary := pr.family == c.libraryFamily
		if isLibrary && !fast(fmt.Sprintf("looking for algorithms for %d rows of the %v", bucket, layer), func() {
			pr.filled = map[view]bool{}
			_, kernels = c.library(pr.tuner, layer, bucket)
		}) {
			return failure()
		}
		variants := trialsPerBucket
		if isLibrary && bucket < c.buckets[len(c.buckets)-1] {
			variants = 1
		}
		for variant := 0; variant < variants && len(kernels) > 0; variant++ {
			pr.report(childReport{Phase: preparing})
			pr.randomizeWeights(variant)
			trial := layer.stageTrial(pr, bucket, variant)
			want := c.hashTrial(pr, trial, c.baseline, 0)
			if err := q.Finish(); err != nil {
				return verdict{}, err
			}
			for _, k := range kernels {
				same := false
				if !fast(c.subject(k, trial.rows), func() { same = c.alwaysGives(pr, trial, k, want) }) {
					return failure()
				}
				switch name := identify(k, layer); {
				case same:
					v.Passed = append(v.Passed, name)
				case isLibrary:
					dropped = append(dropped, name)
				default:
					return verdict{Refusal: subject + " gave different bits from its twin"}, nil
				}
			}
		}
	}
	v.Passed = slices.DeleteFunc(v.Passed, func(name string) bool { return slices.Contains(dropped, name) })
	v.Passed = slices.Compact(slices.Sorted(slices.Values(v.Passed)))
	v.Dropped = len(slices.Compact(slices.Sorted(slices.Values(dropped))))
	return v, nil
}

// startingOrEndingAt returns the family's candidates for which a bucket is the smallest or the largest supported.
func (c *choice[S, C]) startingOrEndingAt(pr *prober, bucket int) (found []C) {
	for _, k := range c.candidates {
		supported := slices.DeleteFunc(slices.Clone(c.buckets), func(rows int) bool {
			return familyOf(k) != pr.family || !k.supports(pr.card, c.layers[0], rows)
		})
		if len(supported) > 0 && (bucket == supported[0] || bucket == supported[len(supported)-1]) {
			found = append(found, k)
		}
	}
	return found
}

// hashTrial poisons a trial's outputs, runs a kernel, and returns a hash of the results. If there is a graph, that is
// replayed in place of the kernel's launch.
func (c *choice[S, C]) hashTrial(pr *prober, t *trial, k C, graph driver.Graph) uint64 {
	work := c.layers[0].prepareTrial(pr, t, k)
	for _, r := range t.poisoned {
		pr.poison(r)
	}
	if graph != 0 {
		pr.scratch.Replay(graph)
	} else {
		work()
	}
	return pr.hashOf(t.compared)
}

// alwaysGives runs a kernel alone, and then several times as a CUDA graph of two runs. In the graph, each launch may
// start before the previous one ends, as in a real step. A larger card gets more replays, since it has more ways to
// race. Last comes the twin again, which shows whether the kernel has damaged an input or a counter.
func (c *choice[S, C]) alwaysGives(pr *prober, t *trial, k C, want uint64) bool {
	if c.hashTrial(pr, t, k, 0) != want {
		return false
	}
	work := c.layers[0].prepareTrial(pr, t, k)
	run := &task{issue: func(*queue, int) { work() }}
	twice := pr.scratch.capture([]*task{run, run}, t.bucket)
	for range 1 + pr.card.SMs/32 {
		if c.hashTrial(pr, t, k, twice) != want {
			return false
		}
	}
	return c.hashTrial(pr, t, c.baseline, 0) == want
}

func (pr *prober) poison(r region) {
	if r.rows > 0 {
		pr.scratch.Fill(r.address(), r.rows*r.rowBytes(), poison)
	}
}

// fp8Trials make two sets of finite FP8 weights. The first has the smallest codes, among them the subnormal ones, whose
// errors would vanish in a sum with the largest.
var fp8Trials = [trialsPerBucket]graph.Random{{Keep: 0x9f9f_9f9f_9f9f_9f9f}, {Keep: 0xfefe_fefe_fefe_fefe}}

// trialScales are finite scales of each type. FP8's include zero and the subnormal numbers.
var trialScales = map[arith.DType]graph.Random{
	arith.BF16: probeInputs[arith.BF16], arith.F16: probeInputs[arith.F16], arith.F32: probeInputs[arith.F32],
	arith.FP8: fp8Trials[0], arith.E8M0: {Keep: 0x0707_0707_0707_0707, Set: 0x7878_7878_7878_7878},
}

// randomizeWeights gives every matrix, scale and bias numbers of its own.
func (pr *prober) randomizeWeights(variant int) {
	for _, at := range pr.placements {
		to, rows := at.to, at.rowCount()
		random := probeInputs[to.format]
		switch {
		case len(at.Shape) == 1:
			to.width, to.stride = at.Len(), at.Len()
		case at.table != nil: // the zero points get the bytes of scales, since any byte is a zero point
			random = trialScales[to.format]
		case at.repacked:
			to.width = to.stride
			random = graph.Random{Keep: math.MaxUint64}
		case to.format == arith.FP8:
			random = fp8Trials[variant]
		case to.format == arith.U8: // a row of the drafter's INT4 includes its scales, and such bytes make finite ones
			to.width = to.stride
			random = probeInputs[arith.FP8]
		}
		random.Seed = pr.rng.Uint64()
		randomize(pr.scratch, to, rows, random)
	}
}

// fillLive gives the first rows of an input random numbers, and poisons the others.
func (pr *prober) fillLive(input view, rows int) {
	if input.buffer == nil {
		return
	}
	random := probeInputs[input.format]
	random.Seed = pr.rng.Uint64()
	pr.scratch.Zero(input.address(), rows*input.rowBytes()) // for the padding
	randomize(pr.scratch, input, rows, random)
	pr.poison(region{input.from(rows), pr.limits.Rows - rows})
}

// liveRows returns the rows of a trial. In the first variant they are an odd number, which no tile divides.
func liveRows(bucket, variant int) int {
	if variant == 0 {
		return min(bucket, (bucket-bucket/8-1)|1)
	}
	return bucket
}

// addOutput poisons and compares a GEMM's output, to well past the bucket's last tile. A library may compute the spare
// rows of its bucket, but our kernels leave them alone.
func (t *trial) addOutput(pr *prober, out view, isLibrary bool) {
	const tallestTile = 256
	rows := min(pr.limits.Rows, t.bucket+tallestTile)
	t.poisoned = append(t.poisoned, region{out, rows})
	if isLibrary {
		t.compared = append(t.compared, region{out, t.rows}, region{out.from(t.bucket), rows - t.bucket})
	} else {
		t.compared = append(t.compared, region{out, rows})
	}
}

func (m *matmul) stageTrial(pr *prober, bucket, variant int) *trial {
	t := &trial{bucket: bucket, rows: liveRows(bucket, variant)}
	pr.fillLive(m.x, t.rows)
	t.addOutput(pr, m.out, pr.family == m.choice.libraryFamily)
	return t
}

func (m *matmul) prepareTrial(pr *prober, t *trial, k matmulKernel) (work func()) {
	pr.setRows(t.rows)
	return func() { m.run(pr.scratch, k, t.bucket) }
}

func (g *groupedGEMM) stageTrial(pr *prober, bucket, variant int) *trial {
	t := &trial{bucket: bucket, rows: liveRows(bucket, variant)}
	for _, op := range g.gemms {
		pr.fillLive(op.x, t.rows)
		t.addOutput(pr, op.out, pr.family == g.choice.libraryFamily)
	}
	if g.routed {
		delete(pr.filled, g.sort.routing)
		pr.fillIndices(g.sort.routing, g.maxRows, g.trialRouter(pr.rng, variant == 0))
	}
	return t
}

// prepareTrial clears the count of tiles, so that a kernel that does not wait for the sort finds no work.
func (g *groupedGEMM) prepareTrial(pr *prober, t *trial, k groupedGEMMKernel) (work func()) {
	pr.setRows(t.rows)
	if g.routed {
		pr.scratch.Zero(g.sort.count.at, g.sort.count.size)
	}
	return func() {
		if g.routed {
			g.sort.launch(pr.scratch, g.live(), k.tileHeight())
		}
		g.run(pr.scratch, k, t.bucket)
	}
}

// trialRouter returns a function that routes a row at random. If skewed, this rank's last expert gets every row, a
// third of the experts get none, and the loads of the rest are uneven. An assignment to another rank's expert is -1.
func (g *groupedGEMM) trialRouter(rng *rand.Rand, skewed bool) func(row int, values []float32) {
	localExperts, _, _ := g.gemms[0].Matrix.Matrices()
	hot := localExperts - 1
	var pool []int
	for expert, spare := 0, g.experts-g.assignments; expert < g.experts; expert++ {
		if skewed && expert%3 == 0 && expert != hot && spare > 0 {
			spare--
		} else {
			pool = append(pool, expert)
		}
	}
	return func(_ int, values []float32) {
		left := slices.Clone(pool)
		for n, i := range rng.Perm(g.assignments) {
			at := rng.IntN(len(left))
			if skewed {
				at = min(at, rng.IntN(len(left)))
			}
			if skewed && n == 0 && g.assignments > 1 {
				at = slices.Index(left, hot)
			}
			values[i] = 1
			values[g.assignments+i] = float32(left[at])
			if left[at] >= localExperts {
				values[i] = 0
				values[g.assignments+i] = -1
			}
			left = slices.Delete(left, at, at+1)
		}
	}
}
