package model_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/ref"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/fingerprint/pinned"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/sched"
	"lathe/internal/spec"
	"lathe/internal/testenv"
)

// reference is what tools/model_reference.py wrote for one model.
type reference struct {
	Tokens   []int32
	Logprobs []float64
	Top      [][]float64
	// Overrides change the config of the model that the name starts with.
	Overrides json.RawMessage
	Images    []testImage
	// Drafts has a quantized MTP head's drafts after each number of tokens.
	Drafts map[int][]graph.DraftToken
}

// tinyModels has a model named after each architecture, so no architecture can go untested. Kimi K2 is
// DeepSeek-V3 under another name, and vision_test.go tests the architectures of onlyWithImages.
var tinyModels = slices.DeleteFunc(
	slices.Concat(model.Types, []string{"llama-odd", "qwen3-window", "qwen4_exp-fp8", "glm_moe_dsa-fp8",
		"gemma4-dense", "gpt_oss-mxfp4"}),
	func(name string) bool { return name == "kimi_k2" || onlyWithImages[name] != "" })

const realModel = "smollm2"

// eachModel runs a subtest on each tiny model and on the real one.
func eachModel(t *testing.T, test func(t *testing.T, m *model.Model, want reference, tiny bool)) {
	eachOf(t, append(slices.Clone(tinyModels), realModel), test)
}

func eachOf(t *testing.T, names []string, test func(t *testing.T, m *model.Model, want reference, tiny bool)) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join("testdata", name)
			data, err := os.ReadFile(dir + ".json")
			var want reference
			if err := errors.Join(err, json.Unmarshal(data, &want)); err != nil {
				t.Fatal(err)
			}
			if name == realModel {
				dir = testenv.ChatModel(t)
			}
			m, err := openWith(t, strings.TrimSuffix(dir, "-yarn"), want.Overrides)
			if err != nil {
				t.Fatal(err)
			}
			test(t, m, want, name != realModel)
		})
	}
}

func open(t *testing.T, dir string) (*model.Model, error) { return openWith(t, dir, nil) }

func openWith(t *testing.T, dir string, overrides []byte) (*model.Model, error) {
	files, err := checkpoint.Open(dir)
	if err == nil && overrides != nil {
		files.Config, err = checkpoint.Override(files.Config, overrides, model.Rejects)
	}
	if err != nil {
		return nil, err
	}
	m, err := model.Build(files.Config)
	if err != nil {
		return nil, err
	}
	weights, err := files.Weights()
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { weights.Close() })
	return m, m.Bind(weights)
}

// A setup is one way to run a model. Without threads or a GPU, it is the reference back end.
type setup struct {
	gpu                  *cuda.GPU
	gpus                 *cuda.Ranks
	layout               parallel.Layout // unless it is zero
	threads, rows, pages int
	states, hostPages    int // states is the number of recurrent states that get extra pages
	cache                arith.DType
	without              sched.Mechanisms
	reuse, planAhead     bool
	drafts               *spec.Config
	vision               *engine.Vision
}

// planningAhead makes the engine treat an executor as it would a GPU.
type planningAhead struct{ backend.Executor }

func (planningAhead) Depth() int { return 2 }

func (s setup) compile(t *testing.T, m *model.Model) (backend.Executor, backend.Limits) {
	limits := backend.Limits{Rows: s.rows, Outputs: min(s.rows, 64), Slots: 40, Pages: s.pages,
		Context:   s.pages * graph.PageTokens,
		HostPages: s.hostPages, Cache: s.cache}
	if s.drafts != nil {
		limits.SpecRows = limits.Outputs
	}
	if groups, _ := m.Program.CacheGroups(); groups.Window > 0 {
		windows := max(1, s.states, s.pages/40)
		limits.Pages = groups.MainPages(s.pages) + windows*groups.WindowBlocks()*groups.WindowTables
	}
	s.layout.Ranks = max(s.layout.Ranks, 1)
	ranks, err := parallel.Split(m.Program, s.layout)
	if err != nil {
		t.Fatal(err)
	}
	switch {
	case s.gpus != nil:
		limits.Pages += max(1, s.states) * must(cuda.Footprint(s.gpus.GPUs[0].Device, ranks[0], limits)).StatePages
	case s.threads == 0:
		limits.Pages += m.Program.Cells().Count
	default:
		limits.Pages += max(1, s.states) * cpu.Footprint(ranks[0], limits, 1).StatePages
	}
	var executor backend.Executor
	switch {
	case s.gpus != nil:
		executor, err = s.gpus.Compile(ranks, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))}, 0)
	case s.gpu != nil:
		executor, err = s.gpu.Compile(m.Program, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
	case s.threads == 0:
		executor, err = ref.Compile(m.Program, limits)
	default:
		executor, err = cpu.CompileRanks(ranks, limits, cpu.Options{Threads: s.threads, ISA: kernel.Available()[0]}, 0)
	}
	if err != nil {
		t.Fatal(err)
	}
	return executor, limits
}

