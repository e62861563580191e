package cuda

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

var b200 = &driver.Device{Capability: 100, SMs: 148, SharedBytes: 227 << 10}

// An interpreter runs Triton's source on the device's buffers, since the emulator cannot run PTX.
type interpreter struct {
	*testing.T
	buffers  []*buffer
	requests io.Writer
	replies  io.Reader
	stop     func() (log string)
	launched []kernel.Spec
}

// A bug replaces some text in a copy of the kernels' source.
type bug struct{ file, right, wrong string }

func startInterpreter(t *testing.T, planted bug) *interpreter {
	emulator := filepath.Join(cudatest.Emulate(t), cudatest.Libraries[0])
	cmd := testenv.Triton(t, "-m", "triton_kernels.interpret", emulator)
	cmd.Env = append(os.Environ(), "TRITON_INTERPRET=1")
	cmd.Dir = t.TempDir()
	copied := filepath.Join(cmd.Dir, "triton_kernels")
	must(t, os.CopyFS(copied, os.DirFS(filepath.Join(testenv.Root(), "tools", "triton_kernels"))))
	if planted.file != "" {
		path := filepath.Join(copied, planted.file)
		source, err := os.ReadFile(path)
		if err != nil || !strings.Contains(string(source), planted.right) {
			t.Fatalf("%s no longer has %s (%v)", planted.file, planted.right, err)
		}
		must(t, os.WriteFile(path, []byte(strings.Replace(string(source), planted.right, planted.wrong, 1)), 0o600))
	}
	var log bytes.Buffer
	cmd.Stderr = &log
	requests, err := cmd.StdinPipe()
	must(t, err)
	replies, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	stop := func() string {
		_ = requests.Close()
		_ = cmd.Wait() // a failure has already shown as a missing reply
		return log.String()
	}
	t.Cleanup(func() { stop() })
	return &interpreter{T: t, requests: requests, replies: replies, stop: stop}
}

// launch sends the device's memory through files, and writes back what the kernel has changed.
func (in *interpreter) launch(q *queue, spec kernel.Spec, l tritonLaunch) {
	type allocation struct {
		Address driver.Address
		File    string
	}
	request := struct {
		kernel.Spec
		Blocks      int
		Arguments   [][]byte
		Allocations []allocation
	}{Spec: spec, Blocks: l.blocks, Arguments: encodeArguments(in.T, spec, l)}
	dir := in.TempDir()
	for i, b := range in.buffers {
		if b.size == 0 {
			continue
		}
		contents := q.Pin(b.size)
		q.Download(contents, b.at)
		must(in, q.Finish())
		file := filepath.Join(dir, fmt.Sprint(i))
		must(in, os.WriteFile(file, contents, 0o600))
		request.Allocations = append(request.Allocations, allocation{b.at, file})
	}
	must(in, json.NewEncoder(in.requests).Encode(request))
	if _, err := io.ReadFull(in.replies, make([]byte, 1)); err != nil {
		in.Fatalf("the interpreter failed on %v:\n%s", spec, in.stop())
	}
	for _, a := range request.Allocations {
		contents, err := os.ReadFile(a.File)
		must(in, err)
		write(q, a.Address, contents...)
	}
	in.launched = append(in.launched, spec)
}

var (
	ptxParameter = regexp.MustCompile(`(?m)^\.param \.([a-z]\d+) `)
	ptxTypes     = map[string]string{"int32": "u32", "float32": "f32", "driver.Address": "u64"}
)

// encodeArguments returns the bytes that driver.Stream.Launch would pass, and checks their types against the PTX.
func encodeArguments(t *testing.T, spec kernel.Spec, l tritonLaunch) (encoded [][]byte) {
	var types, declared []string
	for _, arg := range l.args {
		if n, ok := arg.(int); ok {
			arg = int32(n)
		}
		data, err := binary.Append(nil, binary.LittleEndian, arg)
		must(t, err)
		encoded = append(encoded, data)
		types = append(types, ptxTypes[fmt.Sprintf("%T", arg)])
	}
	generated, _ := kernel.FindTriton(spec)
	ptx, err := generated.PTX()
	must(t, err)
	for _, match := range ptxParameter.FindAllSubmatch(ptx, -1) {
		declared = append(declared, string(match[1]))
	}
	if !slices.Equal(types, declared) {
		t.Fatalf("%v takes %v, but is launched with %v", spec, declared, types)
	}
	return encoded
}

type (
	interpretedGroupedGEMM struct {
		tritonGroupedGEMM
		*interpreter
	}
	interpretedAttention struct {
		tritonAttention
		*interpreter
	}
)

