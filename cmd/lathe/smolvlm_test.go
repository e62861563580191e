package main

import (
	"encoding/base64"
	"math"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestLimitsCountATiledImageOnceAndAllItsTokens(t *testing.T) {
	dir, want := visionModel(t, "idefics3")
	messages, tokens := want.Get("messages").Raw, int(want.Get("tokens.#").Int())
	refuses := func(p *process, cause string) {
		t.Helper()
		if status, reply := p.nextToken(t, messages, nil); status != http.StatusBadRequest ||
			!strings.Contains(reply.Get("error.message").Str, cause) {
			t.Errorf("got %d %s, want %q", status, reply, cause)
		}
	}
	refuses(serve(t, dir, "--limit-mm-per-prompt.image", "1"), "holds 2 images")

	short := serve(t, dir, "--max-model-len", strconv.Itoa(tokens-1))
	refuses(short, "the prompt has "+strconv.Itoa(tokens)+", of which images take")
	// The cut falls within the first image, whose tiles and markers must all go.
	_, reply := short.nextToken(t, messages, object{"truncate_prompt_tokens": tokens - 30})
	if kept := reply.Get("prompt_token_ids").Raw; strings.Count(kept, "258") != 3*16 {
		t.Errorf("the truncated prompt is %s", reply)
	}

	p := serve(t, dir, "--dtype", "float32", "--limit-mm-per-prompt.image", "2", "--mm-processor-cache-gb", "0")
	p.expectReference(t, want, messages, nil)

	unsplit := serve(t, dir, "--mm-processor-kwargs", `{"do_image_splitting": false}`)
	unsplit.nextToken(t, messages, nil)
	unsplit.awaitMetric(t, "lathe_images_encoded_total", "2")
}

// The reference comes from tools/smolvlm_reference.py. Its photograph is one of Go's own test images.
func TestTheReleasedSmolVLMDescribesImagesAsTransformersDoes(t *testing.T) {
	if os.Getenv("LATHE_TEST_LARGE_MODELS") == "" {
		t.Skip("set LATHE_TEST_LARGE_MODELS=1 to download and run it")
	}
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	must(t, err)
	t.Setenv("GOROOT", strings.TrimSpace(string(goRoot)))
	folder := filepath.Join("testdata", "smolvlm")
	text, err := os.ReadFile(filepath.Join(folder, "reference.json"))
	must(t, err)
	reference := gjson.ParseBytes(text)

	for dtype, tolerance := range map[string]float64{"float32": 1e-3, "auto": 0.15} {
		p := serve(t, reference.Get("model").Str, "--dtype", dtype)
		for _, want := range reference.Get("images").Array() {
			path := os.ExpandEnv(want.Get("path").Str)
			if !filepath.IsAbs(path) {
				path = filepath.Join(folder, path)
			}
			t.Run(dtype+"/"+filepath.Base(path), func(t *testing.T) {
				reply := p.describe(t, path, reference)
				if reply.Get("prompt_token_ids").Raw != want.Get("prompt").Raw {
					t.Fatalf("the prompt is %s, want %s", reply.Get("prompt_token_ids"), want.Get("prompt"))
				}
				agreed, worst, mean := compareReplies(reply.Get("choices.0"), want)
				content := reply.Get("choices.0.message.content").Str
				t.Logf("%d of %d tokens agree, with a largest error of %.1e and a mean of %.1e: %q",
					agreed, want.Get("reply.#").Int(), worst, mean, content)
				// In 16 bits, rounding may flip a choice between two tokens that are nearly as likely.
				if !(worst <= tolerance) || agreed < 5 || dtype == "float32" && content != want.Get("text").Str {
					t.Errorf("transformers says %q", want.Get("text").Str)
				}
			})
		}
		p.stop(t)
	}
}

func (p *process) describe(t *testing.T, path string, settings gjson.Result) gjson.Result {
	file, err := os.ReadFile(path)
	must(t, err)
	url := "data:image/png;base64," + base64.StdEncoding.EncodeToString(file)
	content := []object{
		{"type": "image_url", "image_url": object{"url": url}},
		{"type": "text", "text": settings.Get("question").Str},
	}
	return p.chatOK(t, object{"model": p.model, "messages": []object{{"role": "user", "content": content}},
		"max_tokens": settings.Get("max_tokens").Int(), "temperature": 0, "logprobs": true, "return_token_ids": true})
}

// compareReplies returns how many tokens two replies share at their start, and the errors of those tokens' logprobs.
func compareReplies(choice, want gjson.Result) (agreed int, worst, mean float64) {
	tokens, logprobs := choice.Get("token_ids").Array(), choice.Get("logprobs.content.#.logprob").Array()
	wantLogprobs := want.Get("logprobs").Array()
	for i, token := range want.Get("reply").Array() {
		if i == len(logprobs) || tokens[i].Int() != token.Int() {
			break
		}
		off := math.Abs(logprobs[i].Num - wantLogprobs[i].Num)
		worst = max(worst, off)
		mean += off
		agreed++
	}
	return agreed, worst, mean / float64(agreed)
}
