package main

import (
	"encoding/base64"
	"encoding/json"
	"io"
	"maps"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

// visionModel returns a copy of a tiny multimodal checkpoint, and transformers' output for a conversation with it.
func visionModel(t *testing.T, family string) (dir string, want gjson.Result) {
	dir = t.TempDir()
	source := filepath.Join(testenv.Root(), "internal", "model", "testdata", family+"-images")
	must(t, os.CopyFS(dir, os.DirFS(source)))
	reference, err := os.ReadFile(source + ".json")
	must(t, err)
	return dir, gjson.GetBytes(reference, "conversation")
}

// nextToken asks for one token after some messages, which are JSON.
func (p *process) nextToken(t testing.TB, messages string, fields object) (int, gjson.Result) {
	request := object{"model": p.model, "messages": json.RawMessage(messages), "max_tokens": 1, "logprobs": true,
		"top_logprobs": 5, "temperature": 0, "return_token_ids": true}
	maps.Copy(request, fields)
	return p.chat(t, request)
}

// expectReference compares a reply's prompt and top log-probabilities with want. It returns the cached tokens.
func (p *process) expectReference(t *testing.T, want gjson.Result, messages string, fields object) (cached int64) {
	t.Helper()
	_, reply := p.nextToken(t, messages, fields)
	if reply.Get("prompt_token_ids").Raw != want.Get("tokens").Raw {
		t.Fatalf("got %s, want the tokens %s", reply, want.Get("tokens"))
	}
	for i, logprob := range want.Get("top").Array() {
		got := reply.Get("choices.0.logprobs.content.0.top_logprobs.#.logprob").Array()[i]
		if !(math.Abs(got.Num-logprob.Num) <= 1e-4) {
			t.Errorf("log-probability %d is %v, want %v", i, got, logprob)
		}
	}
	return reply.Get("usage.prompt_tokens_details.cached_tokens").Int()
}

// qwen3VLRecipe has the flags of vLLM's recipes for Qwen3-VL on one node.
const qwen3VLRecipe = "--tensor-parallel-size 4 --mm-encoder-tp-mode data --enable-expert-parallel --async-scheduling " +
	"--limit-mm-per-prompt.video 0 --gpu-memory-utilization 0.95 --max-num-seqs 128 --skip-mm-profiling " +
	"--mm-processor-cache-type shm"

func TestImageFilesGiveTransformersReply(t *testing.T) {
	for family, flags := range map[string]string{"qwen3_5": "", "qwen3_5_moe": "-tp 2", "qwen4_exp": "--device cuda",
		"glm5_next": "-dp 2", "qwen3_vl": "", "qwen3_vl_moe": qwen3VLRecipe, "idefics3": ""} {
		t.Run(family, func(t *testing.T) {
			if strings.Contains(flags, "cuda") {
				cudatest.Emulate(t)
				t.Setenv("CUDA_VISIBLE_DEVICES", "0")
				flags += " --max-num-batched-tokens 64 --max-num-seqs 2 --max-model-len 128 --speculative-config.method none"
			}
			dir, want := visionModel(t, family)
			p := serve(t, dir, strings.Fields("--dtype float32 "+flags)...)
			if p.expectReference(t, want, want.Get("messages").Raw, nil) != 0 ||
				p.expectReference(t, want, want.Get("messages").Raw, nil) != want.Get("tokens.#").Int()-1 {
				t.Error("only the second request should be cached")
			}
			encoded := "2"
			if family == "idefics3" {
				encoded = "8" // the images have four tiles and two, and each has a global image
			}
			p.awaitMetric(t, "lathe_images_encoded_total", encoded)
		})
	}
}

func TestImagesAreKnownByContentWhereverTheyComeFrom(t *testing.T) {
	dir, want := visionModel(t, "qwen3_5")
	messages := want.Get("messages").Raw
	first := want.Get("messages.0.content.0.image_url.url").Str
	second := want.Get("messages.2.content.1.image_url.url").Str
	host := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.Copy(w, base64.NewDecoder(base64.StdEncoding, strings.NewReader(first[strings.Index(first, ",")+1:])))
	}))
	defer host.Close()
	flags := []string{"--dtype", "float32", "--allowed-media-domains", "127.0.0.1", "--kv-disk-cache", t.TempDir(),
		"--mm-processor-cache-gb", "0.001"}
	p := serve(t, dir, flags...)
	p.expectReference(t, want, strings.Replace(messages, first, host.URL, 1), nil)
	p.nextToken(t, strings.Replace(messages, `"user"`, `"system"`, 1), nil) // another prefix, with the same images
	p.awaitMetric(t, "lathe_images_encoded_total", "2")
	p.expectReference(t, want, messages, object{"cache_salt": "another user"})
	p.awaitMetric(t, "lathe_images_encoded_total", "4")
	p.stop(t)

	// After a restart the images come in another order, so the cache gives them other numbers.
	p = serve(t, dir, flags...)
	p.nextToken(t, strings.NewReplacer(first, second, second, first).Replace(messages), nil)
	if cached := p.expectReference(t, want, messages, nil); cached != want.Get("tokens.#").Int()-1 {
		t.Errorf("%d tokens came back from the disk", cached)
	}
}