func (s setup) start(t *testing.T, m *model.Model) *engine.Engine {
	executor, limits := s.compile(t, m)
	if s.planAhead {
		executor = planningAhead{executor}
	}
	return enginetest.Start(t, executor, engine.Config{Program: m.Program, Limits: limits,
		MaxLen: s.pages * graph.PageTokens, PrefixCaching: s.reuse, Without: s.without,
		Speculation: s.drafts, Vision: s.vision})
}

// errorsIn summarises the errors in a prompt's log-probabilities.
type errorsIn struct {
	worst, mean, median float64
	logprobs            string // the results themselves, printed
}

func (e errorsIn) String() string {
	return fmt.Sprintf("largest error %.1e, mean %.1e, median %.1e", e.worst, e.mean, e.median)
}

// roundingErrors has the largest error and the mean error of each tiny model in 16 bits, with forced choices. Each is
// the larger of those measured on the CPU and on the emulated GPU.
var roundingErrors = map[string]errorsIn{
	"deepseek_v3":        {worst: 0.071, mean: 0.0073},
	"deepseek_v32":       {worst: 0.07, mean: 0.0074},
	"gemma4":             {worst: 0.22, mean: 0.021},
	"gemma4-dense":       {worst: 0.066, mean: 0.01},
	"glm4_moe_lite":      {worst: 0.044, mean: 0.0072},
	"glm5_next":          {worst: 0.43, mean: 0.036},
	"glm5_next-images":   {worst: 0.21, mean: 0.011},
	"glm_moe_dsa":        {worst: 0.069, mean: 0.011},
	"glm_moe_dsa-fp8":    {worst: 0.059, mean: 0.0081},
	"glm4_moe":           {worst: 0.022, mean: 0.0041},
	"gpt_oss":            {worst: 0.027, mean: 0.0049},
	"gpt_oss-mxfp4":      {worst: 0.025, mean: 0.0047},
	"granitemoe":         {worst: 0.0098, mean: 0.0016},
	"kimi_k25":           {worst: 0.095, mean: 0.0083},
	"llama":              {worst: 0.058, mean: 0.0065},
	"llama-odd":          {worst: 0.015, mean: 0.0016},
	"minimax_m2":         {worst: 0.032, mean: 0.0052},
	"ministral":          {worst: 0.056, mean: 0.0067},
	"mistral":            {worst: 0.038, mean: 0.006},
	"qwen2":              {worst: 0.02, mean: 0.0023},
	"qwen3":              {worst: 0.063, mean: 0.0059},
	"qwen3-window":       {worst: 0.05, mean: 0.0069},
	"qwen3_5":            {worst: 0.21, mean: 0.021},
	"qwen3_5-images":     {worst: 0.036, mean: 0.0056},
	"qwen3_5_moe":        {worst: 0.23, mean: 0.019},
	"qwen3_5_moe-images": {worst: 0.028, mean: 0.0042},
	"qwen3_moe":          {worst: 0.018, mean: 0.0032},
	"qwen3_next":         {worst: 0.036, mean: 0.0052},
	"qwen4_exp":          {worst: 0.03, mean: 0.0036},
	"qwen4_exp-fp8":      {worst: 0.0097, mean: 0.0013},
	"qwen4_exp-images":   {worst: 0.015, mean: 0.0016},
	"smollm3":            {worst: 0.047, mean: 0.0074},

	"idefics3-images":     {worst: 0.037, mean: 0.004},
	"qwen3_vl-images":     {worst: 0.024, mean: 0.0035},
	"qwen3_vl_moe-images": {worst: 0.015, mean: 0.003},
}