func (k interpretedGroupedGEMM) launch(q *queue, spec kernel.Spec, g *groupedGEMM, rows int) {
	if !k.supports(b200, g, rows) {
		k.Fatalf("%v does not take %d rows of the %v", k, rows, g)
	}
	k.interpreter.launch(q, spec, k.arguments(g, rows))
}

func (k interpretedAttention) launch(q *queue, spec kernel.Spec, a *attentionLaunch, rows int) {
	if !k.supports(b200, a, rows) {
		k.Fatalf("%v does not take the %v", k, a)
	}
	k.interpreter.launch(q, spec, k.arguments(a, rows))
}

// A tritonCase is a layer, and the tile height of its grouped GEMMs.
type tritonCase struct {
	layerCase
	height tritonGroupedGEMM
}

// agrees reports whether a step gives the same bits with the Triton kernels as with their twins. All its other kernels,
// such as the sort and the merge of partials, run on the emulator.
func (in *interpreter) agrees(t *testing.T, c tritonCase) bool {
	in.T = t
	setList(t, &groupedGEMMKernels)
	setList(t, &attentionKernels)
	c.oneStep = !testenv.Long()
	want, _ := c.run(t)
	c.step = func(e *Executor, batch *graph.Batch) {
		in.buffers = slices.Concat(e.weights, e.working, []*buffer{e.cache.buffer})
		for _, choice := range e.moe.choices {
			choice.chosen[len(choice.chosen)-1] = interpretedGroupedGEMM{c.height, in}
		}
		for _, group := range e.attention.groups {
			group.choices[prefillTiles].chosen[0] = interpretedAttention{interpreter: in}
		}
		e.begin(batch, nil)
		for _, task := range e.passes[graph.TargetPass].body {
			task.issue(e.queue, e.limits.Rows)
		}
		must(t, e.queue.Finish())
	}
	before := len(in.launched)
	got, _ := c.run(t)
	if len(in.launched) == before {
		t.Fatal("no Triton kernel ran")
	}
	if len(got) != len(want) { // every planted bug would then seem to be caught
		t.Fatalf("got %d results, and %d from the twins", len(got), len(want))
	}
	return slices.Equal(got, want)
}

// raggedExperts has inputs that end within a scale block, and outputs that fill no tile. With a limit, the SwiGLU is
// part of the result, and so is compared in FP32. Otherwise it is stored in BF16.
func raggedExperts(block quant.Block, limit float32, long bool) layerCase {
	name := fmt.Sprintf("experts with scales %v and limit %v", block, limit)
	return layerCase{name: name, rows: []int{210}, long: long,
		record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
			const experts, hidden, width = 3, 272, 144
			// These inputs are large enough for the gates to pass the limit, and both ends of exp's range.
			x := s.SigmoidGate(input(hidden), 4, 2e4, nil)
			router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: 2, Scale: 1})
			multiply := func(role string, x *graph.Value, outputs, inputs int) *graph.Value {
				w := s.Param(weightName(block, role), graph.Replicated, experts, outputs, inputs)
				return s.GroupedLinear(x, w, router)
			}
			activated := s.SwiGLU(multiply("gate", x, width, hidden), multiply("up", x, width, hidden), limit)
			down := multiply("down", activated, 132, width)
			if limit == 0 {
				return down
			}
			return s.Concat(activated, down, 1)
		}}
}

