package cuda

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/model/shapes"
	"lathe/internal/nn"
	"lathe/internal/parallel"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

// If a description lacked something, the child would pass other kernels than the server needs, and the server would
// quietly use their twins.
func TestALayerIsRebuiltFromItsDescription(t *testing.T) {
	limits := backend.Limits{Rows: 4096, Outputs: 64, SpecRows: 64, Slots: 64, Pages: 4096}
	windowed := conformance.Shape{Vocab: 45, Hidden: 64, MLP: 64, Heads: 4, KVHeads: 2, Dim: 128, Rotary: 4,
		Window: 100}
	programs := []*graph.Program{windowed.Program(), conformance.TowerCase{Heads: 2, Dim: 64, MLP: 64}.Program()}
	for _, name := range shapes.Names() {
		programs = append(programs, released(t, name))
	}
	rank, err := parallel.Rank(released(t, "glm-5.3"), parallel.Layout{Ranks: 8}, 1)
	must(t, err)
	plans := []*plan{planOnH200(t, "glm-5.3", `"num_hidden_layers": 4`, parallel.Layout{Ranks: 8}, limits, Options{})}
	for _, program := range append(programs, rank) {
		p, err := newPlan(h200, program, limits, Options{})
		must(t, err)
		plans = append(plans, p)
	}
	for _, p := range plans {
		for _, c := range p.choices {
			switch c := c.(type) {
			case *matmulChoice:
				expectRebuilt(t, p, c)
			case *groupedGEMMChoice:
				expectRebuilt(t, p, c)
			case *attentionChoice:
				expectRebuilt(t, p, c)
			}
		}
	}
}

func expectRebuilt[S tunable[C], C interface {
	comparable
	candidate[S]
}](t *testing.T, p *plan, c *choice[S, C]) {
	summary := func(p *plan, c *choice[S, C], layer S) string {
		text := fmt.Sprintln(probe{Layer: layer.describe(p)}.encode(), len(c.buckets), c.libraryFamily)
		for _, k := range c.offered(p.card, layer, c.buckets...) {
			text += identify(k, layer) + "\n"
		}
		return text
	}
	for _, layer := range c.layers {
		rebuilt, err := layer.describe(p).rebuild(p.card)
		must(t, err)
		own := rebuilt.choices[0].(*choice[S, C])
		if got, want := summary(rebuilt, own, own.layers[0]), summary(p, c, layer); got != want {
			t.Errorf("the %v was rebuilt as\n%sand not as\n%s", layer, got, want)
		}
	}
}

// These planted candidates are fast kernels.
type (
	fastMatmul      struct{ plantedMatmul }
	fastGroupedGEMM struct{ plantedGroupedGEMM }
	fastAttention   struct{ plantedAttention }
)

func (fastMatmul) family() string      { return "planted" }
func (fastGroupedGEMM) family() string { return "planted" }
func (fastAttention) family() string   { return "planted" }

func (k fastAttention) supports(card *driver.Device, a *attentionLaunch, rows int) bool {
	return a.list == prefillTiles && k.attentionKernel.supports(card, a, rows)
}

// plantSwitches copies a kernel with some edits, which are pairs of old and new text. An edit can depend on
// PLANTED(NAME), which is true while the environment has PLANTED_NAME. One compilation then serves several faults.
func plantSwitches(t *testing.T, dir, name string, edits ...string) {
	source, err := os.ReadFile(filepath.Join("kernel", "src", name+".cu"))
	must(t, err)
	text := "extern \"C\" char* getenv(const char*) noexcept;\n#define PLANTED(name) (getenv(\"PLANTED_\" #name) != 0)\n" +
		string(source)
	for edit := range slices.Chunk(append(edits, "KERNEL("+name, "KERNEL(planted_"+name), 2) {
		if !strings.Contains(text, edit[0]) {
			t.Fatalf("%s.cu no longer has %q", name, edit[0])
		}
		text = strings.Replace(text, edit[0], edit[1], 1)
	}
	must(t, os.WriteFile(filepath.Join(dir, "planted_"+name+".cu"), []byte(text), 0o600))
}

// plantMatmul makes a fast kernel the only candidate for matmuls.
func plantMatmul(t *testing.T, dir string) {
	plantSwitches(t, dir, "matmul", "*live_rows", "(PLANTED(SPARE_ROW) ? (*live_rows + 1) / 2 * 2 : *live_rows)")
	setList[matmulKernel](t, &matmulKernels, fastMatmul{plantedMatmul{matmulTiling{64, 16, 4, 1, 64, 5}}})
}

