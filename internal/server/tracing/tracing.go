// Package tracing records requests as OpenTelemetry spans, with vLLM's names. Package otlp sends them to a collector.
//
// A request's spans are all made once it has ended, from the times that were noted on the way. So tracing adds no work
// to a step or to a token. Nothing that a client wrote enters a span, except its request id and its trace context.
package tracing

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"lathe/internal/frontend"
)

// A Request is an HTTP request to generate that has ended.
type Request struct {
	Header           http.Header // read only for traceparent and tracestate
	ID, Route, Model string
	Arrived          time.Time
	Status           int
	Cause            string            // why the request failed, if it did
	Outcome          *frontend.Outcome // nil if the request was refused
}

// Record makes a span llm_request, with a child for each phase that the request reached. It returns the id of the
// trace, or "" if the trace is not sampled.
func Record(tracer trace.Tracer, r *Request) (traceID string) {
	ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.HeaderCarrier(r.Header))
	ctx, span := tracer.Start(ctx, "llm_request", trace.WithSpanKind(trace.SpanKindServer),
		trace.WithTimestamp(r.Arrived))
	defer span.End()
	if !span.IsRecording() {
		return ""
	}
	span.SetAttributes(r.attributes()...)
	// By OpenTelemetry's conventions, a 4xx status is the client's error, so the server's span has not failed.
	if r.Status >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, r.Cause)
	}
	if o := r.Outcome; o != nil {
		phase := func(name string, from, to time.Time) {
			if !from.IsZero() {
				_, child := tracer.Start(ctx, name, trace.WithTimestamp(from))
				child.End(trace.WithTimestamp(cmp.Or(to, o.Ended)))
			}
		}
		phase("queue", o.Queued, o.Started)
		phase("prefill", o.Started, o.FirstToken)
		phase("decode", o.FirstToken, o.Ended)
	}
	return span.SpanContext().TraceID().String()
}

func (r *Request) attributes() []attribute.KeyValue {
	const mostAttributes = 20
	all := append(make([]attribute.KeyValue, 0, mostAttributes),
		attribute.String("gen_ai.request.id", r.ID),
		attribute.String("gen_ai.response.model", r.Model),
		attribute.String("http.route", r.Route),
		attribute.Int("http.response.status_code", r.Status))
	if r.Cause != "" {
		all = append(all, attribute.String("error.type", strconv.Itoa(r.Status)),
			attribute.String("lathe.error", r.Cause))
	}
	o := r.Outcome
	if o == nil {
		return all
	}
	all = append(all,
		attribute.Int("gen_ai.request.n", o.Settings.N),
		attribute.Int("gen_ai.request.max_tokens", o.Settings.MaxTokens),
		attribute.Float64("gen_ai.request.temperature", decimal(o.Settings.Temperature)),
		attribute.Float64("gen_ai.request.top_p", decimal(o.Settings.TopP)),
		attribute.Int("gen_ai.usage.prompt_tokens", o.Usage.Prompt),
		attribute.Int("gen_ai.usage.cache_read.input_tokens", o.Usage.Cached),
		attribute.Int("gen_ai.usage.completion_tokens", o.Usage.Completion),
		attribute.StringSlice("gen_ai.response.finish_reasons", o.FinishReasons),
		attribute.Float64("gen_ai.latency.e2e", o.Ended.Sub(r.Arrived).Seconds()),
		attribute.Float64("gen_ai.latency.time_in_queue", o.QueueTime().Seconds()))
	latency := func(key string, from, to time.Time) {
		if !from.IsZero() && !to.IsZero() {
			all = append(all, attribute.Float64(key, to.Sub(from).Seconds()))
		}
	}
	latency("gen_ai.latency.time_to_first_token", r.Arrived, o.FirstToken)
	latency("gen_ai.latency.time_in_model_prefill", o.Started, o.FirstToken)
	latency("gen_ai.latency.time_in_model_decode", o.FirstToken, o.Ended)
	latency("gen_ai.latency.time_in_model_inference", o.Started, o.Ended)
	return all
}

// decimal widens a setting to the number that the client wrote: 0.7, and not 0.699999988.
func decimal(setting float32) float64 {
	wide, _ := strconv.ParseFloat(strconv.FormatFloat(float64(setting), 'g', -1, 32), 64)
	return wide
}
