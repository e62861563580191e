package main

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

// These describe the tiny qwen3_moe.
const tinyMoELayers, tinyMoETopK = 3, 2

// expertsOf returns the numbers in a choice's routed_experts, which must be a NumPy file of bytes for some tokens.
func expertsOf(t *testing.T, choice gjson.Result, tokens int) []byte {
	t.Helper()
	const layers, topK = tinyMoELayers, tinyMoETopK
	file, err := base64.StdEncoding.DecodeString(choice.Get("routed_experts").Str)
	if err != nil || !bytes.HasPrefix(file, []byte("\x93NUMPY\x01\x00")) {
		t.Fatalf("%s has no NumPy file (%v)", choice, err)
	}
	data := 10 + int(file[8]) + int(file[9])<<8
	header := fmt.Sprintf("{'descr': '|u1', 'fortran_order': False, 'shape': (%d, %d, %d), }", tokens, layers, topK)
	if strings.TrimSpace(string(file[10:data])) != header || data%64 != 0 || len(file)-data != tokens*layers*topK {
		t.Fatalf("got %q and %d bytes, want %s", file[:data], len(file)-data, header)
	}
	return file[data:]
}

func TestRoutedExpertsComeWithEveryTierOfThePrefixCache(t *testing.T) {
	const reply, width = 6, tinyMoELayers * tinyMoETopK
	dir, prompt := tinyModel(t, "qwen3_moe"), strings.Repeat("to be or not ", 9)
	flags := []string{"--kv-disk-cache", t.TempDir(), "--chat-template", "{{ messages[0].content }}",
		"--enable-return-routed-experts"}
	request := object{"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": true}
	tokens := len(prompt) + reply - 1

	// The pages of a server without the flag have no experts, so they must not be used.
	p := serve(t, dir, flags[:4]...)
	if got := p.completeOK(t, request); got.Get("choices.0.routed_experts").Exists() {
		t.Errorf("without the flag, the reply is %s", got)
	}
	p.stop(t)
	p = serve(t, dir, flags...)
	first := p.completeOK(t, request).Get("choices.0")
	want := expertsOf(t, first, tokens)
	again := func(where string) {
		got := p.completeOK(t, request)
		if !bytes.Equal(expertsOf(t, got.Get("choices.0"), tokens), want) ||
			got.Get("usage.prompt_tokens_details.cached_tokens").Int() < 100 {
			t.Errorf("from the %s: got %s, want %s", where, got, first)
		}
	}
	again("device")
	p.stop(t)
	p = serve(t, dir, flags...)
	again("disk")

	const start = 100
	for _, choice := range p.chatOK(t, object{"messages": []object{{"role": "user", "content": prompt}}, "n": 2,
		"max_tokens": reply, "temperature": 0, "ignore_eos": true, "routed_experts_prompt_start": start,
	}).Get("choices").Array() {
		if !bytes.Equal(expertsOf(t, choice, tokens-start), want[start*width:]) {
			t.Errorf("from token %d on, a chat has %s", start, choice)
		}
	}

	request["stop"] = first.Get("text").Str[:1]
	request["prompt_logprobs"] = 0 // the experts then start to arrive before the reply does
	got := expertsOf(t, p.completeOK(t, request).Get("choices.0"), len(prompt))
	if !bytes.Equal(got, want[:len(prompt)*width]) {
		t.Errorf("after a stop string, the experts are %v", got)
	}
	request["routed_experts_prompt_start"] = len(prompt) + 1
	if status, got := p.complete(t, request); status != http.StatusBadRequest {
		t.Errorf("status %d: %s", status, got)
	}
	expectStartRefused(t, []string{tinyModel(t, "llama"), flags[4]}, flags[4], "no MoE layers")
}

func TestMoreThan256RoutedExpertsTakeTwoBytesEach(t *testing.T) {
	const experts, numbers = 400, 40 * 3 * 2
	p := serve(t, tinyModel(t, "qwen3_moe"), "--enable-return-routed-experts", "--load-format", "dummy",
		"--hf-overrides", fmt.Sprintf(`{"num_local_experts": %d}`, experts))
	reply := p.completeOK(t, object{"prompt": "a prompt that has exactly forty tokens. ", "max_tokens": 1})
	file, err := base64.StdEncoding.DecodeString(reply.Get("choices.0.routed_experts").Str)
	must(t, err)
	header, data, _ := bytes.Cut(file, []byte(" \n"))
	largest := 0
	for number := range slices.Chunk(data, 2) {
		largest = max(largest, int(number[0])+int(number[1])<<8)
	}
	if !bytes.Contains(header, []byte("'<u2'")) || len(data) != 2*numbers || largest < 256 || largest >= experts {
		t.Errorf("got %q, with %d bytes and experts up to %d", header, len(data), largest)
	}
}

func TestRoutedExpertsFollowTheWeightsThatAreLoaded(t *testing.T) {
	const flag, complete = "--enable-return-routed-experts", "POST /v1/completions"
	dir := tinyModel(t, "qwen3_moe")
	flags := []string{flag, "--kv-disk-cache", t.TempDir()}
	request := object{"prompt": strings.Repeat("to be or not ", 9), "temperature": 0}
	p := serveControlled(t, dir, flags...)
	before := p.expect(t, complete, request, 200, "routed_experts").Get("choices.0.routed_experts").Raw
	nudgeWeights(t, dir)
	p.expect(t, "POST /collective_rpc", reloadCall(dir), 200, "")

	want := serve(t, dir, flag).completeOK(t, request).Get("choices.0.routed_experts").Raw
	if want == before {
		t.Error("the new weights choose the same experts")
	}
	p.expect(t, complete, request, 200, want)
	p.stop(t)
	p = serveControlled(t, dir, flags...)
	got := p.expect(t, complete, request, 200, want)
	if got.Get("usage.prompt_tokens_details.cached_tokens").Int() == 0 {
		t.Errorf("nothing came from the disk: %s", got)
	}
}

func TestRoutedExpertsAndProcessedLogprobsOnTwoGPUsAreTheCPUs(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these kernels")
	}
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "2")
	dir := tinyModel(t, "qwen3_moe")
	flags := slices.Concat(smallSteps, []string{"-tp", "2", "-ep", "--dtype", "float32", "--max-logprobs", "50",
		"--enable-return-routed-experts", "--logprobs-mode", "processed_logprobs"})
	request := object{"prompt": strings.Repeat("to be or not ", 3), "seed": 7, "logprobs": 50, "ignore_eos": true,
		"n": 2, "top_p": 0.9, "max_tokens": 6, "prompt_logprobs": 1, "prompt_logprob_start": 20}
	want := serve(t, dir, append(flags, "--device", "cpu")...).completeOK(t, request).Get("choices")
	p := serve(t, dir, append(flags, "--device", "cuda")...)
	for range 2 { // the second finds a prefix in the cache
		got := p.completeOK(t, request).Get("choices")
		if got.Raw != want.Raw || !got.Get("1.routed_experts").Exists() {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
