package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/bench/client"
	"lathe/internal/model/shapes"
	"lathe/internal/testenv"
)

const speculative, noDrafts = "--speculative-config", `{"method": "none"}`

func (p *process) draftCounters(t testing.TB) (drafted, accepted, steps float64) {
	c, err := client.Connect(t.Context(), p.url, controlKey, "", time.Minute)
	must(t, err)
	d := c.SpecDecodeCounters(t.Context())
	return d.Drafted, d.Accepted, d.Steps
}

// Suffix drafts are off, so only the MTP head can be right.
func TestATrainedMTPHeadIsMostlyRight(t *testing.T) {
	dir := tinyModel(t, "trained")
	ask := func(p *process) (replies []string) {
		for _, prompt := range []string{"Subject to the terms and conditions of this",
			"You may add Your own copyright statement", "Unless required by applicable law"} {
			_, reply := p.complete(t, object{"prompt": prompt, "max_tokens": 80, "temperature": 0, "logprobs": 2})
			replies = append(replies, reply.Get("choices").Raw)
		}
		return replies
	}
	for name, flags := range map[string][]string{"cpu": nil, "unrounded": {"--unrounded-drafts"}, "cuda": smallSteps} {
		t.Run(name, func(t *testing.T) {
			if name == "cuda" {
				cudatest.Emulate(t)
			}
			p := serve(t, dir, slices.Concat(flags,
				[]string{speculative, `{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}`})...)
			if got, want := ask(p), ask(serve(t, dir,
				slices.Concat(flags, []string{speculative, noDrafts})...)); !slices.Equal(got, want) {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			drafted, accepted, steps := p.draftCounters(t)
			t.Logf("%v of %v drafts were accepted: %.2f tokens a step", accepted, drafted,
				1+accepted/steps)
			if !(accepted > 0.7*drafted && drafted > 2.5*steps) {
				t.Error("too few")
			}
			p.awaitMetric(t, `vllm:spec_decode_num_accepted_tokens_per_pos_total`, `[1-9]\d`)
		})
	}
}

func trainedEAGLE() string {
	return filepath.Join(testenv.Root(), "internal", "model", "testdata", "eagle3", "trained")
}

// The drafter has a reduced vocabulary. Suffix drafts are off at a fixed depth, so only it can be right.
func TestATrainedEAGLE3DrafterIsMostlyRight(t *testing.T) {
	dir := tinyModel(t, "trained")
	drafter := trainedEAGLE()
	ask := func(p *process) (replies []string) {
		for i, prompt := range []string{"Subject to the terms and conditions of this",
			"You may add Your own copyright statement", "Unless required by applicable law"} {
			_, reply := p.complete(t, object{"prompt": prompt, "max_tokens": 80, "temperature": float64(i) / 2,
				"seed": 1, "logprobs": 2})
			replies = append(replies, reply.Get("choices").Raw)
		}
		return replies
	}
	fixed := fmt.Sprintf(`{"model": %q, "num_speculative_tokens": 3, "method": "eagle3", `+
		`"draft_tensor_parallel_size": 1}`, drafter)
	for name, c := range map[string]struct {
		flags            []string
		config, drafters string
	}{
		"cpu":          {nil, fixed, `drafts="eagle3 \(`},
		"two ranks":    {[]string{"-tp", "2"}, fixed, `drafts="eagle3 \(`},
		"cuda":         {smallSteps, fixed, `drafts="eagle3 \(`},
		"chosen depth": {nil, fmt.Sprintf(`{"model": %q}`, drafter), `drafts="eagle3, mtp .* and suffix"`},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "cuda" {
				if !testenv.Long() {
					t.Skip("set LATHE_TEST_LONG=1")
				}
				cudatest.Emulate(t)
			}
			p := serve(t, dir, slices.Concat(c.flags, []string{speculative, c.config})...)
			plain := serve(t, dir, slices.Concat(c.flags, []string{speculative, noDrafts})...)
			if got, want := ask(p), ask(plain); !slices.Equal(got, want) {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			if !regexp.MustCompile(c.drafters).MatchString(p.log) {
				t.Errorf("the log lacks %s", c.drafters)
			}
			if c.config != fixed {
				return
			}
			drafted, accepted, steps := p.draftCounters(t)
			t.Logf("%v of %v drafts were accepted: %.2f tokens a step", accepted, drafted, 1+accepted/steps)
			if !(accepted > 0.6*drafted && drafted > 2.5*steps) {
				t.Error("too few")
			}
		})
	}
}

