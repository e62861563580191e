package metrics

import (
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// HTTP holds the metrics of HTTP requests. They belong to no model, and also count the requests that arrive while the
// model is loading. No label's value is the client's to choose, so the number of series is bounded.
type HTTP struct {
	byClass, byStatus *prometheus.CounterVec
	duration          *prometheus.HistogramVec
	// These time the control calls that have succeeded.
	sleepCalls, weightUpdates *prometheus.HistogramVec
}

// NewHTTP returns metrics that New will export.
func NewHTTP() *HTTP {
	operations := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: []float64{.01, .1, 1, 10, 30, 60, 120, 300, 600},
		}, []string{"operation"})
	}
	h := &HTTP{
		sleepCalls:    operations("vllm:sleep_mode_operation_duration_seconds", "Time to fall asleep or to wake."),
		weightUpdates: operations("vllm:rl_weight_update_operation_duration_seconds", "Time to reload the weights."),

		byClass: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "http_requests_total", Help: "HTTP requests that have ended, by route, method and class of status.",
		}, []string{"handler", "method", "status"}),
		byStatus: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "lathe_http_responses_total", Help: "HTTP requests that have ended, by status.",
		}, []string{"status"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "http_request_duration_seconds", Help: "Time from a request's arrival to the end of its reply.",
			Buckets: []float64{.1, .5, 1, 5, 30, 120, 600},
		}, []string{"handler", "method"}),
	}
	// Create each series at zero. If a series first appeared with the value one, rate() would miss that increase.
	for _, status := range []string{"200", "400", "401", "404", "405", "408", "413", "429", "499", "500", "503"} {
		h.byStatus.WithLabelValues(status)
	}
	return h
}

var knownMethods = []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch,
	http.MethodDelete, http.MethodOptions}

// Observe counts a request that has ended. route is the pattern that it matched, or "none".
func (h *HTTP) Observe(route, method string, status int, took time.Duration) {
	if !slices.Contains(knownMethods, method) {
		method = "other"
	}
	code := strconv.Itoa(status)
	h.byClass.WithLabelValues(route, method, code[:1]+"xx").Inc()
	h.byStatus.WithLabelValues(code).Inc()
	h.duration.WithLabelValues(route, method).Observe(took.Seconds())
	if status != http.StatusOK {
		return
	}
	switch route {
	case "/sleep":
		h.sleepCalls.WithLabelValues("sleep").Observe(took.Seconds())
	case "/wake_up":
		h.sleepCalls.WithLabelValues("wake").Observe(took.Seconds())
	case "/collective_rpc":
		h.weightUpdates.WithLabelValues("update").Observe(took.Seconds())
	}
}