func tritonCases() []tritonCase {
	type spec = graph.AttentionSpec
	square, perRow := quant.Block{Outputs: 128, Inputs: 128}, quant.Block{Outputs: 1, Inputs: 64}
	// The options' Shuffle splits some contexts into partials.
	// Two sequences start a span after their first tile, which therefore has no keys in that span.
	histories, rows := []int{0, 464, 528, 464}, []int{45, 53, 31, 50}
	attention := func(name string, s spec, long bool) tritonCase {
		return tritonCase{layerCase: layerCase{name: name, record: attentionLayerOf(s), histories: histories,
			rows: rows, long: long}}
	}
	longSpans := attention("long spans", spec{Heads: 3, KVHeads: 1, HeadDim: 128}, true)
	longSpans.histories, longSpans.rows = []int{9200, 9200}, []int{40, 30}
	return []tritonCase{
		{raggedExperts(square, 7, false), 128},
		attention("heads of 256", spec{Heads: 3, KVHeads: 1, HeadDim: 256}, false),
		attention("heads of 128 in a window", spec{Heads: 6, KVHeads: 2, HeadDim: 128, Window: 300}, false),
		{layerCase{name: "two Linears in one launch, with a bias", rows: []int{170},
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				x := input(144)
				linear := func(role string, outputs int) *graph.Value {
					w := s.Param(weightName(perRow, role), graph.Replicated, outputs, 144)
					return s.Linear(x, w, s.Param(role+" bias", graph.Replicated, outputs))
				}
				return s.Concat(linear("q", 140), linear("k", 20), 1)
			}}, 64},
		{layerCase{name: "a BF16 matrix for each head", rows: []int{170},
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				return s.GroupedLinear(input(2*80), s.Param("keys", graph.Replicated, 2, 72, 80), nil)
			}}, 128},
		{layerCase{name: "a shared expert beside routed ones", rows: []int{170}, long: true,
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				return nn.MoE{Experts: 3, TopK: 2, Width: 80, Shared: 48, RoutedScale: 1}.Forward(s, input(96))
			}}, 64},
		{raggedExperts(square, 0, true), 64},
		{raggedExperts(perRow, 0, true), 128},
		{raggedExperts(perRow, 7, true), 64},
		{raggedExperts(quant.Block{}, 0, true), 128},
		{raggedExperts(quant.Block{}, 7, true), 64},
		attention("heads of 128", spec{Heads: 6, KVHeads: 2, HeadDim: 128}, true),
		longSpans,
		{layerCase{name: "attention with a BF16 output", histories: histories, rows: rows, long: true,
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				attended := attentionLayerOf(spec{Heads: 3, KVHeads: 1, HeadDim: 128})(s, input)
				return nn.Linear(s, attended, 16, graph.Replicated, false)
			}}, 0},
	}
}

func TestTheTritonKernelsGiveTheirTwinsBitsInTheInterpreter(t *testing.T) {
	in := startInterpreter(t, bug{})
	for _, c := range tritonCases() {
		if c.long && !testenv.Long() {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			if !in.agrees(t, c) {
				t.Error("the bits differ")
			}
		})
	}
	for _, k := range kernel.TritonKernels() {
		if testenv.Long() && !slices.Contains(in.launched, k.Spec) {
			t.Errorf("no case runs %v", k.Spec)
		}
	}
}

// Most of these bugs only change a rounding.
func TestTheInterpreterShowsPlantedBugs(t *testing.T) {
	cases := tritonCases()
	experts, wide, window := cases[0], cases[1], cases[2]
	unfusedMerge := bug{"attention.py", "tl.fma(span_acc, new_weight[:, None], total_acc",
		"(span_acc * new_weight[:, None] + total_acc"}
	for i, planted := range []struct {
		tritonCase
		bug
	}{
		{experts, bug{"grouped_gemm.py", "tl.fma(chain, scale[:, None], total)", "chain * scale[:, None] + total"}},
		{experts, bug{"arith.py", "tl.where(up < -bound, -bound, up)", "up"}},
		{experts, bug{"arith.py", "tl.where(x > host.EXP_MAX, host.EXP_MAX, x)", "x"}},
		{experts, bug{"arith.py", "tl.fma(p, r, host.EXP_SERIES[i])", "p * r + host.EXP_SERIES[i]"}},
		{wide, bug{"attention.py", "tl.dot(weights, ones, sums * rescale)", "tl.dot(weights, ones) + sums * rescale"}},
		{wide, bug{"attention.py", "acc * tl.div_rn(1.0, total)[:, None]", "tl.div_rn(acc, total[:, None])"}},
		{wide, bug{"attention.py", "tl.store(partial + 1, total,", "tl.store(partial + 1, total * 1.000001,"}},
		{window, bug{"attention.py", "is_between(own_first - start", "is_between(own_first // 2 * 2 - start"}},
		{wide, unfusedMerge},
		{window, unfusedMerge},
		{window, bug{"attention.py", "first_span - own_span, tile_part)", "tile_part, tile_part)"}},
		{wide, bug{"attention.py", "tl.store(counter, 0, taken == jobs - 1)", "pass"}},
	} {
		if i > 0 && !testenv.Long() {
			break
		}
		t.Run(planted.wrong, func(t *testing.T) {
			if startInterpreter(t, planted.bug).agrees(t, planted.tritonCase) {
				t.Error("the bug changed no bit")
			}
		})
	}
}

