package cuda

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
)

// A gemmModel applies a few GEMMs to embeddings, and shows their results.
type gemmModel struct {
	*Executor
	results []*graph.Value
}

const gemmModelTokens = 61

func openGPU(t *testing.T) *GPU {
	g, err := Open()
	must(t, err)
	t.Cleanup(g.Close)
	return g
}

// recordGEMMs returns a program of BF16 weights. record is given a function that returns embeddings of a width.
func recordGEMMs(record func(s nn.Scope, input func(width int) *graph.Value)) *graph.Program {
	s := nn.Root()
	input := func(width int) *graph.Value {
		return s.Embed(s.Param(fmt.Sprint("table", len(s.Weights)), graph.Replicated, gemmModelTokens, width), false)
	}
	record(s, input)
	s.Sample(s.GatherOutputRows(input(gemmModelTokens)))
	s.Randomize(arith.BF16)
	return s.Program
}

// firstChoice makes rand.IntN return zero. With it as Options.Shuffle, the tuner times nothing. It takes the first of
// the library's algorithms that gives the baseline's bits, or else the first of our kernels.
type firstChoice struct{}

func (firstChoice) Uint64() uint64 { return 1 << 32 }

func compileGEMMs(t *testing.T, g *GPU, program *graph.Program, rows int, results []*graph.Value) gemmModel {
	t.Helper()
	limits := backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: rows/graph.PageTokens + 1}
	e, err := g.Compile(program, limits, Options{Inspect: results, Shuffle: rand.New(firstChoice{})})
	must(t, err)
	t.Cleanup(e.Close)
	return gemmModel{e, results}
}

// run computes a prompt of the given length.
func (m gemmModel) run(rows int) error {
	seq := graph.Seq{Rows: rows, Open: graph.Open{Limit: rows}}
	rng := rand.New(rand.NewPCG(1, 1))
	for row := range rows {
		seq.Open.Tokens = append(seq.Open.Tokens, rng.Int32N(gemmModelTokens))
		if row%graph.PageTokens == 0 {
			seq.Pages = append(seq.Pages, int32(len(seq.Pages)))
		}
	}
	m.Submit(&graph.Batch{Seqs: []graph.Seq{seq}}, nil)
	return m.Wait(new(graph.BatchResult))
}

// step runs a prompt and returns its results.
func (m gemmModel) step(t *testing.T, rows int) (results [][][]float32) {
	t.Helper()
	must(t, m.run(rows))
	for _, v := range m.results {
		values, err := m.Inspect(v, rows)
		must(t, err)
		results = append(results, values)
	}
	return results
}

// withoutLibrary compiles a program on a GPU that lacks cuBLASLt.
func withoutLibrary(t *testing.T, program *graph.Program, rows int, results []*graph.Value) gemmModel {
	g := openGPU(t)
	g.BLAS = nil
	g.GroupedBLAS = false
	return compileGEMMs(t, g, program, rows, results)
}

// onlyBaselines saves the time to compile and tune the other tilings.
func onlyBaselines(t *testing.T) {
	setList(t, &matmulKernels, matmulBaseline)
	setList(t, &groupedGEMMKernels, groupedGEMMBaseline)
}

func setNumber(t *testing.T, setting *int, value int) {
	usual := *setting
	*setting = value
	t.Cleanup(func() { *setting = usual })
}

// calls returns how much one of the emulator's counters rises during a function.
func calls(count func(string) int32, what string, during func()) int {
	before := count(what)
	during()
	return int(count(what) - before)
}