// pinnedOnTheGPU has a model for each kind of layer. In FP32 a GPU gives the CPU's bits, so only the tensor cores'
// results are pinned.
var pinnedOnTheGPU = []string{"llama", "ministral", "gpt_oss-mxfp4", "qwen3_5_moe", "glm_moe_dsa-fp8"}

// rounded reports whether the errors are at most half as large again as those measured for the model of a subtest.
func (e errorsIn) rounded(t *testing.T) bool {
	measured := roundingErrors[path.Base(t.Name())]
	return e.worst <= 1.5*measured.worst && e.mean <= 1.5*measured.mean
}

// forceChoices makes a model choose the experts and tokens that it chooses for a prompt in FP32, where it matches
// transformers. Otherwise a choice that rounding has flipped would be most of the error.
func forceChoices(t *testing.T, m *model.Model, want reference) {
	if w := m.Program.Work(); w.ExpertShare == 0 && w.MaxSparseKeys == 0 {
		return
	}
	choices := conformance.RecordChoices(m.Program, len(want.Tokens))
	s := setup{threads: 1, rows: 256, pages: 200, cache: arith.F32}
	if len(want.Images) > 0 {
		s = s.seeing(t, m, 0)
	}
	if found := compare(t, s.start(t, m), want); !(found.worst <= 1e-3) {
		t.Fatalf("the run whose choices are recorded has %v", found)
	}
	if err := choices.Force(); err != nil {
		t.Fatal(err)
	}
}

// transformersBF16Error returns the mean error of transformers in BF16, if the model of a subtest has BF16 weights.
func transformersBF16Error(t *testing.T) (mean float64, known bool) {
	var recorded struct{ Mean map[string]float64 }
	if err := json.Unmarshal(must(os.ReadFile("testdata/bf16-errors.json")), &recorded); err != nil {
		t.Fatal(err)
	}
	mean, known = recorded.Mean[path.Base(t.Name())]
	return mean, known
}

func compare(t *testing.T, e *engine.Engine, want reference) (found errorsIn) {
	got := enginetest.Generate(t, e, engine.Request{Prompt: want.Tokens, Images: promptImages(want.Images),
		ScorePrompt: true, TopLogprobs: len(want.Top[0])})[0].Prompt
	if len(got) != len(want.Logprobs) {
		t.Fatalf("got %d scores, want %d", len(got), len(want.Logprobs))
	}
	var all []float64
	var logprobs []float32
	for i, token := range got {
		all = append(all, math.Abs(float64(token.Logprob)-want.Logprobs[i]))
		logprobs = append(logprobs, token.Logprob)
		found.worst, found.mean = max(found.worst, all[i]), found.mean+all[i]/float64(len(got))
		for j, logprob := range want.Top[i] {
			found.worst = max(found.worst, math.Abs(float64(token.Top[j].Logprob)-logprob))
		}
	}
	slices.Sort(all)
	found.logprobs = fmt.Sprint(logprobs)
	found.median = all[len(all)/2]
	return found
}

func TestLogprobsMatchTransformers(t *testing.T) {
	eachModel(t, func(t *testing.T, m *model.Model, want reference, tiny bool) {
		setups := []setup{{threads: 2, cache: arith.F32}, {threads: 2, cache: arith.BF16}}
		if tiny {
			setups = append(setups, setup{cache: arith.F32})
		}
		for _, s := range setups {
			s.rows, s.pages = 256, 200
			found := compare(t, s.start(t, m), want)
			t.Logf("%d tokens, %v cache, %d threads: %v", len(want.Tokens), s.cache, s.threads, found)
			theirs, known := transformersBF16Error(t)
			switch {
			case s.cache == arith.F32 && !(found.worst <= 1e-3):
				t.Error("the error is too large")
			case known && !(found.mean <= theirs):
				t.Errorf("the mean error is above that of transformers in BF16, %.1e", theirs)
			case !tiny && !(found.mean <= theirs/2):
				t.Errorf("the mean error is above half that of transformers in BF16, %.1e", theirs)
			}
		}
		if tiny {
			forceChoices(t, m, want)
			if found := compare(t, setup{threads: 2, rows: 256, pages: 200}.start(t, m), want); !found.rounded(t) {
				t.Errorf("with forced choices: %v", found)
			}
		}
	})
}

