package spec

import (
	"math"
	"math/bits"
	"slices"

	"lathe/internal/graph"
)

// A costModel estimates the time of the target model's and the drafter's forward passes. Its unit is the time to read
// one byte.
//
// A cost is a roofline estimate times a correction that is learned from the times of real steps. The chooser only
// compares costs, so the corrections are learned from ratios of times. A machine that slows down as a whole therefore
// does not disturb them.
type costModel struct {
	target       graph.Work
	drafters     [graph.MaxDrafters]graph.Work
	flopsPerByte float64
	// blockRows is the rows that a sequence has in each drafter's pass, or zero if that is not a block drafter.
	blockRows [graph.MaxDrafters]int

	// rises define the target model's correction, whose logarithm is piecewise linear in the number of rows. rises[i]
	// is how much that logarithm grows from knots[i] to knots[i+1].
	rises [len(knots) - 1]logEstimate
	// drafterCorrections are indexed by drafter, and then by the bit length of the number of drafting sequences.
	drafterCorrections [graph.MaxDrafters][16]logEstimate

	// previous is the last step that observeTarget saw.
	previous struct {
		seqs, rows int
		logRatio   float64 // log(seconds / roofline)
	}
}

// A logEstimate is a learned logarithm.
type logEstimate struct {
	log   float64
	steps float64 // about how many steps log rests on
}

const (
	// costMemory caps logEstimate.steps, so that an estimate keeps adapting.
	costMemory = 24
	// maxLogError limits how far one slow or fast step can move an estimate.
	maxLogError = 0.25
)

// knots are the numbers of rows at which the target model's correction can change slope.
var knots = [...]int{1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1 << 20}

// A load describes the decoding sequences of a step.
type load struct {
	seqs        int
	meanContext float64 // in tokens
}

// roofline estimates the cost of a forward pass. Memory traffic and arithmetic overlap only partly, so the two are
// combined with Hypot, which is a smooth maximum.
func roofline(w *graph.Work, flopsPerByte float64, l load, rows int) float64 {
	n := float64(rows)
	keys := meanKeys(w, l)

	weightBytes := w.StepWeights(rows) + float64(w.OutputWeights)
	matmulFlops := n * float64(w.RowFlops+w.OutputFlops)
	matmuls := math.Hypot(weightBytes, matmulFlops/flopsPerByte)

	// The KV cache is taken to have two bytes a number.
	cacheBytes := 2 * float64(l.seqs) * (keys*float64(w.TokenState) + l.meanContext*float64(w.IndexState))
	attention := math.Hypot(cacheBytes, n*attentionFlops(w, l)/flopsPerByte)

	// Recurrent state is FP32, and is both read and written.
	stateBytes := 8 * float64(l.seqs*w.SequenceState)
	return matmuls + attention + stateBytes
}

// meanKeys returns the number of keys to which a row attends, averaged over the layers.
func meanKeys(w *graph.Work, l load) float64 {
	keys := w.MeanKeys(l.meanContext)
	if w.MaxSparseKeys > 0 {
		return min(keys, float64(w.MaxSparseKeys))
	}
	return keys
}

// attentionFlops returns the arithmetic of one row's attention.
func attentionFlops(w *graph.Work, l load) float64 {
	return meanKeys(w, l)*float64(w.PairFlops) + l.meanContext*float64(w.IndexFlops)
}

// knotPosition returns a number of rows as a fractional index into knots.
func knotPosition(rows int) float64 {
	i, _ := slices.BinarySearch(knots[1:], rows)
	return float64(i) + float64(rows-knots[i])/float64(knots[i+1]-knots[i])
}

// fractionBelow returns how much of the segment from knot i to knot i+1 lies below a knotPosition.
func fractionBelow(i int, position float64) float64 { return min(max(position-float64(i), 0), 1) }

func clampLogError(logError float64) float64 { return min(max(logError, -maxLogError), maxLogError) }