func TestImagesAreRefusedWithTheCause(t *testing.T) {
	dir, want := visionModel(t, "qwen3_5")
	messages, first := want.Get("messages").Raw, want.Get("messages.0.content.0.image_url.url").Str
	refuses := func(p *process, messages, cause string) {
		t.Helper()
		if status, reply := p.nextToken(t, messages, nil); status != http.StatusBadRequest ||
			!strings.Contains(reply.Get("error.message").Str, cause) {
			t.Errorf("got %d %s, want %q", status, reply, cause)
		}
	}
	p := serve(t, dir)
	refuses(p, strings.Replace(messages, first, first[:len(first)-80], 1), "messages[0].content[0]")
	refuses(p, strings.Replace(messages, first, p.url+"/health", 1), "--allowed-media-domains")
	refuses(serve(t, dir, "--limit-mm-per-prompt", `{"image": {"count": 1}, "video": 0}`), messages, "at most 1")
	refuses(serve(t, dir, "--language-model-only"), messages, "--language-model-only")
	expectStartRefused(t, []string{dir, "--mm-processor-kwargs.do_sharpen", "true"}, "do_sharpen")
	expectStartRefused(t, []string{dir, "--limit-mm-per-prompt.images", "2"}, "--limit-mm-per-prompt")
	expectStartRefused(t, []string{dir, "--allowed-media-domains", "https://example.com"}, "bare hosts")

	must(t, os.Remove(filepath.Join(dir, "preprocessor_config.json")))
	p = serve(t, dir)
	refuses(p, messages, "preprocessor_config.json")
	if !strings.Contains(p.log, "serving text only") {
		t.Errorf("the log is %s", p.log)
	}
}

func TestAnUnimplementedTowerLeavesTheTextModelServed(t *testing.T) {
	withTemplate, want := visionModel(t, "qwen3_5")
	p := serve(t, tinyModel(t, "kimi_k25"), "--chat-template", filepath.Join(withTemplate, "chat_template.jinja"))
	if status, reply := p.nextToken(t, `[{"role": "user", "content": "Hello"}]`, nil); status != http.StatusOK {
		t.Errorf("text got %d %s", status, reply)
	}
	status, reply := p.nextToken(t, want.Get("messages").Raw, nil)
	const cause = "the vision tower of kimi_k25 is not implemented"
	if status != http.StatusBadRequest || !strings.Contains(reply.Get("error.message").Str, cause) {
		t.Errorf("an image got %d %s", status, reply)
	}
}

func TestAConversationOfImagesFindsItsEnginesDiskAgain(t *testing.T) {
	dir, want := visionModel(t, "qwen3_5")
	flags, messages := []string{"--dtype", "float32", "-dp", "2", "--kv-disk-cache", t.TempDir(),
		"--mm-processor-cache-gb", "0"}, want.Get("messages").Raw
	p := serve(t, dir, flags...)
	p.complete(t, object{"prompt": "for the first engine", "max_tokens": 1})
	p.expectReference(t, want, messages, nil)
	p.stop(t)
	cached := serve(t, dir, flags...).expectReference(t, want, messages, nil)
	if cached != want.Get("tokens.#").Int()-1 {
		t.Errorf("%d tokens came back from the disk", cached)
	}
}
