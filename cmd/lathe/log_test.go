package main

import (
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestABusyServerLogsSummariesUnlessToldNotTo(t *testing.T) {
	t.Setenv("VLLM_LOG_STATS_INTERVAL", "0.02")
	model := tinyModel(t, "llama")
	for flag, want := range map[string]int{"--access-log": 1, "--disable-log-stats": 0} {
		p := serve(t, model, flag)
		p.complete(t, object{"prompt": "abc", "max_tokens": 5, "ignore_eos": true})
		time.Sleep(300 * time.Millisecond)
		p.stop(t)
		log := p.laterLog()
		// Only the last summary counts the request as finished. After it, the server is idle.
		_, afterwards, _ := strings.Cut(log, "finished=1")
		if strings.Count(log, "finished=1") != want || strings.Contains(afterwards, "summary") ||
			strings.Contains(p.log, "ignored") {
			t.Errorf("with %s, the log is %s%s", flag, p.log, log)
		}
		const line = `prompt_tokens=3 cached_tokens=0 reply_tokens=5 queue_seconds=\S+ ttft_seconds=\S+ finish_reason=length`
		if !regexp.MustCompile(line).MatchString(log) {
			t.Errorf("the request's line is not in %s", log)
		}
	}
}
