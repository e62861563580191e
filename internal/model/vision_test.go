package model_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/sched"
	"lathe/internal/spec"
	"lathe/internal/testenv"
)

var withImages = []string{"qwen3_5-images", "qwen3_5_moe-images", "qwen4_exp-images", "glm5_next-images",
	"qwen3_vl-images", "qwen3_vl_moe-images", "idefics3-images"}

// onlyWithImages has the tiny checkpoint of each architecture that has no other.
var onlyWithImages = map[string]string{"qwen3_vl": "qwen3_vl-images", "qwen3_vl_moe": "qwen3_vl_moe-images",
	"idefics3": "idefics3-images", "smolvlm": "idefics3-images"}

// A testImage has the pixel values of tools/vision_reference.py, unless they are Changed.
type testImage struct{ At, Rows, Columns, Changed int }

func (i testImage) Digest() [32]byte          { return sha256.Sum256(fmt.Append(nil, i)) }
func (i testImage) Grid() (rows, columns int) { return i.Rows, i.Columns }

func (i testImage) Open(context.Context) (func([]float32, int), error) { return i.patch, nil }

func (i testImage) patch(dst []float32, patch int) {
	for j := range dst {
		n := i.At + i.Changed + patch*len(dst) + j
		dst[j] = float32(n*n%1009)/256 - 2
	}
}

func promptImages(images []testImage) (all []engine.PromptImage) {
	for _, image := range images {
		all = append(all, engine.PromptImage{At: image.At, Image: image})
	}
	return all
}

// seeing returns the setup with the vision tower of the model that the test is named for.
func (s setup) seeing(t *testing.T, m *model.Model, keptBytes int) setup {
	return s.seeingWith(t, filepath.Join("testdata", filepath.Base(t.Name())), m, keptBytes)
}

// seeingWith returns the setup with the vision tower of the checkpoint in dir.
func (s setup) seeingWith(t *testing.T, dir string, m *model.Model, keptBytes int) setup {
	weights := must(must(checkpoint.Open(dir)).Weights())
	defer weights.Close()
	v := &engine.Vision{Program: must(m.Vision(weights)).Program, Limits: backend.TowerLimits(s.rows, 400, s.cache),
		CacheBytes: keptBytes}
	if s.gpu != nil {
		v.Encoder = must(s.gpu.CompileTower(v.Program, v.Limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))}))
	} else {
		v.Encoder = must(cpu.CompileTower(v.Program, v.Limits,
			cpu.Options{Threads: s.threads, ISA: kernel.Available()[0]}))
	}
	t.Cleanup(v.Close)
	s.vision = v
	return s
}

func TestImagesMatchTransformers(t *testing.T) {
	eachOf(t, withImages, func(t *testing.T, m *model.Model, want reference, _ bool) {
		setups := []setup{{threads: 2, cache: arith.F32},
			{threads: 1, cache: arith.F32, layout: parallel.Layout{Ranks: 2}}}
		if name := filepath.Base(t.Name()); name == "qwen4_exp-images" || name == "glm5_next-images" || testenv.Long() {
			cudatest.EmulateQuickly(t)
			gpu := must(cuda.Open())
			t.Cleanup(gpu.Close)
			setups = append(setups, setup{gpu: gpu, cache: arith.F32})
		}
		for _, s := range setups {
			s.rows, s.pages = 64, 20
			found := compare(t, s.seeing(t, m, 0).start(t, m), want)
			t.Logf("in FP32, GPU %t: %v", s.gpu != nil, found)
			if !(found.worst <= 1e-3) {
				t.Error("the error is too large")
			}
		}
		forceChoices(t, m, want)
		found := compare(t, setup{threads: 2, rows: 64, pages: 20}.seeing(t, m, 0).start(t, m), want)
		if !found.rounded(t) {
			t.Errorf("in 16 bits, with forced choices: %v", found)
		}
	})
}

