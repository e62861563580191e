package cuda

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// anyRow is a group that covers every row in these tests.
const anyRow = 1 << 20

// releasedSchemes are the formats of released checkpoints.
var releasedSchemes = map[string]quant.Scheme{
	"NVFP4":             quant.NVFP4(quant.GlobalFactor),
	"NVFP4 divisor":     quant.NVFP4(quant.GlobalDivisor),
	"MXFP4":             quant.MXFP4,
	"INT4 32":           quant.Integers(quant.UInt4, 32, arith.BF16, false),
	"INT4 32 zero":      quant.Integers(quant.UInt4, 32, arith.F32, true),
	"INT4 64 zero":      quant.Integers(quant.UInt4, 64, arith.BF16, true),
	"INT4 128 zero":     quant.Integers(quant.UInt4, 128, arith.F16, true),
	"INT4 row zero":     quant.Integers(quant.UInt4, anyRow, arith.F16, true),
	"INT8 128":          quant.Integers(quant.UInt8, 128, arith.F16, false),
	"INT8 32 zero":      quant.Integers(quant.UInt8, 32, arith.BF16, true),
	"INT8 row":          quant.Integers(quant.UInt8, anyRow, arith.BF16, false),
	"FP8 row":           withScaleType(quant.BlockFP8(quant.Block{Outputs: 1, Inputs: anyRow}), arith.BF16),
	"FP8 32":            withScaleType(quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 32}), arith.E8M0),
	"INT4 48 zero":      quant.Integers(quant.UInt4, 48, arith.F16, true),
	"MXFP4 of a shard":  quant.MXFP4.SliceInputs(720, 720),
	"FP8 32 by 32":      quant.BlockFP8(quant.Block{Outputs: 32, Inputs: 32}),
	"INT4 256 no zeros": quant.Integers(quant.UInt4, 256, arith.F16, false),
}

func withScaleType(s quant.Scheme, scales arith.DType) quant.Scheme {
	s.ScaleType = scales
	return s
}

// quantizeGEMMs gives every matrix of a program's GEMMs a scheme.
func quantizeGEMMs(program *graph.Program, scheme quant.Scheme) {
	for _, op := range program.AllOps() {
		switch op := op.(type) {
		case *graph.Linear:
			op.Matrix.RandomizeQuantized(scheme)
		case *graph.GroupedLinear:
			op.Matrix.RandomizeQuantized(scheme)
		}
	}
}

// checkProducts compares the products of each head of some rows with float64 arithmetic.
func checkProducts(t *testing.T, w *graph.Weight, xs, got [][]float32) {
	t.Helper()
	heads, outputs, inputs := w.Matrices()
	stored := make([]byte, w.Bytes())
	must(t, w.Read(stored, 0))
	scales, err := w.ReadScales(0, heads*outputs)
	must(t, err)
	weights := make([]float32, inputs)
	for output, own := range scales {
		w.Scheme.Dequantize(weights, stored[output*w.RowBytes():], own)
		for row, x := range xs {
			var want, magnitude float64
			for i, weight := range weights {
				term := float64(weight) * float64(x[output/outputs*inputs+i])
				want += term
				magnitude += math.Abs(term)
			}
			const subnormalError = 0x1p-142 // a subnormal sum has fewer bits
			if !(math.Abs(float64(got[row][output])-want) <= 2e-6*magnitude+subnormalError) {
				t.Fatalf("row %d, output %d is %v, and should be %v", row, output, got[row][output], want)
			}
		}
	}
}