func TestYaRNMatchesTransformers(t *testing.T) {
	eachOf(t, []string{"qwen3-yarn", "llama-yarn", "qwen4_exp-yarn", "glm_moe_dsa-yarn"},
		func(t *testing.T, m *model.Model, want reference, _ bool) {
			found := compare(t, setup{threads: 2, rows: 256, pages: 20, cache: arith.F32}.start(t, m), want)
			t.Log(found)
			if !(found.worst <= 1e-3) || m.MaxLen != 1024 {
				t.Errorf("the context is %d", m.MaxLen)
			}
		})
}

// The docs give these errors.
func TestAnFP8CacheIsLossyButInvariant(t *testing.T) {
	eachOf(t, []string{"qwen3", "mistral", "ministral", "glm_moe_dsa", realModel},
		func(t *testing.T, m *model.Model, want reference, tiny bool) {
			if !tiny && !testenv.Long() {
				want.Tokens, want.Logprobs = want.Tokens[:101], want.Logprobs[:100]
			}
			s := setup{threads: 2, rows: 256, pages: 200, cache: arith.FP8}
			whole := s.start(t, m)
			found := compare(t, whole, want)
			t.Logf("%d tokens: %v", len(want.Tokens), found)
			if !(found.mean > 1e-3 && found.median < 0.2) {
				t.Error("that is not the error of FP8")
			}
			if page := func(f arith.DType) int {
				return cpu.Footprint(m.Program, backend.Limits{Cache: f},
					1).Page
			}; 2*page(arith.FP8) != page(arith.BF16) {
				t.Errorf("a page has %d bytes, and %d in BF16", page(arith.FP8), page(arith.BF16))
			}
			r := engine.Request{Prompt: want.Tokens[:40], MaxTokens: 8, Logprobs: true}
			s.rows = 7
			s.threads = 1
			s.reuse = true
			s.states = 9
			if got := enginetest.Generate(t, s.start(t, m), engine.Request{Prompt: want.Tokens[:21], MaxTokens: 4},
				r)[1]; !reflect.DeepEqual(got.Tokens, enginetest.Generate(t, whole, r)[0].Tokens) {
				t.Error("batching changes the reply")
			}
		})
}

// skipRelativesUnlessLong keeps the close relatives of other models out of the slowest tests. The tests of ranks still
// run them with prefix caching, tiers and speculation.
func skipRelativesUnlessLong(t *testing.T, m *model.Model) {
	relatives := slices.Concat(families["mla"],
		[]string{"qwen3_next", "glm4_moe", "minimax_m2", "gemma4", "gpt_oss"})
	if slices.Contains(relatives, m.Type) && !testenv.Long() {
		t.Skip("only the long tests run this model here")
	}
}

func TestTheEmulatedGPUMatchesTransformers(t *testing.T) {
	eachOf(t, tinyModels, func(t *testing.T, m *model.Model, want reference, _ bool) {
		skipRelativesUnlessLong(t, m)
		cudatest.EmulateQuickly(t)
		gpu, err := cuda.Open()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(gpu.Close)
		s := setup{gpu: gpu, rows: 64, pages: 20, cache: arith.F32}
		found := compare(t, s.start(t, m), want)
		t.Log("in FP32:", found)
		if !(found.worst <= 1e-4) {
			t.Error("the error is too large")
		}
		forceChoices(t, m, want)
		s.cache = arith.BF16
		found = compare(t, s.start(t, m), want)
		t.Log("on the tensor cores, with forced choices:", found)
		if !found.rounded(t) {
			t.Error("the error is too large")
		}
		if name := path.Base(t.Name()); slices.Contains(pinnedOnTheGPU, name) {
			pinned.Check(t, "cuda/"+name, found.logprobs)
		}
	})
}

