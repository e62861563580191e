package cuda

import (
	"cmp"
	"fmt"

	"lathe/internal/graph"
)

// This file translates each row-wise operation into a call of its function in rows.cu.

// A rowCall is a call in a generated row kernel. See rowGroup.argument for the types of args.
type rowCall struct {
	function  string
	constants []any // the template's arguments
	args      []any
	// maxParts is the largest number of equal parts into which the columns can be cut so that each part of the output
	// needs only the same part of the inputs. Each part can go to its own thread block.
	maxParts int
	// readsAnyColumn makes maxParts one, if the same launch computes an input.
	readsAnyColumn bool
	// rereads says that a column of an input is read several times, and so must not be computed at each read.
	rereads bool
	// minThreads is the number of threads among which the function divides a sum, if that is more than a warp.
	minThreads int
}

func call(function string, args ...any) rowCall { return rowCall{function: function, args: args} }

func (c rowCall) with(constants ...any) rowCall {
	c.constants = constants
	return c
}

// rowCall translates one row-wise operation.
func (p *plan) rowCall(op graph.Op) rowCall {
	width := graph.Rows(op).Width
	maxParts := width
	var c rowCall
	switch op := op.(type) {
	case *graph.Add:
		c = call("add", op.A, op.B)
	case *graph.Scale:
		c = call("scale", op.In, op.Factor)
	case *graph.SwiGLU:
		c = call("swiglu", op.Gate, op.Up, op.Limit, op.Alpha).with(op.Alpha != 0)
	case *graph.SigmoidGate:
		c = call("sigmoid_gate", op.In, op.By, op.InScale, op.OutScale)
	case *graph.GELU:
		c = call("gelu", op.In).with(op.Tanh)
	case *graph.GeGLU:
		c = call("geglu", op.Gate, op.Up)
	case *graph.SoftCap:
		c = call("soft_cap", op.In, op.Cap)
	case *graph.LearnedScale:
		c = call("learned_scale", op.In, op.Factor)
	case *graph.DeltaGate:
		c = call("delta_gate", op.In, op.LogRate, op.Bias, op.Floor)
	case *graph.WeightedSum:
		c = call("weighted_sum", op.In, op.Weights, op.Addend, op.Factor).with(width, op.GroupSize, op.FirstWeight)
		c.readsAnyColumn = true
		c.rereads = true
	case *graph.DivideByRMS:
		c = call("divide_by_rms", op.In, op.Squares, op.Weight, op.Eps).with(op.Column)
		c.readsAnyColumn = true
	case *graph.ExpandVocab:
		columns := constant(&p.memory, width, func() []int32 { return op.Columns })
		c = call("expand_vocab", op.In, table("int", columns)).with(width)
		c.readsAnyColumn = true
		c.rereads = true
	case *graph.Concat:
		c = call("concat", op.A, op.B).with(op.Heads)
		maxParts = op.Heads
	case *padHeads:
		c = call("pad_heads", op.in).with(op.heads, width/op.heads)
		maxParts = op.heads
	case *convert:
		c = call("", op.in)
	case *graph.GatherOutputRows:
		c = call("gather_output_rows", p.views[op.In], table("Output", p.outputsOf(op.Out))).with(width)
	case *graph.PositionLookup:
		c = call("position_lookup", workArg, table("float", p.vector(op.Table))).with(width)
	case *graph.Rotary:
		c = call("rotary", op.In, p.ropeAngles(op.Rope, op.Out)).
			with(op.Rope.HeadDim, len(op.Rope.Freqs), op.Rope.Interleaved)
		c.rereads = true
		maxParts = width / op.Rope.HeadDim

	case *graph.Norm:
		maxParts = width / op.GroupSize
		c = call("norm", workArg, blockArg, scratch(2*maxParts), op.In, op.Weight, op.Bias, op.Scale, op.Eps).
			with(op.GroupSize)
		c.rereads = true
		if op.GroupSize > 512 {
			c.minThreads = min(blockSize(op.GroupSize, 4), 512)
		}
	case *graph.TopKRouter:
		var bias any = op.Bias
		if op.RowBias != nil {
			bias = op.RowBias
		}
		var reported any = verbatim("nullptr")
		if op.ReportLayers > 0 {
			reported = call("reported_experts", workArg).with(op.ReportLayers*op.TopK, op.Layer*op.TopK)
		}
		c = call("topk_router", scratch(width), op.In, bias, op.FirstExpert, op.Scale, op.ExpertScales, reported).
			with(op.TopK, cmp.Or(op.LocalExperts, op.In.Width), op.Softmax, op.Normalize,
				op.Groups.Count, op.Groups.TopK)
		c.rereads = true
		maxParts = 1
	case *graph.MeanSquares:
		c = call("mean_squares", blockArg, scratch(width), op.A, op.B, op.Factor)
		if max(op.A.Width, op.B.Width) > 512 {
			c.minThreads = 256
		}
		maxParts = 1
	case *graph.HyperConnSinkhorn:
		c = call("sinkhorn", scratch(width), op.In, op.Scale, op.Base, op.Eps).with(op.Streams, op.Rounds)
		c.rereads = true
		maxParts = 1
	case *graph.NGramGate:
		c = call("ngram_gate", scratch(width), op.A, op.B).with(width)
		maxParts = 1
	case *graph.AllReduce:
		c = p.collectives.addAllReduce(p, op)
		maxParts = 1

	case *graph.Conv:
		c = call("conv", early(p.convWindow(op)), op.Taps)
	case *graph.BlockConv:
		c = call("block_conv", workArg, p.views[op.In], op.Deltas, op.Base).with(width, op.GroupSize, op.FirstDelta)
		c.readsAnyColumn = true
		c.rereads = true
	case *graph.KeyPool:
		c = call("key_pool", p.history(op.ConvState), p.views[op.In], op.Bias)
	case *graph.UpdateConvState:
		c = call("update_conv_state", workArg, p.history(op.ConvState), op.In)
	case *writeIndexerKey:
		c = call("write_indexer_key", workArg, op.in, p.cache.views[op.cache], op.cache.ShardIndex).
			with(op.cache.TokensPerEntry, op.cache.Shards)
	case *writeLatentKey:
		c = call("write_latent_key", workArg, op.in, p.cache.views[op.cache], op.cache.ShardIndex).
			with(padded(width), op.cache.Shards)
		maxParts = 1

	case *graph.AddImageFeatures:
		c = call("add_image_features", workArg, op.In).with(op.First)
	case *graph.PatchInput:
		c = call("patch_input", workArg).with(width)
	case *graph.AddPosEmbed:
		c = call("add_pos_embed", workArg, op.In, table("float", p.vector(op.Table))).with(op.Side)
	case *graph.SaveHidden:
		c = call("save_hidden", workArg, op.In, table("float", p.patchHidden[op.Slot].buffer))
	case *graph.LoadHidden:
		c = call("load_hidden", workArg, table("float", p.patchHidden[op.Slot].buffer)).with(width)
	case *graph.EmbeddingOutput:
		c = call("embedding_output", workArg, op.In)
	default:
		panic(fmt.Sprintf("cuda: unknown operation %T", op))
	}
	c.maxParts = maxParts
	return c
}

func (p *plan) convWindow(op *graph.Conv) rowCall {
	const pointerFloats = 2
	cell := p.cache.cells.Floats
	taps := op.Past.Heads/op.Dilation + 1
	starts := scratch(pointerFloats * taps * ceilDiv(op.In.Width, cell))
	return call("conv_window", starts, p.history(op.ConvState), p.views[op.In]).with(op.Dilation, cell)
}

func (p *plan) history(state graph.ConvState) rowCall {
	return call("history", workArg, p.cache.cells.Of(state.Past, 0, 0), p.logs[state.Past]).
		with(state.In.Width, state.Past.Heads)
}
