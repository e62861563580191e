package server

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"lathe/internal/engine"
	"lathe/internal/sched"
)

// expectMetrics waits until a scrape has all the lines, which are given without the labels engine and model_name.
func (r *testServer) expectMetrics(lines ...string) (scrape string) {
	r.Helper()
	common := regexp.MustCompile(`(engine="0"|model_name="org/tiny"),?`)
	for _, line := range lines {
		eventually(r, "a scrape has "+line, func() bool {
			_, scrape = r.get("/metrics")
			scrape = strings.NewReplacer("{}", "", ",}", "}").Replace(common.ReplaceAllString(scrape, ""))
			return strings.Contains(scrape, "\n"+line+"\n")
		})
	}
	return scrape
}

func TestHTTPMetricsHaveNoLabelThatAClientChose(t *testing.T) {
	e := engineSaying("ab")
	e.afterScript = func(context.Context) error { return errors.New("device lost") }
	r := start(t, nil)
	r.post(textPath, `{"prompt":"x"}`) // the model is still loading
	r.Ready(testModel(t, e))
	r.postOK(textPath, `{"prompt":"x","max_tokens":1}`)
	r.postOK(textPath, `{"prompt":"x","stream":true}`)
	r.get("/health")
	for i := range 3 {
		r.get(fmt.Sprint("/secret", i))
		r.get(fmt.Sprint("/v1/responses/secret", i))
		r.send(fmt.Sprint("secret", i), textPath, nil)
	}
	scrape := r.expectMetrics(
		`http_requests_total{handler="/v1/completions",method="POST",status="2xx"} 1`,
		`http_requests_total{handler="/v1/completions",method="POST",status="5xx"} 2`,
		`http_requests_total{handler="none",method="GET",status="4xx"} 3`,
		`http_requests_total{handler="/v1/responses/{id}",method="GET",status="4xx"} 3`,
		`http_requests_total{handler="/v1/completions",method="other",status="4xx"} 3`,
		`http_request_duration_seconds_count{handler="/v1/completions",method="POST"} 3`,
		`lathe_http_responses_total{status="200"} 1`, `lathe_http_responses_total{status="404"} 6`,
		`lathe_http_responses_total{status="405"} 3`, `lathe_http_responses_total{status="429"} 0`,
		`lathe_http_responses_total{status="503"} 2`)
	if strings.Contains(scrape, "secret") {
		t.Error(scrape)
	}
}

func TestMetricsOfTheTiersAndTheQueue(t *testing.T) {
	e := &scriptedEngine{script: func(r engine.Request) []int32 {
		return byteTokens([]string{"abc", "a"}[r.Sampling.Choice], eos)
	}}
	e.stats = engine.Stats{
		Waiting: 3, LongestWait: 1500 * time.Millisecond, Pages: 8, DiskBytes: 900, UsedDiskBytes: 800,
		Usage:      sched.Usage{HeldContexts: 2, PinnedPages: 4, FilledPages: 7, HostPages: 16, FilledHostPages: 9},
		PrefixHits: 70, HostHits: 20, DiskHits: 10, Encoded: 1, ImageHits: 5,
	}
	r := start(t, e)
	r.postOK(textPath, `{"prompt":"abcd","n":2,"max_tokens":11}`)
	r.expectMetrics(
		"lathe_engine_healthy 1", "lathe_longest_wait_seconds 1.5",
		`vllm:num_requests_waiting_by_reason{reason="capacity"} 3`,
		"lathe_held_contexts 2", "lathe_kv_cache_pinned_pages 4",
		`lathe_kv_cache_pages{tier="device"} 8`, `lathe_kv_cache_used_pages{tier="device"} 7`,
		`lathe_kv_cache_pages{tier="host"} 16`, `lathe_kv_cache_used_pages{tier="host"} 9`,
		"lathe_disk_cache_bytes 900", "lathe_disk_cache_used_bytes 800",
		`vllm:prompt_tokens_cached_by_source_total{source="device"} 40`,
		`vllm:prompt_tokens_cached_by_source_total{source="host"} 20`,
		`vllm:prompt_tokens_cached_by_source_total{source="disk"} 10`,
		"vllm:mm_cache_queries_total 6", "vllm:mm_cache_hits_total 5",
		"vllm:prompt_tokens_cached_total 4", `vllm:prompt_tokens_by_source_total{source="local_cache_hit"} 4`,
		`vllm:prompt_tokens_by_source_total{source="local_compute"} 6`, "vllm:request_prefill_kv_computed_tokens_sum 6",
		"vllm:request_max_num_generation_tokens_sum 4", "vllm:request_params_n_sum 2",
		"vllm:request_params_max_tokens_sum 11", "vllm:request_inference_time_seconds_count 2")

	reloading := start(t, &scriptedEngine{stats: engine.Stats{Waiting: 5, Deferred: 3}})
	reloading.expectMetrics(`vllm:num_requests_waiting_by_reason{reason="capacity"} 2`,
		`vllm:num_requests_waiting_by_reason{reason="deferred"} 3`)

	e.failure.Store(&engine.ErrHung)
	r.expectMetrics("lathe_engine_healthy 0")
}
