package sim

import (
	"cmp"
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
)

// Model estimates the time of a program's steps.
type Model struct {
	Kernels Kernels
	// Bus is the bytes a second between the device and the host.
	Bus     float64
	Target  Pass
	Cache   arith.DType
	Drafter Drafter
}

// Drafter describes the program's drafter. It is zero if the program has none.
type Drafter struct {
	*graph.Drafter
	// DraftPass and ExtendPass are its two passes.
	DraftPass, ExtendPass Pass
	// Acceptance is the chance that a draft is accepted, given that the earlier ones were.
	Acceptance float64
}

// Load is the size of a step.
type Load struct {
	Seqs    []SeqLoad
	Outputs int
	// SpecSeqs counts the sequences with drafts.
	SpecSeqs int
	// Copies counts the pages that are copied within the device.
	Copies int
	// Evictions counts the pages that go to the host before the rows can start. Transfers counts the pages that are
	// saved or loaded while the rows are computed.
	Evictions, Transfers int
}

// A SeqLoad is one sequence's Rows, which come after its Computed tokens.
type SeqLoad struct {
	Computed, Rows int
	// Shared is the length of a prefix that an earlier decode of the step reads from the same pages.
	Shared int
}

// Uses reports whether the target model or the drafter has any work of a kind.
func (m *Model) Uses(kind backend.KernelKind) bool {
	return m.Target.Uses(kind) || m.Drafter.DraftPass.Uses(kind) || m.Drafter.ExtendPass.Uses(kind)
}

// Seconds returns the time of a step's target pass and page copies.
func (m *Model) Seconds(l Load) float64 {
	copied := 2 * float64(l.Copies) * m.pageBytes() // a copy reads and writes
	compute := m.Kernels.seconds(backend.RowKernel, Usage{Bytes: copied}) + m.passSeconds(&m.Target, l)
	return float64(l.Evictions)*m.CopySeconds() + max(compute, float64(l.Transfers)*m.CopySeconds())
}

// CopySeconds returns the time to move a page between host and device.
func (m *Model) CopySeconds() float64 { return m.pageBytes() / m.Bus }

func (m *Model) pageBytes() float64 {
	// A page holds the layers with full attention, or all layers if every one has a window.
	w := &m.Target.Work
	numbers := cmp.Or(w.TokenState-w.WindowState, w.TokenState) + w.IndexState
	return float64(graph.PageTokens * numbers * m.Cache.Size())
}

func (m *Model) passSeconds(p *Pass, l Load) (seconds float64) {
	allRows := 0
	for _, seq := range l.Seqs {
		allRows += seq.Rows
	}
	for i := range p.groups {
		g := &p.groups[i]
		rows := allRows
		if g.outputRows {
			rows = l.Outputs
		}
		switch {
		case rows == 0:
		case g.kind == backend.AllReduceKernel:
			seconds += m.Kernels.allReduceSeconds(g, rows, p.Ranks)
		case g.kind == backend.ExchangeKernel && !g.outputRows:
			seconds += m.Kernels.seconds(g.kind, m.exchangeUsage(p, g, l, rows))
		case g.kind == backend.SparseAttentionKernel && m.Kernels.SparseGatherRate > 0:
			seconds += m.sparseAttentionSeconds(g, l)
		case readsKVCache(g.kind):
			seconds += m.Kernels.seconds(g.kind, m.attentionUsage(g, l))
		default:
			seconds += m.Kernels.seconds(g.kind, m.rowUsage(g, l, rows))
		}
	}
	return seconds
}

func (k *Kernels) seconds(kind backend.KernelKind, u Usage) float64 {
	return k.Quotes[kind].seconds(u, k.Sharpness)
}

// rowUsage returns the work of a group whose cost does not depend on the context.
func (m *Model) rowUsage(g *group, l Load, rows int) Usage {
	weights := float64(g.weights)
	if g.expertShare > 0 {
		weights *= 1 - math.Pow(1-g.expertShare, float64(rows)) // if the router selects experts uniformly
	}
	stateMoves := 2 * len(l.Seqs) // each state is read and written
	if m.Kernels.RereadsState {
		stateMoves += l.SpecSeqs
	}
	rowBytes := g.activations*m.Kernels.ActivationBytes + g.sentBytes
	u := Usage{
		Launches: float64(g.launches),
		Bytes:    weights + float64(rows*rowBytes+4*stateMoves*g.sequenceState),
		Flops:    float64(rows) * float64(g.flops),
	}
	if g.kind == backend.DeltaRuleKernel {
		for _, seq := range l.Seqs {
			u.Serial = max(u.Serial, float64(g.launches*seq.Rows))
		}
	}
	return u
}

