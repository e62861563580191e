package main

import (
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

// The first server runs without speculation, and the second reads its pages and drafts.
func TestFamiliesKeepTheirRepliesOnTwoRanksAcrossARestart(t *testing.T) {
	quick := []string{"mistral", "ministral", "smollm3", "granitemoe"}
	slowOnTheEmulator := []string{"qwen3_next", "glm4_moe", "minimax_m2", "glm4_moe_lite", "deepseek_v3",
		"deepseek_v32", "kimi_k25", "gemma4", "gpt_oss", "gpt_oss-mxfp4"}
	for _, name := range slices.Concat(quick, slowOnTheEmulator) {
		for _, device := range []string{"cpu", "cuda"} {
			if device == "cuda" && slices.Contains(slowOnTheEmulator, name) && !testenv.Long() {
				continue
			}
			t.Run(name+"/"+device, func(t *testing.T) {
				if device == "cuda" {
					cudatest.Emulate(t)
					t.Setenv("EMULATOR_GPUS", "2")
				}
				model := tinyModel(t, name)
				flags := slices.Concat(smallSteps,
					[]string{"--device", device, "-tp", "2", "--kv-disk-cache", t.TempDir(), speculative})
				request := object{"max_tokens": 20, "n": 2}

				p := serve(t, model, append(flags, `{"method": "none"}`)...)
				want, _ := p.ask(t, "a", request)
				p.stop(t)
				p = serve(t, model, append(flags, `{"method": "self", "num_speculative_tokens": 3}`)...)
				if got, cached := p.ask(t, "a", request); got != want || cached < 160 {
					t.Errorf("%d tokens were reused; got %s, want %s", cached, got, want)
				}
				p.awaitMetric(t, "vllm:spec_decode_num_draft_tokens_total", `[1-9]\d*`)
			})
		}
	}
}

func TestTheDiskCacheServesNoPagesOfOtherWindows(t *testing.T) {
	model, cache := tinyModel(t, "ministral"), t.TempDir()
	for _, c := range []struct {
		overrides string
		cached    int64
	}{
		{`{}`, 0},
		{`{"sliding_window": 40}`, 0},
		{`{"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}`, 0},
		{`{}`, 160},
	} {
		p := serve(t, model, "--kv-disk-cache", cache, "--hf-overrides", c.overrides)
		if _, cached := p.ask(t, "a", nil); cached != c.cached {
			t.Errorf("with %s, %d tokens were reused", c.overrides, cached)
		}
		p.stop(t)
	}
}

// A page of the tiny Mistral has 16 tokens of 2 layers, with keys and values for 2 heads of 16 numbers in BF16. The CPU
// pads that by one head's 1 KiB. A window of 24 tokens reaches into three pages.
func TestAWindowedModelServesItsLongestContextInOneWindowOfPages(t *testing.T) {
	model := tinyModel(t, "mistral")
	request := object{"max_tokens": 340, "prompt_logprobs": 1}
	want, _ := serve(t, model).ask(t, "a", request)
	p := serve(t, model, "--kv-cache-memory-bytes", "15K")
	if got, _ := p.ask(t, "a", request); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for _, fact := range []string{"48 tokens", "context=512", "sliding_window=24"} {
		if !strings.Contains(p.log, fact) {
			t.Errorf("the summary lacks %q: %s", fact, p.log)
		}
	}
}