// A tower encodes an image on its own stream while a step is in flight.
func TestATowerSharesNoWorkspaceWithTheModel(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_STUB", "1")
	onlyBaselines(t)
	g := openGPU(t)
	workspaces := func(e *Executor) (all []driver.Address) {
		for _, c := range e.matmuls.choices {
			for _, k := range c.chosen {
				if library, ok := k.(libraryMatmul); ok {
					all = append(all, library.Workspace)
				}
			}
		}
		if len(all) == 0 {
			t.Fatal("cuBLASLt serves no matmul")
		}
		return all
	}
	model := compileGEMMs(t, g, recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		nn.Linear(s, input(64), 16, graph.Replicated, false)
	}), minLibraryRows, nil)
	program := conformance.TowerCase{Heads: 1, Dim: 64, MLP: 64, DType: arith.BF16}.Program()
	tower, err := g.Compile(program, backend.TowerLimits(minLibraryRows, minLibraryRows, arith.BF16),
		Options{Shuffle: rand.New(firstChoice{})})
	must(t, err)
	defer tower.Close()
	for _, workspace := range workspaces(tower) {
		if slices.Contains(workspaces(model.Executor), workspace) {
			t.Fatalf("both use the workspace at %#x", workspace)
		}
	}
}

func TestOnlyTheRaceWithTheLibraryAllowsSplitK(t *testing.T) {
	cudatest.Emulate(t)
	onlyBaselines(t)
	g := openGPU(t)
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		nn.Linear(s, input(64), 16, graph.Replicated, false)
	})
	e := compileGEMMs(t, g, program, 64, nil)
	m := e.choices[0].(*matmulChoice).layers[0]
	_, offered := libraryMatmuls(&tuner{owner: e.queue, scratch: e.queue}, m, 64)
	// Two of the emulator's four algorithms use split-K, and each shows it in another way.
	if raced := m.unrestrictedAlgorithms(e.queue, 64, m.raw); len(offered) != 2 || len(raced) != 4 {
		t.Errorf("the tuner is offered %d algorithms, and the race has %d", len(offered), len(raced))
	}
}

// Two layers share an algorithm, and each must get its own bias.
func TestTheLibraryAddsBiasesAndIsLeftOutIfItsBitsDiffer(t *testing.T) {
	count := cudatest.Counter(t)
	onlyBaselines(t)
	var results []*graph.Value
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		for _, layer := range []nn.Scope{s.In("first"), s.In("second")} {
			x := input(100)
			gate := nn.Linear(layer.In("gate"), x, 35, graph.Replicated, true)
			up := nn.Linear(layer.In("up"), x, 35, graph.Replicated, true)
			results = append(results, s.SwiGLU(gate, up, 0), nn.Linear(layer, input(100), 21, graph.Replicated, true))
		}
	})
	want := withoutLibrary(t, program, 64, results).step(t, 59)
	for _, wantCalls := range []int{len(results), 0} {
		if wantCalls == 0 {
			t.Setenv("EMULATOR_BLAS_PARTS", "2")
		}
		m := compileGEMMs(t, openGPU(t), program, 64, results)
		var got [][][]float32
		n := calls(count, "biased library matmuls", func() { got = m.step(t, 59) })
		if n != wantCalls || !reflect.DeepEqual(got, want) {
			t.Errorf("the library ran %d matmuls and not %d, or equal results is %t", n, wantCalls,
				reflect.DeepEqual(got, want))
		}
	}
}

func TestTheLibraryMultipliesHeadsAsABatch(t *testing.T) {
	count := cudatest.Counter(t)
	onlyBaselines(t)
	// These few outputs would not reliably show an algorithm with other bits, so the library has none.
	setNumber(t, &minLibraryOutputs, 1)
	t.Setenv("EMULATOR_BLAS_PARTS", "1")
	var results []*graph.Value
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		keys := s.Param("keys", graph.Replicated, 3, 80, 48)
		values := s.Param("values", graph.Replicated, 3, 24, 80)
		// The first result is BF16, and the second FP32. The third GEMM's heads share an input, so it is no batch.
		results = append(results, s.GroupedLinear(s.GroupedLinear(input(3*48), keys, nil), values, nil))
		results = append(results, s.GroupedLinear(s.Embed(s.Param("x", graph.Replicated, 61, 80), false), values, nil))
	})
	want := withoutLibrary(t, program, 64, results).step(t, 59)
	m := compileGEMMs(t, openGPU(t), program, 64, results)
	var got [][][]float32
	n := calls(count, "batched library matmuls", func() { got = m.step(t, 59) })
	if n != 2 || !reflect.DeepEqual(got, want) {
		t.Errorf("the library ran %d batches, and equal results is %t", n, reflect.DeepEqual(got, want))
	}
}

