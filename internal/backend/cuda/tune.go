package cuda

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/progress"
)

// probeInputs are random numbers of either sign and several exponents. Nearly every addition of them rounds, so
// a kernel that adds in another order gives other bits.
var probeInputs = map[arith.DType]graph.Random{
	arith.BF16: {Keep: 0x83ff_83ff_83ff_83ff, Set: 0x3c00_3c00_3c00_3c00},
	arith.F16:  {Keep: 0x9fff_9fff_9fff_9fff, Set: 0x2000_2000_2000_2000},
	arith.F32:  {Keep: 0x83ff_ffff_83ff_ffff, Set: 0x3c00_0000_3c00_0000},
	arith.FP8:  {Keep: 0x9f9f_9f9f_9f9f_9f9f, Set: 0x2020_2020_2020_2020},
}

// A tuner settles every choice at start-up. It admits a candidate only if the candidate gives the baseline's bits
// on this device, for this shape and bucket, and it picks the fastest of those admitted.
//
// It runs before the first step, so it may overwrite the activations, the step's tables and the KV cache.
type tuner struct {
	*plan
	log     *slog.Logger // may be nil
	shuffle *rand.Rand   // as in Options
	guard   *Guard       // as in Options
	// cacheDir is empty if choices are not kept. platform is part of their key.
	cacheDir, platform string
	// owner outlives the tuner, and keeps the cuBLASLt algorithms. All probes run on scratch.
	owner, scratch *queue
	frame          *frame
	sums           driver.Pinned

	// filled has the matrices that hold probe inputs, and stepRows is the row count in the device's kernel.Step.
	filled   map[view]bool
	stepRows int
	// turn rotates through the layers, so that a timed run never finds its weights in the L2 cache.
	turn int
	// revoked is set if a fast kernel has failed, and the guard could not restart the process.
	revoked error
}

func newTuner(p *plan, owner, scratch *queue) *tuner {
	return &tuner{plan: p, owner: owner, scratch: scratch, filled: map[view]bool{},
		frame: newFrame(scratch.Stream, 64<<10), sums: scratch.Pin(8 * checksumBlocks(p.card))}
}

func (e *Executor) tune(o Options) error {
	scratch := e.queue.gpu.newQueue()
	defer scratch.Close()
	t := newTuner(e.plan, e.queue, scratch)
	t.log, t.shuffle, t.guard = o.Log, e.shuffle, o.Guard
	if o.CacheTuning && o.Shuffle == nil {
		t.cacheDir = scratch.gpu.builder.CacheDir
		t.platform = scratch.gpu.platform()
	}
	for family := range e.fastSpecs() {
		t.watch(family, "setting it up", func() { e.fillFastConstants(scratch, family) })
	}
	tuning := scratch.gpu.Progress.Begin(progress.Tuning, len(e.choices))
	defer tuning.End()
	for _, c := range e.choices {
		t.filled = map[view]bool{}
		err := c.tune(t)
		if err := cmp.Or(t.revoked, err); err != nil {
			return err
		}
		tuning.Add(1)
	}
	return scratch.Finish()
}

// watch runs work that involves a family, which is empty for a plain kernel. A probe can miss a rare race, so if the
// work fails or hangs although the guard has passed the family, the guard revokes it.
func (t *tuner) watch(family, subject string, work func()) {
	if family == "" || t.guard == nil || t.scratch.Finish() != nil {
		work()
		return
	}
	hung := time.AfterFunc(t.guard.Timeout, func() {
		err := t.guard.revoke(family, fmt.Sprintf("%s did not end within %v", subject, t.guard.Timeout))
		t.guard.log.Error("the GPU hangs", "cause", err)
	})
	work()
	err := t.scratch.Finish()
	hung.Stop()
	if err != nil && !driver.OutOfMemory(err) {
		t.revoked = t.guard.revoke(family, fmt.Sprintf("%s failed: %v", subject, err))
	}
}

// watch is tuner.watch for work that runs a candidate.
func (c *choice[S, C]) watch(t *tuner, k C, rows int, work func()) {
	t.watch(familyOf(k), c.subject(k, rows), work)
}

func (c *choice[S, C]) subject(k C, rows int) string {
	return fmt.Sprintf("%v on %d rows of the %v", k, rows, c.layers[0])
}