// probeHere returns a guard with the verdicts for a program's layers of one kind. It runs the probes in this process,
// since a child would not have the test's candidates.
func probeHere(t *testing.T, g *GPU, program *graph.Program, limits backend.Limits, kind string) *Guard {
	p, err := newPlan(g.Device, program, limits, Options{})
	must(t, err)
	guard := NewGuard(GuardOptions{}, slog.New(slog.DiscardHandler))
	for _, c := range p.choices {
		for _, own := range c.probes(p) {
			file := guard.fileOf(g, own)
			if !strings.Contains(own.encode(), `"`+kind+`":`) || guard.restore(file) {
				continue
			}
			guard.files[own.Family] = append(guard.files[own.Family], file)
			must(t, g.runProbes([]probe{own}, func(r childReport) {
				if r.Verdict != nil {
					guard.verdicts[file] = *r.Verdict
				}
			}))
			guard.refuseIfFailed(own.Family)
		}
	}
	return guard
}

// None of these faults shows on a step that fills its bucket and has finite numbers everywhere.
func TestTheTrialsFindFaultsThatATypicalStepHides(t *testing.T) {
	cudatest.Emulate(t)
	dir := t.TempDir()
	t.Setenv(kernel.SourceVariable, dir)
	plantMatmul(t, dir)
	plantSwitches(t, dir, "moe_grouped_gemm",
		"*live_rows;", "PLANTED(SPARE_ROW) ? (*live_rows + 1) / 2 * 2 : *live_rows;",
		"    if (number >= *gemm.sorted.count) return;\n", "    if (number >= *gemm.sorted.count) return;\n"+
			"    if (PLANTED(EMPTY_EXPERT) && number == 0) tile.matrix = 0;\n")
	plantSwitches(t, dir, "paged_attention_wide", "seen = walk.sees(pass)",
		"seen = walk.own + pass * THREADS / LOADERS < walk.end + (PLANTED(NEXT_KEY) && walk.end % PAGE_TOKENS)")
	setList[groupedGEMMKernel](t, &groupedGEMMKernels, fastGroupedGEMM{plantedGroupedGEMM{groupedGEMMKernels[0]}})
	setList[attentionKernel](t, &attentionKernels,
		fastAttention{plantedAttention{wideAttention(32)}})
	g := openGPU(t)

	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 16, Hidden: 16}
	x := vocabulary.Embed(s)
	x = s.Add(x, nn.MoE{Experts: 6, TopK: 2, Width: 16, Shared: 16, RoutedScale: 1}.Forward(s, x))
	x = s.Add(x, nn.Attention{Heads: 2, KVHeads: 1, HeadDim: 144,
		Rope: &graph.Rope{HeadDim: 144, Freqs: []float64{1}}}.Forward(s, x))
	vocabulary.Sample(s, s.GatherOutputRows(x))
	s.Randomize(arith.BF16)
	limits := backend.Limits{Rows: 16, Outputs: 16, Slots: 1, Pages: 20}

	for kind, faults := range map[string][]string{"Matmul": {"SPARE_ROW"},
		"GroupedGEMM": {"SPARE_ROW", "EMPTY_EXPERT"}, "Attention": {"NEXT_KEY"}} {
		if got := probeHere(t, g, s.Program, limits, kind).Outcome("planted"); got.Status != InUse {
			t.Errorf("a true copy got %+v", got)
		}
		for _, fault := range faults {
			t.Run(kind+"/"+fault, func(t *testing.T) {
				t.Setenv("PLANTED_"+fault, "1")
				got := probeHere(t, g, s.Program, limits, kind).Outcome("planted")
				if !strings.Contains(got.Cause, "different bits") {
					t.Errorf("got %+v", got)
				}
			})
		}
	}
}

// A trial that broke a rule of its kind of layer would refuse a correct kernel for good.
func TestTheTrialsPassTheWGMMAKernelsOnEveryKindOfLayer(t *testing.T) {
	if !testenv.Long() {
		t.Skip("it compiles many kernels; set LATHE_TEST_LONG")
	}
	cudatest.Emulate(t)
	g := openGPU(t)
	latent := conformance.Shape{Vocab: 45, Hidden: 64, MLP: 128, Heads: 32, KVHeads: 1, Dim: 128, Rotary: 32,
		DType: arith.FP8, Block: [2]int{64, 128},
		Family: conformance.Latent, KeyDim: 16, ValueDim: 16, Experts: 4, SelectedTokens: 268, PoolSize: 4}
	sharded, err := parallel.Rank(latent.Program(), parallel.Layout{Ranks: 2, WholeExperts: true}, 1)
	must(t, err)
	windowed := conformance.Shape{Vocab: 45, Hidden: 16, MLP: 16, Heads: 4, KVHeads: 2, Dim: 64, Rotary: 4, Window: 100}
	wide := conformance.Shape{Vocab: 45, Hidden: 64, MLP: 64, Heads: 2, KVHeads: 1, Dim: 256, Rotary: 4,
		Family: conformance.Gated, KeyDim: 16, ValueDim: 16, Experts: 4}
	expect := func(name string, program *graph.Program, cache arith.DType, rows int, kind, family string) {
		limits := backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: 40, Cache: cache}
		if got := probeHere(t, g, program, limits, kind).Outcome(family); got.Status != InUse {
			t.Errorf("%s, %v: %+v", name, cache, got)
		}
	}
	for name, program := range map[string]*graph.Program{"sparse": latent.Program(), "sharded": sharded,
		"window": windowed.Program(), "wide": wide.Program(),
		"tower": conformance.TowerCase{Heads: 2, Dim: 64, MLP: 16}.Program()} {
		expect(name, program, arith.BF16, 40, "Attention", "wgmma attention")
	}
	expect("window", windowed.Program(), arith.FP8, 40, "Attention", "wgmma attention")
	expect("sharded", sharded, arith.BF16, 96, "GroupedGEMM", "wgmma grouped GEMM")
	expect("wide", wide.Program(), arith.BF16, 160, "GroupedGEMM", "wgmma grouped GEMM")
}