func TestAnEAGLE3DrafterIsAsRightAfterSleepAndFromTheDiskCache(t *testing.T) {
	config := fmt.Sprintf(`{"model": %q, "num_speculative_tokens": 3}`, trainedEAGLE())
	p := serveControlled(t, tinyModel(t, "trained"), speculative, config, "--kv-disk-cache", t.TempDir())
	request := object{"prompt": "Subject to the terms and conditions of this License, each Contributor hereby",
		"max_tokens": 40, "temperature": 0}
	want := p.expect(t, "POST /v1/completions", request, 200, "").Get("choices").Raw
	_, first, _ := p.draftCounters(t)
	p.expect(t, "POST /sleep", nil, 200, "")
	p.expect(t, "POST /wake_up", nil, 200, "")
	cached := p.expect(t, "POST /v1/completions", request, 200, want).Get("usage.prompt_tokens_details.cached_tokens")
	if _, both, _ := p.draftCounters(t); first < 15 || both != 2*first || cached.Int() == 0 {
		t.Errorf("%v drafts were accepted, and then %v with %d cached tokens", first, both-first, cached.Int())
	}
}

func TestADrafterInAPickleIsLeftOutWithAdvice(t *testing.T) {
	drafter := t.TempDir()
	must(t, os.CopyFS(drafter, os.DirFS(trainedEAGLE())))
	must(t, os.Rename(filepath.Join(drafter, "model.safetensors"), filepath.Join(drafter, "pytorch_model.bin")))
	p := serve(t, tinyModel(t, "trained"), speculative, fmt.Sprintf(`{"model": %q, "method": "eagle3"}`, drafter))
	if !regexp.MustCompile(`(?s)only PyTorch weights.*save_file.*drafts="mtp`).MatchString(p.log) {
		t.Error(p.log)
	}
}

func TestEveryMethodGivesARealModelsOwnReplies(t *testing.T) {
	dir := testenv.ChatModel(t)
	ask := func(p *process) (replies []string) {
		for _, request := range []object{
			{"prompt": "one two three four five. one two three four five. one two", "temperature": 0,
				"stop": "three four five. one two three"},
			{"prompt": "def fibonacci(n):", "seed": 3, "n": 2, "top_p": 0.9, "frequency_penalty": 0.3,
				"repetition_penalty": 1.1, "logprobs": 3},
			{"prompt": "今天天气", "seed": 1, "min_tokens": 9, "logit_bias": object{"2": 9}},
		} {
			request["max_tokens"] = 23
			_, reply := p.complete(t, request)
			replies = append(replies, reply.Get("choices").Raw+reply.Get("usage.completion_tokens").Raw)
		}
		return replies
	}
	want := ask(serve(t, dir, speculative, noDrafts))
	for config, named := range map[string]string{
		`{"method": "self", "num_speculative_tokens": 4}`:                          `drafts="self \(\d+ MiB\)"`,
		`{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}`: `(?s)ignored=prompt_lookup_max.*drafts=suffix`,
		`{}`:                              `drafts="self .* and suffix"`,
		fmt.Sprintf(`{"model": %q}`, dir): `drafts="draft_model, self .* and suffix"`,
	} {
		p := serve(t, dir, speculative, config)
		if got := ask(p); !slices.Equal(got, want) || !regexp.MustCompile(named).MatchString(p.log) {
			t.Errorf("%s:\n got %s\nwant %s\nlog %s", config, got, want, p.log)
		}
		if _, accepted, _ := p.draftCounters(t); accepted == 0 {
			t.Errorf("%s: no draft was accepted", config)
		}
		p.stop(t)
	}
}