func (c *choice[S, C]) tune(t *tuner) error {
	path := c.cachePath(t)
	if path != "" && c.restore(t, path) {
		return t.scratch.Err()
	}
	offered := len(c.candidates)
	if err := c.measure(t); err != nil {
		return err
	}
	// A choice that has refused a kernel is not kept, so that every start warns of it.
	if path != "" && len(c.candidates) == offered {
		c.save(path)
	}
	return nil
}

func (c *choice[S, C]) measure(t *tuner) error {
	layer := c.layers[0]
	outgrown := map[C]bool{}
	for i, rows := range c.buckets {
		own := slices.DeleteFunc(slices.Clone(c.candidates), func(k C) bool {
			return outgrown[k] || !k.supports(t.card, layer, rows)
		})
		if t.shuffle != nil {
			c.chosen[i] = c.pickAtRandom(t, own, rows)
			continue
		}
		own, wrong := c.admit(t, layer, own, rows)
		if err := t.scratch.Err(); err != nil {
			return err
		}
		for _, k := range wrong {
			if err := c.refuse(t, k, rows); err != nil {
				return err
			}
		}
		if len(own) == 0 {
			own = []C{c.baseline}
		}
		all := slices.Concat(own, c.admitLibrary(t, rows))
		if len(all) == 1 {
			c.chosen[i] = all[0]
			continue
		}

		times := c.time(t, all, rows)
		c.chosen[i] = all[slices.Index(times, slices.Min(times))]
		best := slices.Min(times[:len(own)])
		leader := own[slices.Index(times, best)]
		for j, k := range own {
			outgrown[k] = times[j] > best*3/2 && k.cost() > leader.cost()
		}
	}
	return t.scratch.Err()
}

// pickAtRandom does not compare the bits of our own kernels, because that is the caller's test. It tries cuBLASLt
// on one bucket in five.
func (c *choice[S, C]) pickAtRandom(t *tuner, own []C, rows int) C {
	if c.library != nil && t.shuffle.IntN(5) == 0 {
		if library := c.admitLibrary(t, rows); len(library) > 0 {
			return library[t.shuffle.IntN(len(library))]
		}
	}
	if len(own) == 0 {
		return c.baseline
	}
	return own[t.shuffle.IntN(len(own))]
}

// admit divides candidates into those that give the baseline's bits and those that do not.
func (c *choice[S, C]) admit(t *tuner, layer S, candidates []C, rows int) (same, different []C) {
	if !slices.ContainsFunc(candidates, func(k C) bool { return k != c.baseline }) {
		return candidates, nil
	}
	want := c.bits(t, layer, c.baseline, rows)
	for _, k := range candidates {
		got := want
		if k != c.baseline {
			c.watch(t, k, rows, func() { got = c.bits(t, layer, k, rows) })
		}
		if got == want {
			same = append(same, k)
		} else {
			different = append(different, k)
		}
	}
	return same, different
}

// admitLibrary drops the library's other algorithms without a warning, since cuBLASLt promises no order of sums.
func (c *choice[S, C]) admitLibrary(t *tuner, rows int) []C {
	if c.library == nil {
		return nil
	}
	probe, found := c.askLibrary(t, rows)
	same, _ := c.admit(t, probe, found, rows)
	return same
}

// askLibrary is c.library, without the algorithms that a guard has not passed.
func (c *choice[S, C]) askLibrary(t *tuner, rows int) (probe S, found []C) {
	layer := c.layers[0]
	t.watch(c.libraryFamily, fmt.Sprintf("looking for algorithms for %d rows of the %v", rows, layer), func() {
		probe, found = c.library(t, layer, rows)
	})
	return probe, slices.DeleteFunc(found, func(k C) bool {
		return c.algorithms != nil && !slices.Contains(c.algorithms, identify(k, layer))
	})
}

// refuse withdraws a candidate with wrong bits from every bucket, including those in which it has passed.
//
// If the candidate is compiled from the baseline's own source, that source disagrees with itself. The baseline
// cannot be trusted either, so the model must not be served.
func (c *choice[S, C]) refuse(t *tuner, wrong C, rows int) error {
	layer := c.layers[0]
	if wrong.kernel(layer).Name == c.baseline.kernel(layer).Name {
		return fmt.Errorf("on this GPU, %v and %v give different bits for %d rows of the %v, "+
			"so replies would not be exact; run lathe check, and report its result", wrong, c.baseline, rows, layer)
	}
	if family := familyOf(wrong); family != "" && t.guard != nil {
		return t.guard.revoke(family, c.subject(wrong, rows)+" gave different bits from its twin")
	}
	if t.log != nil {
		t.log.Warn("a kernel gives different bits from its baseline on this GPU, and will not be used",
			"kernel", wrong.kernel(layer).Name, "variant", wrong.String(), "stage", layer.String(), "rows", rows)
	}
	c.candidates = slices.DeleteFunc(slices.Clone(c.candidates), func(k C) bool { return k == wrong })
	for i, k := range c.chosen {
		if k == wrong {
			c.chosen[i] = c.baseline
		}
	}
	return nil
}