// The models read the cache with different kernels. The GPU's other rounding errors are small beside those of FP8.
func TestTheEmulatedGPUsFP8CacheIsTheCPUs(t *testing.T) {
	names := []string{"qwen3", "ministral", "qwen4_exp-fp8"}
	eachOf(t, names, func(t *testing.T, m *model.Model, want reference, _ bool) {
		cudatest.EmulateQuickly(t)
		gpu := must(cuda.Open())
		t.Cleanup(gpu.Close)
		want.Tokens = want.Tokens[:100]
		want.Logprobs = nil
		want.Top = make([][]float64, 99)
		s := setup{threads: 1, rows: 64, pages: 20, cache: arith.FP8}
		for _, token := range enginetest.Generate(t, s.start(t, m),
			engine.Request{Prompt: want.Tokens, ScorePrompt: true})[0].Prompt {
			want.Logprobs = append(want.Logprobs, float64(token.Logprob))
		}
		s.gpu = gpu
		found := compare(t, s.start(t, m), want)
		t.Log(found)
		if !(found.median <= 0.02) {
			t.Error("the error is too large")
		}
	})
}

func TestRepliesAreBitIdenticalHoweverTheyAreRun(t *testing.T) {
	eachModel(t, func(t *testing.T, m *model.Model, text reference, tiny bool) {
		skipRelativesUnlessLong(t, m)
		rng := rand.New(rand.NewPCG(1, 1))
		longest, checked := 290, 33
		if !tiny {
			longest, checked = 40, 4
		}
		var requests []engine.Request
		for i := range 33 {
			from := rng.IntN(3) // many share a prefix
			requests = append(requests, engine.Request{
				Prompt: text.Tokens[from : from+1+rng.IntN(longest)], MaxTokens: 35, Logprobs: true, TopLogprobs: 5,
				ScorePrompt: i%8 == 1,
				Sampling: sample.Params{Temperature: float32(i % 3), TopP: 0.95, FrequencyPenalty: 0.1,
					Seed: uint64(i)},
			})
		}
		// Beside recurrent states, only replies that grow a long way run out of pages.
		for i := 0; tiny && i < 3; i++ {
			requests[i].Prompt, requests[i].MaxTokens = text.Tokens[i:i+2], longest
		}
		alone, want := setup{threads: 1, rows: 512, pages: 30}.start(t, m), []engine.Update{}
		for _, r := range requests[:checked] {
			want = append(want, enginetest.Generate(t, alone, r)...)
		}

		same := func(name string, e *engine.Engine, requests []engine.Request) {
			for i, got := range enginetest.Generate(t, e, requests...)[:checked] {
				if !reflect.DeepEqual(got.Tokens, want[i].Tokens) || !reflect.DeepEqual(got.Prompt, want[i].Prompt) {
					t.Errorf("%s: request %d differs from its run alone", name, i)
				}
			}
		}
		crowded := setup{threads: 2, rows: 100, pages: 800, states: 150, reuse: true}.start(t, m)
		same("among 32 others", crowded, requests)
		cold := crowded.Stats().PrefixHits
		same("cached", crowded, requests[:checked])
		same("in chunks of 7", setup{threads: 3, rows: 7, pages: 800, planAhead: true}.start(t, m), requests[:checked])
		if crowded.Stats().PrefixHits == cold {
			t.Error("nothing was cached")
		}
		if tiny {
			tiered := setup{threads: 2, rows: 64, pages: 25, states: 3, hostPages: 20000, reuse: true,
				planAhead: true}.start(t, m)
			same("on the way to the host", tiered, requests)
			same("back from the host", tiered, requests)
			if tiered.Stats().Restored == 0 {
				t.Error("nothing came back")
			}
		}
		for _, s := range []setup{{reuse: true}, {planAhead: true}} {
			s.threads = 2
			s.rows = 64
			s.pages = longest/graph.PageTokens + 5
			s.states = 3
			s.without = sched.Growth // which would prevent the preemptions
			tight := s.start(t, m)
			same("preempted", tight, requests[:checked])
			if tight.Stats().Preemptions == 0 {
				t.Error("nothing was preempted")
			}
		}
	})
}
