package host

import (
	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// draftBlock runs a block drafter's one pass. SampleBlock keeps the drafts.
func (s *Slots) draftBlock(c Computer) {
	drafter := s.drafters[s.job.Batch.Drafter]
	s.clearPass()
	for i := range s.seqs {
		q := &s.seqs[i]
		if q.doneDrafting {
			continue
		}
		_, rows := drafter.Rows(q.Seq, 0)
		q.firstBlockOutput = len(s.Outputs)
		s.addRun(q, runShape{rows: rows, outputs: drafter.Outputs(q.Seq), spare: drafter.SpareRows(q.Seq)})
		for r := len(s.Rows) - rows + 1; r < len(s.Rows); r++ {
			s.Rows[r].Token = drafter.Block.MaskToken
		}
	}
	if len(s.Runs) > 0 {
		s.compute(c, graph.DraftPass(s.job.Batch.Drafter))
	}
}

// BlockEnv is what a back end provides to SampleBlock.
type BlockEnv interface {
	graph.RowEnv
	// Entry sets dst to a token's entry in a table.
	Entry(dst []float32, table *graph.Weight, token int32)
}

// A BlockSampler is one thread's means to compute a graph.BlockSample.
type BlockSampler struct {
	*graph.BlockSample
	Env     BlockEnv
	Sampler *sample.Sampler
	// Scratch has room for twice the operation's Rank.
	Scratch []float32
}

// SampleBlock computes the graph.BlockSample operation for one of the Runs, and overwrites its logits. Runs may be
// sampled concurrently. The MaskSource takes one call at a time, so the call for run 0 samples all the guided runs.
func (s *Slots) SampleBlock(run int, b BlockSampler) {
	seqOf := func(run int) *seqStep { return &s.seqs[s.Rows[s.Runs[run].First].seq] }
	if !seqOf(run).Guided {
		s.sampleBlock(seqOf(run), b)
	}
	for other := 0; run == 0 && other < len(s.Runs); other++ {
		if seqOf(other).Guided {
			s.sampleBlock(seqOf(other), b)
		}
	}
}

func (s *Slots) sampleBlock(q *seqStep, b BlockSampler) {
	for o := q.firstBlockOutput; !q.doneDrafting; o++ {
		position := q.drafts()
		next := q.length + position
		context := sample.Context{Tokens: q.Tokens[:next], Prompt: q.Prompt}
		if q.Guided {
			context.Mask = q.masks[position]
		}
		excludeBands(b.Env.Row(b.Logits, o), s.SkipVocab)
		q.Tokens[next], q.margins[position] = b.draft(o, &q.Sampling, context)

		// The draft has been paid for, so it only has to be worth its row in the target pass.
		if budget := s.job.Budget; budget != nil && q.drafted > 0 {
			chance := q.acceptChance * budget.AcceptRate[graph.MarginBucket(q.margins[position])]
			if chance <= budget.RowCost[q.drafted] {
				return
			}
		}
		s.keepDraft(q)
	}
}

// draft returns the draft of output row o.
func (b BlockSampler) draft(o int, params *sample.Params, context sample.Context) (token int32, margin float32) {
	logits := b.Env.Row(b.Logits, o)
	rank := b.Rank()
	previous, own := b.Scratch[:rank], b.Scratch[rank:][:rank]
	if rank > 0 {
		b.Env.Entry(previous, b.Predecessors, context.Tokens[len(context.Tokens)-1])
	}
	confidence := b.confidence(o, previous)
	if b.Gate != nil {
		b.Env.Multiply(previous, previous, b.Env.Row(b.Gate, o))
	}
	if rank > 0 {
		b.Sampler.Rerank(logits, b.Candidates, func(token int32) float32 {
			b.Env.Entry(own, b.Successors, token)
			var lanes arith.Lanes
			lanes.AddProducts(previous, own)
			return lanes.Sum()
		})
	}
	token, margin = b.Sampler.Draft(logits, params, context)
	if b.Hidden != nil {
		margin = confidence
	}
	return token, margin
}

// confidence returns the margin that the confidence head gives output row o, if there is such a head.
func (b BlockSampler) confidence(o int, previous []float32) float32 {
	if b.Hidden == nil {
		return 0
	}
	weights := b.Env.Vector(b.Weights)
	var lanes arith.Lanes
	lanes.AddProducts(b.Env.Row(b.Hidden, o), weights)
	lanes.AddProducts(weights[b.Hidden.Width:], previous)
	return arith.Softplus(lanes.Sum() + b.Env.Vector(b.Bias)[0])
}
