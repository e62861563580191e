package server

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend"
)

const (
	callerTrace = "0af7651916cd43dd8448eb211c80319c"
	callerSpan  = "b7ad6b7169203331"
)

// A tracedServer keeps its spans in memory, and has a JSON log.
type tracedServer struct {
	*testServer
	exporter *tracetest.InMemoryExporter
	requests int // how many have been awaited
}

func startTraced(t *testing.T, e frontend.Engine) *tracedServer {
	logs, exporter := new(syncBuffer), tracetest.NewInMemoryExporter()
	r := start(t, e, withJSONLog(logs), withFormat(reply.NoCalls), func(s *Server, _ *frontend.Model) {
		s.options.Tracer = sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter)).Tracer("test")
	})
	r.logs = logs
	return &tracedServer{testServer: r, exporter: exporter}
}

// next waits for the next request to end, and returns its log line and its spans. The request's own span is the last.
func (r *tracedServer) next() (line string, spans tracetest.SpanStubs) {
	r.Helper()
	line = r.logs.awaitRequest(r, r.requests)
	r.requests++
	spans = r.exporter.GetSpans()
	r.exporter.Reset()
	if text := fmt.Sprintf("%s%+v", toJSON(spans), spans); strings.Contains(text, "secret") {
		r.Errorf("the spans have the client's text: %s", text)
	}
	return line, spans
}

func spanNames(spans tracetest.SpanStubs) string {
	var names []string
	for _, span := range spans {
		names = append(names, span.Name)
	}
	return strings.Join(names, " ")
}

// attributesOf returns a span's attributes as a JSON object, with underscores for the dots in their keys.
func attributesOf(span tracetest.SpanStub) string {
	all := object{}
	for _, a := range span.Attributes {
		all[strings.ReplaceAll(string(a.Key), ".", "_")] = a.Value.AsInterface()
	}
	return toJSON(all)
}

func TestEveryDialectJoinsTheCallersTrace(t *testing.T) {
	r := startTraced(t, new(phasedEngine))
	for path, request := range dialects {
		for _, stream := range []string{"false", "true"} {
			r.sendWithHeaders(http.MethodPost, path, request+`,"temperature":0.7,"stream":`+stream+"}",
				"traceparent", "00-"+callerTrace+"-"+callerSpan+"-01", "tracestate", "a=b", "baggage", "a=secret",
				"Authorization", "Bearer secret", "X-Request-Id", "mine")
			line, spans := r.next()
			if spanNames(spans) != "queue prefill decode llm_request" {
				t.Fatalf("%s has the spans %s", path, spanNames(spans))
			}
			root := spans[3]
			if root.SpanContext.TraceID().String() != callerTrace || root.Parent.SpanID().String() != callerSpan ||
				root.SpanContext.TraceState().String() != "a=b" || root.SpanKind != trace.SpanKindServer {
				t.Errorf("%s is not in the caller's trace: %s", path, toJSON(root))
			}
			expect(t, line, "trace_id", toJSON(callerTrace))
			attributes := attributesOf(root)
			expect(t, attributes, "gen_ai_request_id", `"mine"`, "http_route", toJSON(path),
				"gen_ai_response_model", `"org/tiny"`, "gen_ai_request_temperature", "0.7",
				"gen_ai_request_top_p", "0.75", "gen_ai_request_n", "1", "gen_ai_usage_completion_tokens", "3",
				"gen_ai_response_finish_reasons", `["stop"]`, "error_type", "",
				"gen_ai_latency_time_to_first_token", toJSON(spans[1].EndTime.Sub(root.StartTime).Seconds()),
				"gen_ai_latency_time_in_model_inference", toJSON(spans[2].EndTime.Sub(spans[1].StartTime).Seconds()),
				"gen_ai_latency_e2e", toJSON(spans[2].EndTime.Sub(root.StartTime).Seconds()))
			for i, latency := range []string{"queue", "model_prefill", "model_decode"} {
				phase := spans[i]
				length := phase.EndTime.Sub(phase.StartTime)
				expect(t, attributes, "gen_ai_latency_time_in_"+latency, toJSON(length.Seconds()))
				if length < phaseTime || phase.Parent.SpanID() != root.SpanContext.SpanID() ||
					phase.StartTime.Before(root.StartTime) || phase.EndTime.After(root.EndTime) ||
					i > 0 && !phase.StartTime.Equal(spans[i-1].EndTime) {
					t.Errorf("%s has a wrong phase %s: %s", path, phase.Name, toJSON(spans))
				}
			}
		}
	}
}