// time returns each candidate's mean time on a few layers.
func (c *choice[S, C]) time(t *tuner, candidates []C, rows int) []time.Duration {
	var times []time.Duration
	for _, k := range candidates {
		tasks := make([]*task, min(max(1024/rows, 2), 8))
		for i := range tasks {
			t.turn++
			layer := c.layers[t.turn%len(c.layers)]
			t.willOverwrite(layer.prepareProbe(t, k, rows))
			tasks[i] = c.task(layer, k)
		}
		c.watch(t, k, rows, func() { times = append(times, t.scratch.time(tasks, rows)) })
	}
	return times
}

// bits returns a hash of what a candidate computes.
func (c *choice[S, C]) bits(t *tuner, layer S, k C, rows int) uint64 {
	outputs := slices.DeleteFunc(layer.prepareProbe(t, k, rows), func(r region) bool { return r.rows == 0 })
	t.willOverwrite(outputs)
	for _, r := range outputs {
		t.scratch.Zero(r.address(), r.rows*r.rowBytes())
	}
	layer.run(t.scratch, k, rows)
	return t.hashOf(outputs)
}

// hashOf waits for the work so far, and returns a hash of some memory.
func (t *tuner) hashOf(regions []region) (hash uint64) {
	for _, r := range regions {
		checksum(t.scratch, r.address(), r.rows*r.rowBytes(), t.sums)
		if t.scratch.Finish() != nil {
			return 0
		}
		hash = arith.SplitMix(hash, 0) // so that the regions' order counts
		for _, sum := range driver.View[uint64](t.sums) {
			hash += sum
		}
	}
	return hash
}

// willOverwrite forgets that some outputs hold probe inputs. Activations share buffers, so one layer's output may be
// another layer's input.
func (t *tuner) willOverwrite(outputs []region) {
	for _, r := range outputs {
		delete(t.filled, r.view)
	}
}

// fill puts probeInputs into the first rows of a matrix, unless they are there already.
func (t *tuner) fill(matrix view, rows int) {
	if !t.filled[matrix] {
		t.filled[matrix] = true
		randomize(t.scratch, matrix, rows, probeInputs[matrix.format])
	}
}

// fillIndices is fill for a matrix of expert or token numbers. It calls set to fill each row.
func (t *tuner) fillIndices(matrix view, rows int, set func(row int, values []float32)) {
	if t.filled[matrix] {
		return
	}
	t.filled[matrix] = true
	values := make([]float32, rows*matrix.stride)
	for row := range rows {
		set(row, values[row*matrix.stride:][:matrix.width])
	}
	t.upload(func(f *frame) { patch(f, matrix.buffer, 0, values...) })
}

// setRows describes a step in which every value has the given rows.
func (t *tuner) setRows(rows int) {
	if t.stepRows == rows {
		return
	}
	t.stepRows = rows
	n := int32(rows)
	step := kernel.Step{Rows: n, Outputs: n, Seeds: n, Row: pointer[kernel.Row](t.rows),
		Slot: pointer[kernel.Slot](t.slots), Pages: pointer[int32](t.pages), SlotPages: int32(t.slotPages)}
	t.upload(func(f *frame) { patch(f, t.step, 0, step) })
}

// upload applies the patches that a function adds to a frame.
func (t *tuner) upload(addPatches func(*frame)) {
	_ = t.scratch.Finish() // the last upload must have left the frame; the queue keeps any error
	t.frame.rewind()
	addPatches(t.frame)
	t.frame.applyPatches(t.scratch)
}

func checksumBlocks(card *driver.Device) int { return 8 * card.SMs }

func checksum(q *queue, at driver.Address, size int, sums driver.Pinned) {
	q.launch(checksumKernel, driver.Grid{len(sums) / 8, 1}, at, int64(size/16), sums.Address())
}