func TestImagesGiveTheSameBitsHoweverTheyAreRun(t *testing.T) {
	eachOf(t, withImages, func(t *testing.T, m *model.Model, text reference, _ bool) {
		// The prompts have the same tokens, and differ in one image or in where they end.
		var requests []engine.Request
		for i := range 12 {
			images := slices.Clone(text.Images[:1+i%4])
			last := &images[len(images)-1]
			last.Changed = i / 4 % 2
			requests = append(requests,
				engine.Request{Prompt: text.Tokens[:last.At+last.Rows*last.Columns+i/8*3], Images: promptImages(images),
					Logprobs: true, Sampling: sample.Params{Temperature: float32(i % 2), Seed: 1}})
			requests[i].MaxTokens = 200 - len(requests[i].Prompt)
		}
		alone, want := setup{threads: 1, rows: 512, pages: 30}.seeing(t, m, 0).start(t, m), []engine.Update{}
		for _, r := range requests {
			want = append(want, enginetest.Generate(t, alone, r)...)
		}
		if reflect.DeepEqual(want[0].Tokens, want[4].Tokens) {
			t.Fatal("the image makes no difference")
		}
		same := func(name string, s setup, keptBytes int) *engine.Engine {
			e := s.seeing(t, m, keptBytes).start(t, m)
			for range 2 {
				for i, got := range enginetest.Generate(t, e, requests...) {
					if !reflect.DeepEqual(got.Tokens, want[i].Tokens) {
						t.Errorf("%s: request %d differs from its run alone", name, i)
					}
				}
			}
			return e
		}

		if n := same("uncached", setup{threads: 3, rows: 7, pages: 200, states: 12, planAhead: true},
			1<<20).Stats().Encoded; n != 8 {
			t.Errorf("8 images were encoded %d times", n)
		}
		cached := same("cached", setup{threads: 2, rows: 100, pages: 400, states: 80, reuse: true}, 0)
		before := cached.Stats().Encoded
		if got := enginetest.Generate(t, cached, requests[11])[0]; got.Cached != len(requests[11].Prompt)-1 ||
			cached.Stats().Encoded != before {
			t.Errorf("a repeated prompt reused %d tokens, and encoded %d images", got.Cached,
				cached.Stats().Encoded-before)
		}
		if same("through the host", setup{threads: 2, rows: 64, pages: 14, states: 3, hostPages: 9000, reuse: true},
			0).Stats().Restored == 0 {
			t.Error("nothing came back")
		}
		if same("preempted", setup{threads: 2, rows: 64, pages: 14, states: 2, planAhead: true, without: sched.Growth},
			1<<20).Stats().Preemptions == 0 {
			t.Error("nothing was preempted")
		}
		m.Program.RecordSelfDrafter()
		drafts := same("with drafts", setup{threads: 2, rows: 64, pages: 200, states: 40, reuse: true,
			drafts: &spec.Config{Depth: 3}}, 0).Stats().Drafts
		if drafts.Accepted < drafts.Tokens*9/10 || drafts.Tokens < 500 {
			t.Errorf("%d of %d self-drafts were accepted", drafts.Accepted, drafts.Tokens)
		}
	})
}

func TestUnservableTowersAreRefusedByName(t *testing.T) {
	dir := filepath.Join("testdata", "qwen3_5-images")
	weights := must(must(checkpoint.Open(dir)).Weights())
	defer weights.Close()
	for changes, cause := range map[string]string{
		`"vision_config": {"depth": 1}`:                 "model.visual.blocks.1.",
		`"vision_config": {"depth": 3}`:                 "lacks tensor model.visual.blocks.2.",
		`"vision_config": {"num_heads": 4}`:             "num_heads",
		`"vision_config": {"out_hidden_size": 48}`:      "out_hidden_size",
		`"vision_config": {"hidden_act": "quick_gelu"}`: "quick_gelu",
		`"vision_config": {"patch_size": [4, 4]}`:       "patch_size has the wrong type",
		`"image_token_id": 264`:                         "image_token_id",
	} {
		config := must(checkpoint.Override(must(checkpoint.Open(dir)).Config, []byte("{"+changes+"}"),
			func([]byte) bool { return true }))
		_, err := must(model.Build(config)).Vision(weights)
		wantError(t, err, cause)
	}
}
