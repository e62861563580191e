package nn

import "lathe/internal/graph"

// DeltaNet is Gated DeltaNet: linear attention whose state decays by one factor for each head. Heads counts the value
// heads, and Taps is the length of the convolution on q, k and v.
type DeltaNet struct {
	KeyHeads, KeyDim, Heads, ValueDim, Taps int
	Eps                                     float32
	// SigmoidGate gates the output by a sigmoid instead of SiLU.
	SigmoidGate bool
	// Interleaved says that the checkpoint has the input projections fused, as in_proj_qkvz and in_proj_ba, with the
	// rows of each key head and its value heads together.
	Interleaved bool
}

// Forward implements Block.
func (d DeltaNet) Forward(s Scope, x *graph.Value) *graph.Value {
	keyWidth := d.KeyHeads * d.KeyDim
	valueWidth := d.Heads * d.ValueDim
	qkv, gate, beta, decay := d.project(s, x)
	taps := s.tensor("conv1d.weight", 2*keyWidth+valueWidth, 1, d.Taps)
	for i, part := range qkv {
		qkv[i] = s.Conv(part, s.vector(taps.Cut(i*keyWidth, part.Width)), 1)
	}
	out := Norm{Eps: d.Eps}.Heads(s.In("norm"), deltaRule(s, qkv, decay, beta, d.KeyDim, 0), d.ValueDim)
	if d.SigmoidGate {
		out = s.SigmoidGate(gate, 1, 1, out)
	} else {
		out = s.SwiGLU(gate, out, 0)
	}
	return Linear(s.In("out_proj"), out, x.Width, graph.RowParallel, false)
}

// project records the input projections.
func (d DeltaNet) project(s Scope, x *graph.Value) (qkv []*graph.Value, gate, beta, decay *graph.Value) {
	if d.Interleaved {
		group := d.Heads / d.KeyHeads
		width := group * d.ValueDim
		qkvz := splitLinear(s.In("in_proj_qkvz"), x, graph.ColumnParallel, d.KeyHeads, d.KeyDim, d.KeyDim, width, width)
		ba := splitLinear(s.In("in_proj_ba"), x, graph.ColumnParallel, d.KeyHeads, group, group)
		return qkvz[:3], qkvz[3], ba[0], ba[1]
	}
	keyWidth := d.KeyHeads * d.KeyDim
	valueWidth := d.Heads * d.ValueDim
	qkv = splitLinear(s.In("in_proj_qkv"), x, graph.ColumnParallel, 1, keyWidth, keyWidth, valueWidth)
	gate = Linear(s.In("in_proj_z"), x, valueWidth, graph.ColumnParallel, false)
	beta = Linear(s.In("in_proj_b"), x, d.Heads, graph.ColumnParallel, false)
	decay = Linear(s.In("in_proj_a"), x, d.Heads, graph.ColumnParallel, false)
	return qkv, gate, beta, decay
}

// KDA is Kimi Delta Attention. It differs from DeltaNet in having a decay for each key column, and low-rank projections
// for its decay and output gate.
type KDA struct {
	Heads, Dim, Taps int
	Eps, Floor       float32 // Floor is as in graph.DeltaGate
}

// Forward implements Block.
func (d KDA) Forward(s Scope, x *graph.Value) *graph.Value {
	names := []string{"q", "k", "v"}
	width := d.Heads * d.Dim
	var qkv []*graph.Value
	for _, name := range names {
		qkv = append(qkv, Linear(s.In(name+"_proj"), x, width, graph.ColumnParallel, false))
	}
	decay := Linear(s.In("f_a_proj"), x, d.Dim, graph.Replicated, false)
	gate := Linear(s.In("g_a_proj"), x, d.Dim, graph.Replicated, false)
	beta := Linear(s.In("b_proj"), x, d.Heads, graph.ColumnParallel, false)
	decay = Linear(s.In("f_b_proj"), decay, width, graph.ColumnParallel, false)
	gate = Linear(s.In("g_b_proj"), gate, width, graph.ColumnParallel, false)
	for i, name := range names {
		qkv[i] = s.Conv(qkv[i], s.vector(s.tensor(name+"_conv1d.weight", width, 1, d.Taps)), 1)
	}
	out := Norm{Eps: d.Eps}.Heads(s.In("o_norm"), deltaRule(s, qkv, decay, beta, d.Dim, d.Floor), d.Dim)
	return Linear(s.In("o_proj"), s.SigmoidGate(gate, 1, 1, out), x.Width, graph.RowParallel, false)
}

// deltaRule records the gated delta rule, with decay and beta given as logits. It first normalises each key to a length
// of one, and each query to a length of 1/√dim.
func deltaRule(s Scope, qkv []*graph.Value, decay, beta *graph.Value, dim int, floor float32) *graph.Value {
	eps := 1e-6 / float32(dim) // these models add it to the sum of squares, and RMSNorm adds it to their mean
	q := s.Norm(graph.Norm{In: qkv[0], GroupSize: dim, Scale: 1 / float32(dim), Eps: eps})
	k := s.Norm(graph.Norm{In: qkv[1], GroupSize: dim, Scale: inverseSqrt(dim), Eps: eps})
	logRate := s.Param("A_log", graph.Replicated, beta.Width)
	bias := s.Param("dt_bias", graph.Replicated, decay.Width)
	decay = s.DeltaGate(decay, logRate, bias, floor)
	return s.GatedDeltaRule(q, k, qkv[2], decay, s.SigmoidGate(beta, 1, 1, nil), dim)
}
