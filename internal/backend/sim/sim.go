// Package sim is a back end that computes nothing. It charges each batch to a virtual clock by a
// roofline model, and answers with arbitrary tokens.
package sim

import (
	"cmp"
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Model prices steps of one program on some devices.
type Model struct {
	Hardware
	// Devices share each layer, as under tensor parallelism.
	Devices int
	Work    graph.Work
	Cache   arith.Format
}

// Load is the size of a step.
type Load struct {
	Seqs, Rows, Outputs int
	// Keys counts the tokens in all its contexts, and Pairs those that each row sees. Under sparse
	// attention, only Attended of the pairs are more than scored.
	Keys, Pairs, Attended int
	// Copies counts those within the device.
	Copies int
	// Of its copies between host and device, Before delay the rows, and Beside do not.
	Before, Beside int
}

// bytes returns one device's share of some numbers in the cache. Key heads are repeated if devices outnumber them.
func (m Model) bytes(numbers int) float64 {
	return float64(numbers*m.Cache.Size()) / float64(max(1, min(m.Devices, m.Work.KVHeads)))
}

func (m Model) pageBytes() float64 {
	return graph.PageTokens * m.bytes(m.Work.TokenState+m.Work.IndexState)
}

// CopySeconds returns the time to move a page between host and device.
func (m Model) CopySeconds() float64 { return m.pageBytes() / m.Bus }

// Seconds returns a step's time.
func (m Model) Seconds(l Load) float64 {
	w, n := m.Work, float64(m.Devices)
	roof := func(bytes, flops float64) float64 { return Overlap(bytes/m.Bandwidth, flops/m.Flops/n, m.Sharpness) }
	rows := 2 * float64(l.Copies) * m.pageBytes() / m.Bandwidth
	if l.Rows > 0 {
		states := float64(2*4*l.Seqs*w.SequenceState) / n / m.Bandwidth // read and written
		rows += float64(w.Layers)*m.LayerSeconds + states + roof(w.StepWeights(l.Rows)/n, float64(l.Rows)*float64(w.RowFlops)) +
			roof(m.bytes(min(l.Keys, l.Attended)*w.TokenState+l.Keys*w.IndexState),
				(float64(l.Attended)*float64(w.PairFlops)+float64(l.Pairs)*float64(w.IndexFlops))/attentionShare)
	}
	if l.Outputs > 0 {
		rows += roof(float64(w.OutputWeights)/n, float64(l.Outputs)*float64(w.OutputFlops))
	}
	if l.Rows > 0 && m.Devices > 1 {
		// Twice in a layer, each device sends and receives its share of the rows' 16-bit sums.
		rows += 2 * float64(w.Layers) * (exchangeSeconds + 2*(n-1)/n*float64(2*l.Rows*w.Width)/m.Link)
	}
	return float64(l.Before)*m.CopySeconds() + max(rows, float64(l.Beside)*m.CopySeconds())
}

// Overlap returns the time of reading and arithmetic together. Where they take about as long, neither hides
// the other wholly: a sharpness of one adds them, and of two gives the hypotenuse.
func Overlap(reading, arithmetic, sharpness float64) float64 {
	return math.Pow(math.Pow(reading, sharpness)+math.Pow(arithmetic, sharpness), 1/sharpness)
}

// Executor implements backend.Executor.
type Executor struct {
	host.Queue
	// Now is the clock, in seconds. Wait advances it, and so may the caller.
	Now float64

	model      Model
	computed   []int // by slot
	sampled    uint64
	statePages int
}

// New returns an executor at time zero.
func New(m Model, limits backend.Limits, statePages int) *Executor {
	return &Executor{model: m, statePages: statePages, computed: make([]int, limits.Slots)}
}

// Wait implements backend.Executor. It rejects every draft.
func (e *Executor) Wait() error {
	b := e.Next()
	l := Load{Seqs: len(b.Seqs), Outputs: len(b.Results), Copies: len(b.Copies), Before: len(b.Evictions), Beside: len(b.Saves) + len(b.Loads)}
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		if seq.Open != nil {
			e.computed[seq.Slot] = seq.Open.Computed
		}
		before, rows := e.computed[seq.Slot], seq.Rows+len(seq.Drafts)
		pairs := rows*before + rows*(rows+1)/2
		l.Rows, l.Keys, l.Pairs = l.Rows+rows, l.Keys+before+rows, l.Pairs+pairs
		l.Attended += min(pairs, rows*cmp.Or(e.model.Work.Sparse, pairs))
		e.computed[seq.Slot], seq.Yield = before+seq.Rows, seq.Outputs
	}
	for i := range b.Results {
		e.sampled++
		b.Results[i].Scored = sample.Scored{Token: int32(arith.SplitMix(0, e.sampled) >> 48)}
	}
	e.Now += e.model.Seconds(l)
	return nil
}

// StatePages implements backend.Executor.
func (e *Executor) StatePages() int { return e.statePages }

// HostPage implements backend.Executor. Pages have no contents here.
func (e *Executor) HostPage(int32) []byte { return nil }

// Close implements backend.Executor.
func (e *Executor) Close() {}
