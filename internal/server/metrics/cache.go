package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"lathe/internal/engine"
)

// reportByLabel sends a metric that has one series for each value of a label.
func reportByLabel[N int | int64](out chan<- prometheus.Metric, kind prometheus.ValueType, name, help, label string,
	values map[string]N) {
	desc := prometheus.NewDesc(name, help, []string{label}, nil)
	for key, value := range values {
		out <- prometheus.MustNewConstMetric(desc, kind, float64(value), key)
	}
}

// reportCaches sends the use and the hits of each tier of the KV cache, and the hits of the encoder cache.
func reportCaches(out chan<- prometheus.Metric, s *engine.Stats) {
	report := reporter(out)
	report(gauge, "lathe_held_contexts", "Conversations whose contexts are held between their turns.",
		float64(s.HeldContexts))
	report(gauge, "lathe_kv_cache_pinned_pages", "Pages kept for held contexts, and for requests that have yet to run.",
		float64(s.PinnedPages))
	reportByLabel(out, gauge, "lathe_kv_cache_pages", "Size of a tier of the KV cache.", "tier",
		map[string]int{"device": s.Pages, "host": s.HostPages})
	reportByLabel(out, gauge, "lathe_kv_cache_used_pages", "Pages of a tier that are in use or in the prefix cache.",
		"tier", map[string]int{"device": s.FilledPages, "host": s.FilledHostPages})
	report(gauge, "lathe_disk_cache_bytes", "Size of the disk tier.", float64(s.DiskBytes))
	report(gauge, "lathe_disk_cache_used_bytes", "Size of the disk tier's files.", float64(s.UsedDiskBytes))
	reportByLabel(out, counter, "vllm:prompt_tokens_cached_by_source_total",
		"Prompt tokens found in the prefix cache, by the tier that they came from.", "source",
		map[string]int64{"device": s.PrefixHits - s.HostHits - s.DiskHits, "host": s.HostHits, "disk": s.DiskHits})

	// The tiers are part of the prefix cache, so these stay at zero, as vLLM's do without a KV connector.
	report(counter, "vllm:external_prefix_cache_queries_total", "Zero, since there is no KV connector.", 0)
	report(counter, "vllm:external_prefix_cache_hits_total", "Zero, since there is no KV connector.", 0)

	report(counter, "vllm:mm_cache_queries_total", "Images whose embeddings were needed.",
		float64(s.ImageHits+s.Encoded))
	report(counter, "vllm:mm_cache_hits_total", "Images found in the encoder cache.", float64(s.ImageHits))
}