func TestTheCallerDecidesWhatIsSampled(t *testing.T) {
	r := startTraced(t, engineSaying("a", eos))
	r.sendWithHeaders(http.MethodPost, textPath, `{"prompt":"x"}`,
		"traceparent", "00-"+callerTrace+"-"+callerSpan+"-00")
	line, spans := r.next()
	if len(spans) > 0 || strings.Contains(line, "trace_id") {
		t.Errorf("an unsampled request has the spans %s and the line %s", spanNames(spans), line)
	}
	for _, invalid := range []string{"", "secret", "00-" + callerTrace + "-0000000000000000-01"} {
		r.sendWithHeaders(http.MethodPost, textPath, `{"prompt":"x"}`, "traceparent", invalid)
		line, spans := r.next()
		expect(t, line, "status", "200")
		if len(spans) != 4 || spans[3].Parent.IsValid() || strings.Contains(line, callerTrace) {
			t.Errorf("%q did not start a new trace: %s", invalid, toJSON(spans))
		}
	}
	r.get("/v1/models")
	if _, spans := r.next(); len(spans) > 0 {
		t.Errorf("a request that generates nothing has the spans %s", spanNames(spans))
	}
}

func TestARefusalsSpanHasTheCauseWithoutTheClientsText(t *testing.T) {
	r := startTraced(t, refusingEngine())
	for _, c := range quotingRefusals {
		r.post(c.path, c.body)
		_, spans := r.next()
		if len(spans) != 1 || spans[0].Status.Code != codes.Unset ||
			!strings.Contains(attributesOf(spans[0]), c.cause) {
			t.Errorf("%s has the spans %s", c.body, toJSON(spans))
		}
	}
}

// A failingEngine takes a request through some number of phases, and fails in the last of them.
type failingEngine struct {
	scriptedEngine
	phases int
}

func (e *failingEngine) Submit(context.Context, engine.Request) (iter.Seq2[engine.Update, error], error) {
	return func(yield func(engine.Update, error) bool) {
		var started time.Time
		if e.phases > 1 {
			started = time.Now()
		}
		if e.phases > 2 && !yield(engine.Update{Started: started, Tokens: []engine.Token{{ID: 'a'}}}, nil) {
			return
		}
		time.Sleep(phaseTime)
		yield(engine.Update{Started: started}, errors.New("device lost"))
	}, nil
}

func TestAFailedRequestHasThePhasesThatItReached(t *testing.T) {
	phases := []string{"queue", "prefill", "decode"}
	for last := range phases {
		r := startTraced(t, &failingEngine{phases: last + 1})
		r.post(textPath, `{"prompt":"secret","max_tokens":9}`)
		_, spans := r.next()
		if spanNames(spans) != strings.Join(append(slices.Clone(phases[:last+1]), "llm_request"), " ") {
			t.Fatalf("a failure in %s has the spans %s", phases[last], spanNames(spans))
		}
		root := spans[last+1]
		if spans[last].EndTime.Sub(spans[last].StartTime) < phaseTime ||
			root.Status != (sdktrace.Status{Code: codes.Error, Description: "device lost"}) {
			t.Errorf("a failure in %s has the spans %s", phases[last], toJSON(spans))
		}
		expect(t, attributesOf(root), "error_type", `"503"`, "gen_ai_response_finish_reasons", `["error"]`,
			"gen_ai_usage_prompt_tokens", "7", "gen_ai_request_max_tokens", "9")
	}
}