func TestTheDrafterIsChosenByWhatThereIsAndWhatFits(t *testing.T) {
	for _, c := range [][2]string{{"glm5_next", `drafts="mtp`}, {"qwen4_exp-fp8", `drafts="self`}} {
		if p := serve(t, tinyModel(t, c[0])); !strings.Contains(p.log, c[1]) {
			t.Errorf("%s: %s", c[0], p.log)
		}
	}
	dir := t.TempDir()
	plan := func(config []byte, flags ...string) string {
		must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
		out, _ := exec.Command(binary,
			append([]string{"plan", dir, "--workload", "fixed", "--max-concurrency", "1", "--output-len", "500"},
				flags...)...).CombinedOutput()
		return string(out)
	}
	if out := plan([]byte(`{"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 60, "num_key_value_heads": 8}`), speculative, "{}"); !strings.Contains(out, "to keep the memory for the KV cache") {
		t.Errorf("a large model's copy: %s", out)
	}
	rate := func(flags ...string) float64 {
		out := plan(shapes.Config("qwen3.8-27b", ""), flags...)
		_, figures, _ := strings.Cut(out, " Lathe ")
		n, err := strconv.ParseFloat(strings.Fields(figures + " " + out)[0], 64)
		must(t, err)
		return n
	}
	plain := rate()
	good := rate(speculative, "{}")
	bad := rate(speculative, "{}", "--draft-acceptance", "0")
	if good < 2*plain || bad < 0.97*plain || bad > plain {
		t.Errorf("simulated: %v tokens/s plain, %v with a good drafter and %v with one that is always wrong",
			plain, good, bad)
	}
	small := t.TempDir()
	fourLayers := shapes.Slice("qwen3.8-27b", `"vocab_size": 248320`)
	must(t, os.WriteFile(filepath.Join(small, "config.json"), fourLayers, 0o600))
	if separate := rate(speculative, fmt.Sprintf(`{"model": %q}`, small)); separate < 1.5*plain || separate == good {
		t.Errorf("simulated: %v tokens/s plain, and %v with a draft model", plain, separate)
	}
}

func TestADrafterThatLatheLacksGivesWayToTheDefault(t *testing.T) {
	dir, drafts := tinyModel(t, "qwen3"), regexp.MustCompile(`drafts="[^"]+"`)
	usual := serve(t, dir)
	want, _ := usual.ask(t, "a", nil)
	for config, cause := range map[string]string{
		`{"method": "mtp", "num_speculative_tokens": 3}`:                            "no MTP head",
		`{"method": "medusa", "model": "some/draft", "num_speculative_tokens": 64}`: "medusa",
		`{"method": "draft_model", "num_speculative_tokens": 3}`:                    "needs a model",
		`{"model": "./no/such/folder"}`:                                             "no/such/folder",
		fmt.Sprintf(`{"model": %q}`, testenv.ChatModel(t)):                          "vocabulary has 49152 tokens",
	} {
		p := serve(t, dir, speculative, config)
		got, _ := p.ask(t, "a", nil)
		warned := regexp.MustCompile(`WARN using the default.*` + cause).MatchString(p.log)
		if got != want || !warned || drafts.FindString(p.log) != drafts.FindString(usual.log) ||
			!drafts.MatchString(p.log) {
			t.Errorf("%s: got %s after %s", config, got, p.log)
		}
		p.stop(t)
	}
}

func TestADepthOverTheLimitIsChosenInstead(t *testing.T) {
	dir := tinyModel(t, "qwen3")
	want, _ := serve(t, dir).ask(t, "a", nil)
	p := serve(t, dir, speculative, `{"method": "suffix", "num_speculative_tokens": 32}`)
	if got, _ := p.ask(t, "a", nil); got != want || !strings.Contains(p.log, "over the limit") ||
		!strings.Contains(p.log, "drafts=suffix") {
		t.Errorf("got %s after %s", got, p.log)
	}
}

func TestBadSpeculativeConfigsStopTheStart(t *testing.T) {
	for config, want := range map[string]string{
		`{"num_speculative_tokens": 0}`:   `from 1 to 31`,
		`{"num_speculative_tokens": "3"}`: `must be an integer`,
		`mtp`:                             `not a JSON object such as`,
	} {
		for _, model := range []string{"qwen3", "glm_moe_dsa-fp8"} {
			if out, err := exec.Command(binary, "serve", tinyModel(t, model), "--port", "0", speculative,
				config).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
				t.Errorf("%s: got %v: %s", config, err, out)
			}
		}
	}
}

func TestOnlyAnMTPHeadHasADiskCacheOfItsOwn(t *testing.T) {
	for _, device := range []string{"cpu", "cuda"} {
		t.Run(device, func(t *testing.T) {
			if device == "cuda" {
				cudatest.Emulate(t)
			}
			model, flags := tinyModel(t, "qwen3_5"),
				slices.Concat(smallSteps, []string{"--device", device, "--kv-disk-cache", t.TempDir()})
			for i, method := range []string{"none", "self", "mtp", "mtp"} {
				p := serve(t, model, append(flags, speculative, `{"method": "`+method+`"}`)...)
				if _, cached := p.ask(t, "a", nil); (cached > 0) != (i%2 == 1) {
					t.Errorf("start %d reused %d tokens", i, cached)
				}
				p.stop(t)
			}
		})
	}
}