// exchangeUsage returns the work of the exchanges around attention with a sharded KV cache. A step that gathers keys
// has one more in each layer.
func (m *Model) exchangeUsage(p *Pass, g *group, l Load, rows int) Usage {
	u := m.rowUsage(g, l, rows)
	if !m.Kernels.GathersKeys || p.keyGather.Layers == 0 {
		return u
	}
	step := p.keyGather.Step(m.Cache)
	for _, seq := range l.Seqs {
		step.Offer(seq.Rows, seq.Computed+seq.Rows)
	}
	if saving := step.Saving(); saving > 0 {
		u.Bytes -= float64(saving)
		u.Launches += float64(p.keyGather.Layers)
	}
	return u
}

// attentionUsage returns the work of a group that reads the KV cache.
func (m *Model) attentionUsage(g *group, l Load) Usage {
	var keys, pairs, longest int
	for _, seq := range l.Seqs {
		context := seq.Computed + seq.Rows
		seqPairs := pairsUpTo(context, g.maxKeys) - pairsUpTo(seq.Computed, g.maxKeys)
		switch {
		case g.kind == backend.SparseAttentionKernel:
			keys += seqPairs // each row gathers its own keys
		case g.maxKeys > 0:
			keys += min(context, g.maxKeys+seq.Rows-1)
		case g.kind == backend.WideAttentionKernel && m.Kernels.SharesPrefixes:
			keys += context - seq.Shared
		default:
			keys += context
		}
		pairs += seqPairs
		longest = max(longest, context)
	}
	u := Usage{
		Launches: float64(g.launches),
		Bytes:    float64(keys) * float64(g.tokenState*m.Cache.Size()),
		Flops:    float64(pairs) * float64(g.pairFlops),
	}
	if g.tokensPerKey > 0 {
		u.Serial = float64(g.launches * longest / g.tokensPerKey) // one block may select a row's top k
	}
	return u
}

// sparseAttentionSeconds is for kernels that have a SparseGatherRate.
func (m *Model) sparseAttentionSeconds(g *group, l Load) float64 {
	u := m.attentionUsage(g, l)
	gathering := u.Bytes / m.Kernels.SparseGatherRate
	tokens := 0
	for _, seq := range l.Seqs {
		tokens += seq.Computed + seq.Rows
	}
	u.Bytes = min(u.Bytes, float64(tokens)*float64(g.tokenState*m.Cache.Size()))
	return max(gathering, m.Kernels.seconds(g.kind, u))
}

// pairsUpTo counts the pairs of a row and a key among a sequence's first tokens, if a row attends to at most maxKeys
// keys. Zero means no limit.
func pairsUpTo(tokens, maxKeys int) int {
	growing := min(tokens, cmp.Or(maxKeys, tokens))
	return growing*(growing+1)/2 + (tokens-growing)*maxKeys
}

// allReduceSeconds returns the time of a group of all-reduces. An ordered all-reduce takes the faster of two methods.
// In the one-shot method, each rank sends all its values to every other rank. In the two-shot method, each rank first
// adds up a share of the values, and then sends the sums.
func (k *Kernels) allReduceSeconds(g *group, rows, ranks int) float64 {
	const bf16, fp32 = 2, 4 // bytes
	calls := float64(g.launches)
	oneShotNumbers := float64((ranks - 1) * rows * g.activations)
	twoShotNumbers := 2 * oneShotNumbers / float64(ranks)
	if !k.OrderedAllReduce {
		return k.seconds(g.kind, Usage{Launches: calls, Bytes: bf16 * twoShotNumbers})
	}
	oneShot := k.seconds(g.kind, Usage{Launches: calls, Bytes: fp32 * oneShotNumbers})
	twoShot := k.seconds(g.kind, Usage{Launches: 2 * calls, Bytes: fp32 * twoShotNumbers})
	return min(oneShot, twoShot)
}
