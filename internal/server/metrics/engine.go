package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"lathe/internal/engine"
	"lathe/internal/frontend"
)

// engineCollector reads the engine's statistics once for each scrape, so that the figures agree with one another.
type engineCollector struct{ model *frontend.Frontend }

const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue

// reporter returns a function that sends a metric without labels of its own.
func reporter(out chan<- prometheus.Metric) func(kind prometheus.ValueType, name, help string, value float64) {
	return func(kind prometheus.ValueType, name, help string, value float64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), kind, value)
	}
}

func kvCacheUsage(s *engine.Stats) float64 { return float64(s.HeldPages) / float64(max(s.Pages, 1)) }

func (c engineCollector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c engineCollector) Collect(out chan<- prometheus.Metric) {
	report := reporter(out)
	s := c.model.Engine.Stats()
	healthy := 1.0
	if c.model.Engine.Err() != nil {
		healthy = 0
	}
	report(gauge, "lathe_engine_healthy", "Zero while /health fails, because an engine has hung or stopped.", healthy)
	reportByLabel(out, gauge, "lathe_model_info", "The fingerprint of the model's replies.", "system_fingerprint",
		map[string]int{c.model.Identity().Fingerprint: 1})
	report(gauge, "vllm:num_requests_running", "Requests in the running batch.", float64(s.Running))
	report(gauge, "vllm:num_requests_waiting", "Requests in the queue.", float64(s.Waiting))
	waiting := map[string]int{"capacity": s.Waiting - s.Deferred, "deferred": s.Deferred}
	reportByLabel(out, gauge, "vllm:num_requests_waiting_by_reason",
		"Requests in the queue that wait for capacity, or that a pause or a reload has deferred.", "reason", waiting)
	report(gauge, "lathe_longest_wait_seconds", "How long the oldest request in the queue has waited.",
		s.LongestWait.Seconds())
	reportCaches(out, &s)
	// vLLM has dropped the gpu_ names, but production-stack's router and dashboard still read them.
	for _, name := range []string{"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"} {
		report(gauge, name, "Fraction of the KV cache that is not available to a new request.", kvCacheUsage(&s))
	}
	for _, prefix := range []string{"vllm:", "vllm:gpu_"} {
		report(counter, prefix+"prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.",
			float64(s.PrefixQueries))
		report(counter, prefix+"prefix_cache_hits_total", "Prompt tokens found in the prefix cache.",
			float64(s.PrefixHits))
	}
	steps := uint64(0)
	buckets := map[float64]uint64{}
	for i, n := range s.Steps {
		steps += uint64(n)
		// Bucket i has the steps of up to 2^i tokens. vLLM's bounds are 1, and 8 to 16,384.
		if i == 0 || i >= 3 && i <= 14 {
			buckets[float64(int(1)<<i)] = steps
		}
	}
	stepSizes := prometheus.NewDesc("vllm:iteration_tokens_total", "Tokens computed in a step.", nil, nil)
	out <- prometheus.MustNewConstHistogram(stepSizes, steps, float64(s.StepTokens), buckets)
	report(counter, "lathe_prefix_cache_restored_total", "Prefix cache tokens restored from host memory or disk.",
		float64(s.Restored))
	report(counter, "lathe_images_encoded_total", "Images encoded by the vision tower.", float64(s.Encoded))
	report(counter, "vllm:num_preemptions_total", "Times a running request was preempted.", float64(s.Preemptions))
	report(counter, "vllm:spec_decode_num_drafts_total", "Times a request had drafts verified.",
		float64(s.Drafts.Steps))
	report(counter, "vllm:spec_decode_num_draft_tokens_total", "Draft tokens verified.", float64(s.Drafts.Tokens))
	report(counter, "vllm:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", float64(s.Drafts.Accepted))
	positions := prometheus.NewDesc("vllm:spec_decode_num_accepted_tokens_per_pos_total",
		"Draft tokens accepted, by position.", []string{"position"}, nil)
	for i, accepted := range s.Drafts.ByPosition {
		out <- prometheus.MustNewConstMetric(positions, counter, float64(accepted), strconv.Itoa(i))
	}
	reportSleep(out, &s)
	info := prometheus.NewDesc("vllm:cache_config_info",
		"Tokens in a page of the KV cache, its dtype, and its number of pages.",
		[]string{"block_size", "cache_dtype", "num_gpu_blocks"}, nil)
	out <- prometheus.MustNewConstMetric(info, gauge, 1, strconv.Itoa(c.model.PageTokens), c.model.CacheDtype,
		strconv.Itoa(s.Pages))
}