// The first width ends within a slice, a chain and a word of scales. The second also ends within a chunk of codes.
func TestEveryTilingGivesTheBaselinesBitsInEveryFormat(t *testing.T) {
	const experts, topK, outputs = 3, 2, 264
	// Without the long tests, only these two kernels are compared.
	quick := map[string]string{"NVFP4 divisor": "wgmma 256×160 tiles", "INT4 128 zero": "16×8 tiles"}
	for name, scheme := range releasedSchemes {
		for _, hidden := range []int{576, 272} {
			if !testenv.Long() && (quick[name] == "" || hidden != 576) {
				continue
			}
			t.Run(fmt.Sprint(name, "/", hidden), func(t *testing.T) {
				cudatest.Emulate(t)
				var results []*graph.Value
				var dense *graph.Weight
				program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
					x := input(hidden)
					dense = s.Param("dense", graph.Replicated, outputs, hidden)
					router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: topK, Scale: 1})
					routed := func(role string) *graph.Value {
						return s.GroupedLinear(x, s.Param(role, graph.Replicated, experts, outputs/2, hidden), router)
					}
					results = []*graph.Value{x, s.Linear(x, dense, nil), s.SwiGLU(routed("gate"), routed("up"), 0)}
				})
				quantizeGEMMs(program, scheme)
				candidates := groupedGEMMKernels
				const mostRows = 110
				onlyBaselines(t)
				want := withoutLibrary(t, program, mostRows, results).step(t, mostRows)
				checkProducts(t, dense, want[0], want[1])

				compared := 0
				for _, k := range candidates {
					if k == groupedGEMMBaseline || !testenv.Long() && k.String() != quick[name] {
						continue
					}
					rows := min(mostRows, 2*k.tileHeight())
					groupedGEMMKernels = []groupedGEMMKernel{k}
					m := withoutLibrary(t, program, rows, results)
					for _, c := range m.moe.choices {
						if k.supports(m.card, c.layers[0], rows) && c.at(rows) != k {
							t.Fatalf("%v was refused for the %v", k, c.shape)
						}
						compared += int(flag(c.at(rows) == k))
					}
					for i, got := range m.step(t, rows-1) {
						if !reflect.DeepEqual(got, want[i][:rows-1]) {
							t.Errorf("result %d differs with %v", i, k)
						}
					}
				}
				if compared < 2 {
					t.Errorf("only %d launches had another kernel", compared)
				}
			})
		}
	}
}

// bindEveryScale gives a matrix of 256 outputs scales of every sign and size, and every zero point. An output has a
// single scale, because its sum would hide the small ones among the large.
func bindEveryScale(w *graph.Weight) {
	var scales, zeroPoints []byte
	for output := range 256 {
		scale := []byte{byte(output)}
		switch w.Scheme.ScaleType {
		case arith.F16:
			scale = []byte{byte(output % 4), byte(output)}
		case arith.E8M0:
			scale[0] = min(scale[0], 240) // the sums must be finite
		}
		if value := float64(w.Scheme.ScaleType.Load(scale, 0)); math.IsNaN(value) || math.IsInf(value, 0) {
			clear(scale)
		}
		zeroPoint := output % (1<<w.Scheme.Element.Bits() + 1) // GPTQ's can be one more than the largest code
		for range w.ScaleGrid().Columns {
			scales = append(scales, scale...)
			zeroPoints = append(zeroPoints, byte(zeroPoint))
		}
	}
	w.Scales.Data = bytes.NewReader(scales)
	if w.ZeroPoints != nil {
		w.ZeroPoints.Data = bytes.NewReader(zeroPoints)
	}
}

// Random weights have only middling scales and zero points. The FP32 kernel takes the second width.
func TestEveryScaleAndZeroPointGivesTheRightProducts(t *testing.T) {
	const outputs, rows = 256, 3
	schemes := map[string]quant.Scheme{"NVFP4": releasedSchemes["NVFP4 divisor"], "MXFP4": quant.MXFP4,
		"INT4": releasedSchemes["INT4 128 zero"], "INT8": quant.Integers(quant.UInt8, 32, arith.F16, true)}
	for name, scheme := range schemes {
		for _, hidden := range []int{576, 136} {
			t.Run(fmt.Sprint(name, "/", hidden), func(t *testing.T) {
				cudatest.Emulate(t)
				onlyBaselines(t)
				var results []*graph.Value
				var dense *graph.Weight
				program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
					x := input(hidden)
					dense = s.Param("dense", graph.Replicated, outputs, hidden)
					results = []*graph.Value{x, s.Linear(x, dense, nil)}
				})
				dense.RandomizeQuantized(scheme)
				bindEveryScale(dense)
				got := withoutLibrary(t, program, rows, results).step(t, rows)
				checkProducts(t, dense, got[0], got[1])
			})
		}
	}
}

