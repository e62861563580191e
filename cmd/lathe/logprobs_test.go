package main

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

// completeOK is complete for a request that must succeed.
func (p *process) completeOK(t testing.TB, request object) gjson.Result {
	t.Helper()
	status, reply := p.complete(t, request)
	if status != http.StatusOK {
		t.Fatalf("status %d: %s", status, reply)
	}
	return reply
}

// valuesByID reads one entry of top_logprobs, whose tokens are named by id. A token that it lacks gets -Inf.
func valuesByID(top gjson.Result, vocab int) []float64 {
	values := slices.Repeat([]float64{math.Inf(-1)}, vocab)
	for id := range values {
		if value := top.Get(fmt.Sprintf("token_id:%d", id)); value.Exists() {
			values[id] = value.Num
		}
	}
	return values
}

func logSoftmax(logits []float64) (logprobs []float64) {
	total := 0.
	for _, logit := range logits {
		total += math.Exp(logit)
	}
	for _, logit := range logits {
		logprobs = append(logprobs, logit-math.Log(total))
	}
	return logprobs
}

func TestEveryLogprobsModeFollowsFromTheRawLogits(t *testing.T) {
	const vocab, prompt, temperature, topK, biased = 128, "to be", 0.5, 30, 7
	dir := tinyModel(t, "llama")
	// ask returns the values for the prompt's last token, and for the reply's first.
	ask := func(mode string) (ofPrompt, ofReply []float64) {
		p := serve(t, dir, "--logprobs-mode", mode, "--max-logprobs", "-1", "--return-tokens-as-token-ids")
		top := p.completeOK(t, object{"prompt": prompt, "max_tokens": 1, "echo": true, "logprobs": vocab, "seed": 1,
			"temperature": temperature, "top_k": topK, "logit_bias": object{fmt.Sprint(biased): 3},
		}).Get("choices.0.logprobs.top_logprobs").Array()
		return valuesByID(top[len(prompt)-1], vocab), valuesByID(top[len(prompt)], vocab)
	}
	promptLogits, logits := ask("raw_logits")
	if math.Abs(logits[0]-logSoftmax(logits)[0]) < 1 {
		t.Errorf("the logits are normalized: %v", logits)
	}

	processed := slices.Clone(logits)
	processed[biased] += 3
	lowest := slices.Sorted(slices.Values(processed))[vocab-topK]
	for id, logit := range processed {
		processed[id] = logit / temperature
		if logit < lowest {
			processed[id] = math.Inf(-1)
		}
	}
	near := func(a, b float64) bool { return a == b || math.Abs(a-b) < 1e-5 }
	for mode, want := range map[string][2][]float64{
		"raw_logprobs":       {logSoftmax(promptLogits), logSoftmax(logits)},
		"processed_logits":   {promptLogits, processed},
		"processed_logprobs": {logSoftmax(promptLogits), logSoftmax(processed)},
	} {
		ofPrompt, ofReply := ask(mode)
		if !slices.EqualFunc(ofPrompt, want[0], near) || !slices.EqualFunc(ofReply, want[1], near) {
			t.Errorf("%s:\n got %v %v\nwant %v", mode, ofPrompt, ofReply, want)
		}
	}
}

func TestLogprobTokenIDsSelectFromTheWholeDistribution(t *testing.T) {
	p := serve(t, tinyModel(t, "llama"), "--max-logprobs", "128", "--return-tokens-as-token-ids",
		"--chat-template", "{{ messages[0].content }}")
	request := object{"prompt": "to be", "max_tokens": 3, "temperature": 0, "logprobs": 128, "echo": true}
	all := p.completeOK(t, request).Get("choices.0.logprobs.top_logprobs").Array()
	ids := []int{90, 3, 127, 3}
	request["logprobs"], request["logprob_token_ids"] = 1, ids
	got := p.completeOK(t, request).Get("choices.0.logprobs.top_logprobs").Array()
	if echoed := got[4].Map(); len(echoed) > 2 {
		t.Errorf("a prompt token has the alternatives %v", echoed)
	}
	chat := p.chatOK(t, object{"messages": []object{{"role": "user", "content": "to be"}}, "max_tokens": 3,
		"temperature": 0, "logprobs": true, "logprob_token_ids": ids}).Get("choices.0.logprobs.content").Array()
	for i := range 3 {
		inChat := chat[i].Get("top_logprobs").Array()
		if len(got[5+i].Map()) > 4 || len(inChat) != 3 {
			t.Fatalf("token %d has the alternatives %s and %s", i, got[5+i], inChat)
		}
		for n, id := range ids[:3] {
			name := fmt.Sprintf("token_id:%d", id)
			want := all[5+i].Get(name).Num
			if want >= 0 || got[5+i].Get(name).Num != want || inChat[n].Get("logprob").Num != want {
				t.Errorf("token %d: %s has %s and %s, want %v", i, name, got[5+i].Get(name), inChat[n], want)
			}
		}
	}

	request["return_tokens_as_token_ids"] = false
	if name := p.completeOK(t, request).Get("choices.0.logprobs.tokens.0").Str; name != "t" {
		t.Errorf("a request that wants text got the name %q", name)
	}
	status, reply := p.complete(t, object{"prompt": "x", "prompt_logprobs": 129})
	if status != http.StatusBadRequest || !strings.Contains(reply.Raw, "128, which is the server's --max-logprobs") {
		t.Errorf("status %d: %s", status, reply)
	}
}

func TestScoringStartsAfterACachedPrefixWithTheSameBits(t *testing.T) {
	const start = 200
	context := strings.Repeat("to be or not ", 16)[:start]
	for _, name := range []string{"llama", "qwen3_next", "gpt_oss"} { // full attention, recurrent, sliding window
		p := serve(t, tinyModel(t, name))
		request := object{"prompt": context + " that is it", "max_tokens": 0, "echo": true, "logprobs": 2,
			"prompt_logprobs": 1, "cache_salt": "full"}
		full := p.completeOK(t, request).Get("choices.0")

		p.completeOK(t, object{"prompt": context, "max_tokens": 1})
		request["prompt_logprob_start"] = start
		delete(request, "cache_salt")
		reply := p.completeOK(t, request)
		if cached := reply.Get("usage.prompt_tokens_details.cached_tokens").Int(); cached < start-16 {
			t.Errorf("%s: only %d tokens came from the prefix cache", name, cached)
		}
		got := reply.Get("choices.0")
		for _, path := range []string{"logprobs.tokens", "logprobs.text_offset"} {
			if got.Get(path).Raw != full.Get(path).Raw {
				t.Errorf("%s: %s is %s", name, path, got.Get(path))
			}
		}
		for _, path := range []string{"prompt_logprobs", "logprobs.token_logprobs", "logprobs.top_logprobs"} {
			want := full.Get(path).Array()
			for i := range start + 1 {
				want[i].Raw = "null"
			}
			if !slices.EqualFunc(got.Get(path).Array(), want, func(a, b gjson.Result) bool { return a.Raw == b.Raw }) {
				t.Errorf("%s: %s is\n%s\nwant %s", name, path, got.Get(path), want)
			}
		}
	}
}