func TestTheSmallestBatchOfferedShowsAnotherOrderOfSumsInBF16(t *testing.T) {
	count := cudatest.Counter(t)
	onlyBaselines(t)
	t.Setenv("EMULATOR_BLAS_PARTS", "2")
	t.Setenv("EMULATOR_CHECK_ONE_IN", "1000")
	const rows, heads, inputs = 64, 2, 128
	outputs := minLibraryOutputs / (rows * heads)
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		wide := s.GroupedLinear(input(heads*inputs), s.Param("wide", graph.Replicated, heads, outputs, inputs), nil)
		nn.Linear(s, wide, 1, graph.Replicated, false) // this reader makes the batch's output BF16
	})
	var m gemmModel
	probes := calls(count, "batched library matmuls", func() { m = compileGEMMs(t, openGPU(t), program, rows, nil) })
	c := m.choices[0].(*groupedGEMMChoice)
	if probes == 0 || c.layers[0].result != arith.BF16 || c.at(rows) != groupedGEMMBaseline {
		t.Errorf("after %d probes with %v results, the tuner chose %v", probes, c.layers[0].result, c.at(rows))
	}
}

// expertsModel returns one rank of two MoE layers of one shape. Its router never chooses one of the rank's experts, and
// other ranks hold some. The shared expert is wider than the routed ones, and its down projection has a bias.
func expertsModel() (program *graph.Program, results []*graph.Value) {
	const experts, local, topK, hidden, width = 6, 4, 3, 80, 48
	var routerBiases []*graph.Weight
	program = recordGEMMs(func(root nn.Scope, input func(int) *graph.Value) {
		for _, s := range []nn.Scope{root.In("first"), root.In("second")} {
			x := input(hidden)
			bias := s.Param("bias", graph.Replicated, experts)
			routerBiases = append(routerBiases, bias)
			router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: topK, Scale: 1, Bias: bias})
			project := func(name string, x *graph.Value, outputs, inputs int) *graph.Value {
				w := s.Param(name, graph.Replicated, experts, outputs, inputs)
				out := s.GroupedLinear(x, w, router)
				w.Shape[0] = local
				return out
			}
			gate := project("gate", x, width, hidden)
			up := project("up", x, width, hidden)
			routed := project("down", s.SwiGLU(gate, up, 0), hidden, width)
			router.LocalExperts = local
			sharedGate := nn.Linear(s.In("shared_gate"), x, 2*width, graph.Replicated, false)
			sharedUp := nn.Linear(s.In("shared_up"), x, 2*width, graph.Replicated, false)
			activated := s.SwiGLU(sharedGate, sharedUp, 0)
			shared := nn.Linear(s.In("shared_down"), activated, hidden, graph.Replicated, true)
			// As a result, activated is FP32. The routed experts' few BF16 outputs could hide another order of sums.
			results = append(results, activated,
				s.WeightedSum(1, graph.WeightedSum{In: routed, GroupSize: hidden, Weights: router.Out, Addend: shared}))
		}
	})
	for _, bias := range routerBiases {
		bias.Random = nil
		bias.SetFloats([]float32{0, -1000, 0, 0, 0, 0})
	}
	return program, results
}

// emulateGroupedLibrary has a step of expertsModel take several chunks.
func emulateGroupedLibrary(t *testing.T) (count func(string) int32) {
	count = cudatest.Counter(t)
	t.Setenv("EMULATOR_BLAS_VERSION", "130700")
	onlyBaselines(t)
	setNumber(t, &minLibraryOutputs, 1)
	setNumber(t, &maxPermutedBytes, 40<<10)
	return count
}

func TestTheLibrarysGroupedGEMMGivesOurBits(t *testing.T) {
	count := emulateGroupedLibrary(t)
	program, results := expertsModel()
	plain := withoutLibrary(t, program, 80, results)
	m := compileGEMMs(t, openGPU(t), program, 80, results)
	// Of these, the last is too small for the library.
	for _, rows := range []int{80, 67, 49, 5} {
		var got [][][]float32
		n := calls(count, "grouped library matmuls", func() { got = m.step(t, rows) })
		want := plain.step(t, rows)
		if inChunks := n >= 4*4; inChunks != (rows > 5) || !reflect.DeepEqual(got, want) {
			t.Errorf("for %d rows, the library ran %d grouped GEMMs, and equal results is %t", rows, n,
				reflect.DeepEqual(got, want))
		}
	}
}