func TestTheGuardRebuildsAndPassesQuantizedLayers(t *testing.T) {
	if !testenv.Long() {
		t.Skip("it compiles many kernels; set LATHE_TEST_LONG")
	}
	cudatest.Emulate(t)
	g := openGPU(t)
	nvfp4 := releasedSchemes["NVFP4 divisor"]
	for _, scheme := range []quant.Scheme{nvfp4, transposed(nvfp4), quant.MXFP4, releasedSchemes["INT4 128 zero"],
		releasedSchemes["FP8 row"]} {
		program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
			s.GroupedLinear(input(2*192), s.Param("heads", graph.Replicated, 2, 72, 192), nil)
		})
		quantizeGEMMs(program, scheme)
		limits := backend.Limits{Rows: 48, Outputs: 1, Slots: 1, Pages: 40}
		if got := probeHere(t, g, program, limits, "GroupedGEMM").Outcome("wgmma grouped GEMM"); got.Status != InUse {
			t.Errorf("%+v: %+v", scheme, got)
		}
	}
}

// The fast kernel is the only candidate, so the tuner takes it whenever it may, and caches that choice.
func TestAServerLoadsOnlyTheFastKernelsThatHavePassed(t *testing.T) {
	cudatest.Emulate(t)
	dir := t.TempDir()
	t.Setenv(kernel.SourceVariable, dir)
	plantMatmul(t, dir)
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		nn.Linear(s, input(16), 16, graph.Replicated, false)
	})
	limits := backend.Limits{Rows: 16, Outputs: 1, Slots: 1, Pages: 1}
	passed := probeHere(t, openGPU(t), program, limits, "Matmul")
	t.Setenv("PLANTED_SPARE_ROW", "1") // the tuner would not notice this fault
	refused := probeHere(t, openGPU(t), program, limits, "Matmul")
	otherLimits := limits
	otherLimits.Rows = 8
	otherLimits.Outputs = 2
	for _, c := range []struct {
		name   string
		guard  *Guard
		limits backend.Limits
		want   string
	}{
		{"passed", passed, limits, "planted"},
		{"refused", refused, limits, "mma.sync"},
		{"no guard", nil, limits, "mma.sync"},
		{"passed on another layer", passed, otherLimits, "mma.sync"},
	} {
		g := openGPU(t)
		e, err := g.Compile(program, c.limits, Options{CacheTuning: true, Guard: c.guard})
		must(t, err)
		e.Close()
		loaded := g.Kernels()["planted_matmul"]
		if got := fmt.Sprintln(e.KernelsInUse()...); got != "matmul "+c.want+"\n" || loaded != (c.want == "planted") {
			t.Errorf("%s: the kernels are %q, and loaded is %t", c.name, got, loaded)
		}
	}
}

func TestTheLibrarysGroupedGEMMServesOnlyOnceItHasPassed(t *testing.T) {
	count := emulateGroupedLibrary(t)
	program, _ := expertsModel()
	limits := backend.Limits{Rows: 64, Outputs: 1, Slots: 1, Pages: 5}
	family := libraryExperts{}.family()
	for _, want := range []FamilyStatus{InUse, Refused} {
		if want == Refused {
			t.Setenv("EMULATOR_BLAS_PARTS", "2")
		}
		g := openGPU(t)
		guard := probeHere(t, g, program, limits, "GroupedGEMM")
		n := calls(count, "grouped library matmuls", func() {
			e, err := g.Compile(program, limits, Options{Guard: guard, Shuffle: rand.New(firstChoice{})})
			must(t, err)
			e.Close()
		})
		if got := guard.Outcome(family); got.Status != want || (n > 0) != (want == InUse) {
			t.Errorf("got %+v, and the server ran %d grouped GEMMs", got, n)
		}
	}
}
