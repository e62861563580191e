package check

import (
	"bytes"
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// gemmRows is a decode step whose rows fill no tile.
var gemmRows = []probeSeq{{rows: 11}}

// weights is a weight with random numbers, and the means to read them in float64.
type weights struct {
	*graph.Weight
	stored []byte
	scales []quant.RowScales
	// bias is nil, or else a weight whose numbers are biases.
	bias   *graph.Weight
	biases []float32
}

// weights declares a weight in a scheme, or in BF16 if the scheme is zero.
func (p *probe) weights(scheme quant.Scheme, shape ...int) weights {
	alone := &graph.Program{}
	w := weights{Weight: alone.Weight("weight", graph.Replicated, shape...)}
	alone.Randomize(arith.BF16)
	random := *w.Random
	random.Seed = p.rng.Uint64()
	w.Data, w.Random = random, &random
	p.Weights = append(p.Weights, w.Weight)
	if scheme == quant.DraftInt4 {
		w.SetScheme(scheme)
	} else if scheme.Quantized() {
		w.RandomizeQuantized(scheme)
		matrices, outputs, _ := w.Matrices()
		w.scales, _ = w.ReadScales(0, matrices*outputs) // random weights cannot fail
	}
	w.stored = make([]byte, w.Bytes())
	_ = w.Read(w.stored, 0)
	if scheme == quant.DraftInt4 { // any bytes are codes, and those of a BF16 weight are valid scales too
		w.Data, w.Random = bytes.NewReader(w.stored), nil
	}
	return w
}

// row returns one output's weights as the kernel multiplies them. It rounds a drafter's scaled weights to BF16.
func (w weights) row(matrix, output int, to []float64) {
	_, outputs, inputs := w.Matrices()
	stored := w.stored[(matrix*outputs+output)*w.RowBytes():][:w.RowBytes()]
	switch {
	case w.Scheme == quant.DraftInt4:
		scales := w.Scheme.AppendRowScales(nil, stored, inputs)
		for i := range to {
			to[i] = float64(arith.NearestBF16(w.Scheme.Code(stored, i) * scales[i/quant.Int4Group]))
		}
	case w.Scheme.Quantized():
		weights := make([]float32, inputs)
		w.Scheme.Dequantize(weights, stored, w.scales[matrix*outputs+output]) // this rounds far less than sumError
		for i, v := range weights {
			to[i] = float64(v)
		}
	default:
		for i := range to {
			to[i] = float64(w.DType.Load(stored, i))
		}
	}
}

// multiply returns the products of one of the matrices with each of some inputs.
func (w weights) multiply(matrix int, xs [][]float64) [][]exact {
	_, outputs, inputs := w.Matrices()
	results := make([][]exact, len(xs))
	row := make([]float64, inputs)
	for output := range outputs {
		w.row(matrix, output, row)
		for i, x := range xs {
			sum := dot(row, x)
			if w.bias != nil {
				sum.value += float64(w.biases[matrix*outputs+output])
				sum.allowed += math.Abs(sum.value) * 0x1p-23
			}
			results[i] = append(results[i], sum)
		}
	}
	return results
}

// A matmulCase is a quantized Linear, or a matrix for each head.
type matmulCase struct {
	matrices, outputs, inputs int
	scheme                    quant.Scheme
}

func (c matmulCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	x := p.input(c.matrices*c.inputs, 1)
	w := p.weights(c.scheme, c.matrices, c.outputs, c.inputs)
	out := p.GroupedLinear(x, w.Weight, nil)
	if err := p.run(g, gemmRows, out); err != nil {
		return err
	}
	for matrix := range c.matrices {
		var xs [][]float64
		for row := range p.contexts {
			xs = append(xs, p.operand(x, row)[matrix*c.inputs:][:c.inputs])
		}
		for row, want := range w.multiply(matrix, xs) {
			v.compareRow(p.results[out][row][matrix*c.outputs:], want, row)
		}
	}
	return nil
}

// An expertsCase is both GEMMs of an MoE layer. A few experts are enough, since each is computed by itself.
type expertsCase struct {
	hidden, width int
	scheme        quant.Scheme
}

// A biasedExpertsCase has gpt-oss's biases and SwiGLU.
type biasedExpertsCase expertsCase

// A geGLUExpertsCase has Gemma's activation.
type geGLUExpertsCase expertsCase

// An expertKind says what follows the sums of the gate and up projections.
type expertKind uint8

const (
	plainExperts expertKind = iota
	biasedExperts
	geGLUExperts
)

func (c expertsCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	return c.judgeLayer(g, p, v, plainExperts)
}

func (c biasedExpertsCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	return expertsCase(c).judgeLayer(g, p, v, biasedExperts)
}

func (c geGLUExpertsCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	return expertsCase(c).judgeLayer(g, p, v, geGLUExperts)
}

func (c expertsCase) judgeLayer(g *cuda.GPU, p *probe, v *verdict, kind expertKind) error {
	const experts, topK = 3, 2
	x := p.input(c.hidden, 1)
	downInput := p.input(topK*c.width, 1)
	router := p.TopKRouter(graph.TopKRouter{In: p.input(experts, 1), TopK: topK, Scale: 1})
	gate := p.weights(c.scheme, experts, c.width, c.hidden)
	up := p.weights(c.scheme, experts, c.width, c.hidden)
	down := p.weights(c.scheme, experts, c.hidden, c.width)
	var limit, alpha float32
	activate := swiGLU
	if kind == biasedExperts {
		limit, alpha = biasedLimit, biasedAlpha
		activate = swiGLUWithAlpha
		for _, w := range []*weights{&gate, &up, &down} {
			w.bias, w.biases = p.vector(experts*w.Shape[1], 0, biasedLimit)
			w.bias.Groups = experts
		}
	}
	project := func(x *graph.Value, w weights) *graph.Value {
		return p.GroupedLinearWithBias(x, w.Weight, w.bias, router)
	}
	var activated *graph.Value
	if kind == geGLUExperts {
		activate = geGLU
		activated = p.GeGLU(project(x, gate), project(x, up))
	} else {
		activated = p.SwiGLUWithAlpha(project(x, gate), project(x, up), limit, alpha)
	}
	out := project(downInput, down)
	if err := p.run(g, gemmRows, router.Out, activated, out); err != nil {
		return err
	}

	for expert := range experts {
		var rows, places []int
		var xs, downInputs [][]float64
		for row, routing := range p.results[router.Out] {
			for place, chosen := range routing[topK:] {
				if int(chosen) == expert {
					rows = append(rows, row)
					places = append(places, place)
					xs = append(xs, p.operand(x, row))
					downInputs = append(downInputs, p.operand(downInput, row)[place*c.width:][:c.width])
				}
			}
		}
		gates, ups, downs := gate.multiply(expert, xs), up.multiply(expert, xs), down.multiply(expert, downInputs)
		for i, row := range rows {
			for column := range c.width {
				got := p.results[activated][row][places[i]*c.width+column]
				v.compare(float64(got), activate(gates[i][column], ups[i][column]), row, column)
			}
			v.compareRow(p.results[out][row][places[i]*c.hidden:], downs[i], row)
		}
	}
	return nil
}

// swiGLU passes on its inputs' errors. SiLU's slope is at most 1.1.
func swiGLU(gate, up exact) exact {
	silu := gate.value / (1 + math.Exp(-gate.value))
	return exact{silu * up.value, 1.1*gate.allowed*math.Abs(up.value) + math.Abs(silu)*up.allowed}
}

// geGLU passes on its inputs' errors. GELU's slope is at most 1.13.
func geGLU(gate, up exact) exact {
	x := gate.value
	gelu := x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
	return exact{gelu * up.value, 1.13*gate.allowed*math.Abs(up.value) + math.Abs(gelu)*up.allowed}
}

// These are gpt-oss's. The biases are of the limit's size, so that many sums pass it.
const biasedLimit, biasedAlpha = 7, 1.702

// swiGLUWithAlpha passes on its inputs' errors as swiGLU does. A clamped input has none, so the result's own roundings
// count too.
func swiGLUWithAlpha(gate, up exact) exact {
	clamped := min(gate.value, biasedLimit)
	glu := clamped / (1 + math.Exp(-biasedAlpha*clamped))
	factor := max(min(up.value, biasedLimit), -biasedLimit) + 1
	passedOn := 1.1*gate.allowed*math.Abs(factor) + math.Abs(glu)*up.allowed
	return exact{glu * factor, passedOn + math.Abs(glu*factor)*0x1p-20}
}