func TestOnlyAB200IsOfferedTheTritonKernels(t *testing.T) {
	for name, want := range map[string][]string{
		"qwen3.8-27b": {"triton_paged_attention"},
		"glm-5.3":     {"triton_grouped_gemm"},
	} {
		program := released(t, name)
		for _, capability := range []int{90, 100, 103, 120} {
			card := &driver.Device{Capability: capability, SMs: b200.SMs, SharedBytes: b200.SharedBytes}
			limits := backend.Limits{Rows: 4096, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 1000, Cache: arith.BF16}
			p, err := newPlan(card, program, limits, Options{})
			must(t, err)
			var offered []string
			for _, spec := range p.specs {
				if _, generated := kernel.FindTriton(spec); generated && !slices.Contains(offered, spec.Name) {
					offered = append(offered, spec.Name)
				}
			}
			if slices.Equal(offered, want) != (capability == 100) || capability != 100 && offered != nil {
				t.Errorf("for %s, sm_%d is offered %v", name, capability, offered)
			}
		}
	}
}

// emulateB200 returns a GPU that is offered the Triton kernels. It refuses their PTX, as an old driver would.
func emulateB200(t *testing.T) *GPU {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_CAPABILITY", "100")
	return openGPU(t)
}

func TestRefusedPTXMeansTheTwin(t *testing.T) {
	g := emulateB200(t)
	program, _ := raggedExperts(quant.Block{}, 0, false).program()
	limits := backend.Limits{Rows: 40, Outputs: 1, Slots: 1, Pages: 3}
	guard := probeHere(t, g, program, limits, "GroupedGEMM")
	got := guard.Outcome(tritonGroupedGEMM(0).family())
	if got.Status != Refused || !strings.Contains(got.Cause, "load") {
		t.Errorf("got %+v", got)
	}
	for _, o := range []Options{{Guard: guard}, {}} {
		e, err := g.Compile(program, limits, o)
		must(t, err)
		if inUse := fmt.Sprint(e.KernelsInUse()...); strings.Contains(inUse, "tcgen05") {
			t.Errorf("the kernels are %s", inUse)
		}
		e.Close()
	}
}

// The guard's trials have poisoned memory, shared pages, idle experts and subnormal weights. If one of them failed a
// correct kernel, no B200 would ever use it.
func TestTheTritonKernelsPassTheGuardsTrialsInTheInterpreter(t *testing.T) {
	if !testenv.Long() {
		t.Skip("this is a long test")
	}
	g := emulateB200(t)
	in := startInterpreter(t, bug{})
	for _, c := range tritonCases() {
		program, _ := c.program()
		whole, err := newPlan(g.Device, program, backend.Limits{Rows: 160, Outputs: 1, Slots: 8, Pages: 80}, Options{})
		must(t, err)
		before := len(in.launched)
		for _, choice := range whole.choices {
			for _, own := range choice.probes(whole) {
				if !strings.HasPrefix(own.Family, "tcgen05") {
					continue
				}
				p, err := own.Layer.rebuild(g.Device)
				must(t, err)
				switch choice := p.choices[0].(type) {
				case *groupedGEMMChoice:
					expectToPassTrials(in, g, p, choice, groupedGEMMKernel(interpretedGroupedGEMM{c.height, in}))
				case *attentionChoice:
					expectToPassTrials(in, g, p, choice, attentionKernel(interpretedAttention{interpreter: in}))
				}
			}
		}
		if len(in.launched) == before {
			t.Errorf("%s had no trial", c.name)
		}
	}
}

// expectToPassTrials is like GPU.probeLayer, but captures no CUDA graph, since the interpreter runs at once.
func expectToPassTrials[S tunable[C], C interface {
	comparable
	candidate[S]
}](in *interpreter, g *GPU, p *plan, c *choice[S, C], k C) {
	must(in, g.load(p.trialSpecs()...))
	q := g.newQueue()
	defer q.Close()
	pr := &prober{tuner: newTuner(p, q, q), family: familyOf(k), rng: rand.New(rand.NewPCG(1, 1))}
	in.buffers = slices.Concat(p.weights, p.working)
	allocate(q, in.buffers...)
	for _, fill := range p.constants {
		fill(q)
	}
	for variant := range trialsPerBucket {
		pr.randomizeWeights(variant)
		trial := c.layers[0].stageTrial(pr, c.buckets[len(c.buckets)-1], variant)
		hash := func(k C) uint64 { return c.hashTrial(pr, trial, k, 0) }
		want := hash(c.baseline)
		if hash(k) != want || hash(c.baseline) != want {
			in.Errorf("%v fails trial %d of the %v", k, variant, c.layers[0])
		}
		must(in, q.Finish())
	}
}