// logCorrection returns the logarithm of the target model's correction for a number of rows.
func (c *costModel) logCorrection(rows int) (log float64) {
	position := knotPosition(rows)
	for i := 0; float64(i) < position; i++ {
		log += c.rises[i].log * fractionBelow(i, position)
	}
	return log
}

func (c *costModel) drafterCorrection(drafter, seqs int) *logEstimate {
	corrections := &c.drafterCorrections[drafter]
	return &corrections[bits.Len(uint(seqs))%len(corrections)]
}

// targetPass returns the cost of running the target model on a number of rows, drafts included.
func (c *costModel) targetPass(l load, rows int) float64 {
	return roofline(&c.target, c.flopsPerByte, l, rows) * math.Exp(c.logCorrection(rows))
}

// drafterPass returns the cost of making one device draft, or one block, for each of a number of sequences.
func (c *costModel) drafterPass(drafter int, l load, seqs int) float64 {
	l.seqs = seqs
	rows := seqs * max(c.blockRows[drafter], 1)
	return roofline(&c.drafters[drafter], c.flopsPerByte, l, rows) * math.Exp(c.drafterCorrection(drafter, seqs).log)
}

// expectCascade starts the estimates of a self-drafter, if there is one, from two drafts a pass. The CPU gets about
// that many when a draft model guesses for it.
func (c *costModel) expectCascade(selfDrafter int) {
	if selfDrafter < 0 {
		return
	}
	for seqs := range c.drafterCorrections[selfDrafter] {
		c.drafterCorrections[selfDrafter][seqs].log = -math.Ln2
	}
}

// computeBoundRow returns the cost of one more row in a compute-bound step.
func (c *costModel) computeBoundRow(l load) float64 {
	return (float64(c.target.RowFlops+c.target.OutputFlops) + attentionFlops(&c.target, l)) / c.flopsPerByte
}

// stateReplay returns the cost of replaying accepted rows into the recurrent state of a number of sequences, which
// reads that FP32 state once more.
func (c *costModel) stateReplay(seqs int) float64 { return 4 * float64(seqs*c.target.SequenceState) }

// observeTarget learns from the time of the target model's pass in a step that had only decodes. It compares the step
// with the previous step, if the two differ in their rows but not in their number of sequences. Little else changes
// between consecutive steps, so the difference in time is put down to the rows.
func (c *costModel) observeTarget(l load, rows int, seconds float64) {
	logRatio := math.Log(seconds / roofline(&c.target, c.flopsPerByte, l, rows))
	previous := &c.previous
	from := knotPosition(max(previous.rows, 1))
	to := knotPosition(rows)
	if previous.seqs == l.seqs && from != to {
		logError := clampLogError(logRatio - previous.logRatio - c.logCorrection(rows) + c.logCorrection(previous.rows))
		// The error is shared among the segments that lie between the two numbers of rows.
		for i := range c.rises {
			rise := &c.rises[i]
			share := (fractionBelow(i, to) - fractionBelow(i, from)) / max(math.Abs(to-from), 1)
			rise.steps = min(rise.steps+math.Abs(share), costMemory)
			rise.log += logError * share / (rise.steps + 2)
		}
	}
	previous.seqs = l.seqs
	previous.rows = rows
	previous.logRatio = logRatio
}

// observeDrafter learns from a step in which a drafter ran some passes over draftingSeqs sequences. timeRatio is the
// time of those passes divided by the time of the target model's pass.
func (c *costModel) observeDrafter(drafter int, l load, rows, draftingSeqs int, passes, timeRatio float64) {
	measured := timeRatio * c.targetPass(l, rows)
	predicted := passes * c.drafterPass(drafter, l, draftingSeqs)
	correction := c.drafterCorrection(drafter, draftingSeqs)
	correction.steps = min(correction.steps+1, costMemory)
	correction.log += clampLogError(math.Log(measured/predicted)) / (correction.steps/2 + 1)
}
