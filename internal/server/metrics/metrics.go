// Package metrics exports Prometheus metrics with vLLM's names, labels and bucket bounds, so that vLLM's dashboards and
// routers work unchanged. As in vLLM, each choice counts as one request.
package metrics

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"lathe/internal/frontend"
)

// Metrics holds the Prometheus metrics of one model.
type Metrics struct {
	// Load counts the HTTP requests that are generating or waiting to. /load reports it.
	Load atomic.Int64

	handler http.Handler
	engine  frontend.Engine

	// These counters are plain integers, so that LogSummary can read them.
	promptTokens, cachedTokens, replyTokens, ended atomic.Int64
	summarized                                     totals // as of the last summary

	finished                     *prometheus.CounterVec
	computedTokens, reusedTokens prometheus.Counter

	// These count the requests that the memory budget has refused or ended.
	refusedAsFull, refusedAsTooLarge prometheus.Counter

	firstToken, interToken, perToken prometheus.Histogram
	oldInterToken                    prometheus.Histogram
	total, queue, prefill, decode    prometheus.Histogram
	promptSize, replySize            prometheus.Histogram
	inference, computedSize          prometheus.Histogram
	longestReply, maxTokens, choices prometheus.Histogram
}

// New registers the metrics of a model and of its memory budget. A scrape gets those and the server's HTTP metrics.
func New(m *frontend.Frontend, requests *HTTP) *Metrics {
	memory := m.Memory
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(requests.byClass, requests.byStatus, requests.duration, requests.sleepCalls,
		requests.weightUpdates)
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"model_name": m.Names[0], "engine": "0"}, registry)
	labelled.MustRegister(engineCollector{m})

	factory := promauto.With(labelled)
	countFrom := func(name, help string, n *atomic.Int64) {
		factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help},
			func() float64 { return float64(n.Load()) })
	}
	histogram := func(name, help string, buckets []float64) prometheus.Histogram {
		return factory.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
	}
	first := []float64{.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
		160, 640, 2560}
	token := []float64{.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80}
	phase := []float64{.3, .5, .8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680}
	var sizes []float64
	for decade := 1; decade <= m.MaxLen; decade *= 10 {
		for _, size := range []int{decade, 2 * decade, 5 * decade} {
			if size <= m.MaxLen {
				sizes = append(sizes, float64(size))
			}
		}
	}

	finished := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "vllm:request_success_total", Help: "Requests that have ended, by reason.",
	}, []string{"finished_reason"})
	// Create each series at zero. If a series first appeared with the value one, rate() would miss that increase.
	for _, reason := range []string{"stop", "length", "abort", "error"} {
		finished.WithLabelValues(reason)
	}

	factory.NewGauge(prometheus.GaugeOpts{
		Name: "lathe_request_memory_budget_bytes", Help: "Size of the memory budget for requests and unsent replies.",
	}).Set(float64(memory.Limit()))
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "lathe_request_memory_reserved_bytes",
		Help: "Part of the memory budget that is reserved. New requests get 429 past three quarters.",
	}, func() float64 { return float64(memory.ReservedBytes()) })
	refused := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "lathe_request_memory_refusals_total",
		Help: "HTTP requests that the memory budget has refused or ended, by reason.",
	}, []string{"reason"})

	bySource := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "vllm:prompt_tokens_by_source_total", Help: "Prompt tokens, by whether they were computed or reused.",
	}, []string{"source"})
	bySource.WithLabelValues("external_kv_transfer")

	// Only OpenMetrics writes the bound 1 as le="1.0", as vLLM does. Prometheus 2 stores the label as it is written,
	// and vLLM's dashboards select buckets by it.
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{EnableOpenMetrics: true})

	metrics := &Metrics{
		computedTokens: bySource.WithLabelValues("local_compute"),
		reusedTokens:   bySource.WithLabelValues("local_cache_hit"),

		refusedAsFull:     refused.WithLabelValues("full"),
		refusedAsTooLarge: refused.WithLabelValues("too_large"),

		handler:    handler,
		finished:   finished,
		engine:     m.Engine,
		firstToken: histogram("vllm:time_to_first_token_seconds", "Time from arrival to the first token.", first),
		interToken: histogram("vllm:inter_token_latency_seconds", "Time between the updates of a reply.", token),
		// vLLM has dropped this name, but AIBrix's gateway and dashboard still read it.
		oldInterToken: histogram("vllm:time_per_output_token_seconds",
			"The former name of vllm:inter_token_latency_seconds.", token),
		perToken: histogram("vllm:request_time_per_output_token_seconds",
			"A reply's mean time per token after the first.", token),
		total: histogram("vllm:e2e_request_latency_seconds", "Time from arrival to the last token.", phase),
		queue: histogram("vllm:request_queue_time_seconds", "Time in the engine's queue.", phase),
		prefill: histogram("vllm:request_prefill_time_seconds",
			"Time from leaving the queue to the first token.", phase),
		decode:     histogram("vllm:request_decode_time_seconds", "Time from the first token to the last.", phase),
		promptSize: histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", sizes),
		replySize:  histogram("vllm:request_generation_tokens", "Tokens in a reply.", sizes),
		inference: histogram("vllm:request_inference_time_seconds",
			"Time from leaving the queue to the last token.", phase),
		computedSize: histogram("vllm:request_prefill_kv_computed_tokens",
			"Tokens of a prompt that were not cached.", sizes),
		longestReply: histogram("vllm:request_max_num_generation_tokens",
			"Tokens in a request's longest choice.", sizes),
		maxTokens: histogram("vllm:request_params_max_tokens", "The limit on a reply's tokens.", sizes),
		choices:   histogram("vllm:request_params_n", "Choices for each prompt.", []float64{1, 2, 5, 10, 20}),
	}
	countFrom("vllm:prompt_tokens_total", "Prompt tokens, computed or reused.", &metrics.promptTokens)
	countFrom("vllm:prompt_tokens_cached_total", "Prompt tokens that were reused.", &metrics.cachedTokens)
	countFrom("vllm:generation_tokens_total", "Reply tokens.", &metrics.replyTokens)
	metrics.summarized.at = time.Now()
	return metrics
}

// CountEnded counts choices that have ended. The reason is stop, length, abort or error.
func (m *Metrics) CountEnded(reason string, choices int) {
	m.ended.Add(int64(choices))
	m.finished.WithLabelValues(reason).Add(float64(choices))
}

// ObserveRequest records a request whose choices have all finished.
func (m *Metrics) ObserveRequest(o *frontend.Outcome) {
	m.longestReply.Observe(float64(o.LongestReply))
	m.maxTokens.Observe(float64(o.Settings.MaxTokens))
	m.choices.Observe(float64(o.Settings.N))
}

// CountBudgetFull counts a request that was refused or ended because other requests filled the memory budget.
func (m *Metrics) CountBudgetFull() { m.refusedAsFull.Inc() }

// CountOverBudget counts a request that alone needed more than the whole memory budget.
func (m *Metrics) CountOverBudget() { m.refusedAsTooLarge.Inc() }

// ServeHTTP answers a Prometheus scrape.
func (m *Metrics) ServeHTTP(w http.ResponseWriter, r *http.Request) { m.handler.ServeHTTP(w, r) }