// Each mistake must leave the launches that it affects to our own kernel.
func TestAGroupedGEMMWithOtherBitsIsLeftOut(t *testing.T) {
	for _, c := range []struct {
		name, file, right, wrong string
		wantLibrary              []bool // for the gated launch, and for the down projection
	}{
		{name: "the library sums in another order", wantLibrary: []bool{false, false}},
		{"every slot reads the first one's input", "moe_permute.cu", " + slot * gemm->input_stride", "",
			[]bool{true, false}},
		{"gate and up are swapped", "moe_unpermute.cu", "(sum[i], operand[i],", "(operand[i], sum[i],",
			[]bool{false, true}},
	} {
		t.Run(c.name, func(t *testing.T) {
			emulateGroupedLibrary(t)
			if c.file == "" {
				t.Setenv("EMULATOR_BLAS_PARTS", "2")
			} else {
				ReplaceInKernel(t, c.file, c.right, c.wrong)
			}
			program, results := expertsModel()
			m := compileGEMMs(t, openGPU(t), program, 64, results)
			var byLibrary []bool
			for _, choice := range m.choices {
				if choice, ok := choice.(*groupedGEMMChoice); ok {
					_, isLibrary := choice.at(64).(libraryExperts)
					byLibrary = append(byLibrary, isLibrary)
				}
			}
			if !slices.Equal(byLibrary, c.wantLibrary) {
				t.Errorf("the launches that the library serves are %v", byLibrary)
			}
			if !reflect.DeepEqual(m.step(t, 61), withoutLibrary(t, program, 64, results).step(t, 61)) {
				t.Error("the results differ")
			}
		})
	}
}

func TestOnlySoundVersionsOfTheGroupedGEMMAreUsed(t *testing.T) {
	cudatest.Emulate(t)
	for _, c := range []struct {
		capability, version int
		want                bool
	}{
		{90, 130100, false}, {90, 130600, false}, {90, 130700, true}, {100, 130200, false}, {100, 130300, true},
		{100, 130700, false}, {80, 130700, false}, {120, 130300, false},
	} {
		t.Setenv("EMULATOR_CAPABILITY", fmt.Sprint(c.capability))
		t.Setenv("EMULATOR_BLAS_VERSION", fmt.Sprint(c.version))
		if g := openGPU(t); g.BLAS == nil || g.GroupedBLAS != c.want {
			t.Errorf("%+v: got %t, and error %v", c, g.GroupedBLAS, g.NoBLAS)
		}
	}
}

func TestTheGroupedGEMMsScratchIsPlannedOnlyWhereItCanBeUsed(t *testing.T) {
	withLibrary := *h200
	withLibrary.GroupedBLAS = true
	for _, c := range []struct {
		name        string
		ranks, rows int
		want        int // in MiB
	}{
		{"qwen3.6-35b-a3b", 1, 8192, 128}, {"qwen3.8-flash-next", 2, 8192, 128},
		{"qwen3.6-35b-a3b", 1, 512, 0}, // bound by reading the weights
		{"glm-5.3", 8, 8192, 0},        // FP8
		{"qwen3.8-27b", 1, 8192, 0},    // no experts
	} {
		program, err := parallel.Rank(released(t, c.name), parallel.Layout{Ranks: c.ranks}, 0)
		must(t, err)
		working := func(card *driver.Device) int {
			limits := backend.Limits{Rows: c.rows, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 999}
			f, err := Footprint(card, program, limits)
			must(t, err)
			return f.Working
		}
		// The library's launches also add a few nodes to the CUDA graphs.
		got := (working(&withLibrary) - working(h200)) >> 20
		if c.want == 0 && got != 0 || c.want > 0 && (got <= c.want || got > c.want+4) {
			t.Errorf("%+v: the library takes %d MiB", c, got)
		}
	}
}