func transposed(s quant.Scheme) quant.Scheme {
	s.Block = quant.Block{Outputs: s.Block.Inputs, Inputs: s.Block.Outputs}
	return s
}

func TestTransposedHeadsRunExactlyOnTheTensorCores(t *testing.T) {
	const heads, outputs, inputs, rows = 3, 72, 48, 5
	for _, name := range []string{"NVFP4 divisor", "INT4 32 zero", "INT8 128", "FP8 row"} {
		t.Run(name, func(t *testing.T) {
			var results []*graph.Value
			var keys *graph.Weight
			program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
				x := input(heads * inputs)
				keys = s.Param("keys", graph.Replicated, heads, outputs, inputs)
				results = []*graph.Value{x, s.GroupedLinear(x, keys, nil)}
			})
			keys.RandomizeQuantized(transposed(releasedSchemes[name]))
			checkTerms(t, keys)
			if name != "NVFP4 divisor" && name != "INT4 32 zero" && !testenv.Long() {
				return
			}
			cudatest.Emulate(t)
			onlyBaselines(t)
			m := withoutLibrary(t, program, rows, results)
			if m.Plain() {
				t.Error("the FP32 kernel is in use")
			}
			got := m.step(t, rows)
			checkProducts(t, keys, got[0], got[1])
		})
	}
}

// checkTerms checks that the terms of a widened weight add up to exactly its codes times their scales.
func checkTerms(t *testing.T, w *graph.Weight) {
	t.Helper()
	_, _, inputs := w.Matrices()
	codes, err := w.Floats()
	must(t, err)
	scales, err := w.ReadScales(0, rowsOf(w))
	must(t, err)
	terms, err := widenedCopy(w).Floats()
	must(t, err)
	for i, code := range codes {
		row, input := i/inputs, i%inputs
		if own := scales[row].ZeroPoints; own != nil {
			code -= own[input]
		}
		sum := 0.0
		for term := range termsOf(w) {
			sum += float64(terms[(row*termsOf(w)+term)*inputs+input])
		}
		if want := float64(code) * float64(scales[row].Blocks[input]); sum != want {
			t.Fatalf("weight %d is %v, and its terms add up to %v", i, want, sum)
		}
	}
}

// A draft pass uses the target model's 4-bit matrices, the LM head among them.
func TestQuantizedWeightsTakeTheSizeOfTheirFiles(t *testing.T) {
	for name, scheme := range releasedSchemes {
		if scheme.Block.Inputs == 48 {
			continue // it is not released, and its scales are repeated
		}
		s := nn.Root()
		vocabulary := nn.Vocabulary{Size: 8192, Hidden: 4096}
		x := vocabulary.Embed(s)
		x = s.Add(x, nn.MoE{Experts: 64, TopK: 2, Width: 768, Shared: 768, RoutedScale: 1}.Forward(s, x))
		vocabulary.Sample(s, s.GatherOutputRows(x))
		s.Randomize(arith.BF16)
		quantizeGEMMs(s.Program, scheme)
		if scheme.Element.Bits() == 4 {
			s.RecordSelfDrafter()
			selfdraft.QuantizeDrafter(s.Program)
		}
		p, err := newPlan(h200, s.Program, backend.Limits{Rows: 8, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 9},
			Options{})
		must(t, err)
		if ratio := float64(footprint(p.weights)) / float64(s.WeightBytes()); ratio < 1 || ratio > 1.04 {
			t.Errorf("%s takes %.3f times its size", name, ratio)
		}
		if p.plain {
			t.Errorf("%s does not run on the tensor cores", name)
		}
		for _, w := range s.Weights {
			isRows := func(at placement) bool { return at.Weight == w && at.table == nil }
			if first := slices.IndexFunc(p.placements, isRows); slices.ContainsFunc(p.placements[first+1:], isRows) {
				t.Errorf("%s: %s is loaded twice", name, w.Name)
			}
		}
	}
}
