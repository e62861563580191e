package main

import (
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/server/tracing/otlp"
	"lathe/internal/testenv"
)

func TestSpansReachARealCollectorByEitherProtocol(t *testing.T) {
	const callerTrace, callerSpan = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
	model := tinyModel(t, "llama")
	for protocol, service := range map[string]string{"": "lathe", otlp.HTTP: "my-service"} {
		collector := testenv.StartCollector(t)
		endpoint := "grpc://" + collector.GRPC
		t.Setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
		t.Setenv("OTEL_SERVICE_NAME", "")
		if protocol == otlp.HTTP {
			endpoint = "http://" + collector.HTTP + "/v1/traces"
			t.Setenv("OTEL_SERVICE_NAME", service)
		}
		p := serve(t, model, "--otlp-traces-endpoint", endpoint)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, p.url+"/v1/completions",
			strings.NewReader(`{"prompt":"secret","max_tokens":5,"ignore_eos":true}`))
		must(t, err)
		request.Header.Set("traceparent", "00-"+callerTrace+"-"+callerSpan+"-01")
		response, err := http.DefaultClient.Do(request)
		must(t, err)
		must(t, response.Body.Close())
		p.stop(t) // the spans are still queued, so this shows that a shutdown sends them

		batch := collector.Stop()
		const spans = "resourceSpans.0.scopeSpans.0.spans"
		attribute := func(key string) string { return spans + `.3.attributes.#(key=="` + key + `").value` }
		for path, want := range map[string]string{
			spans + ".#.name":                           `["queue","prefill","decode","llm_request"]`,
			spans + ".0.traceId":                        callerTrace,
			spans + ".3.parentSpanId":                   callerSpan,
			attribute("gen_ai.usage.prompt_tokens"):     `{"intValue":"6"}`,
			attribute("gen_ai.usage.completion_tokens"): `{"intValue":"5"}`,

			`resourceSpans.0.resource.attributes.#(key=="service.name").value.stringValue`: service,
		} {
			if got := gjson.Get(batch, path).String(); got != want {
				t.Errorf("%s: %s is %s, want %s\nin %s", endpoint, path, got, want, batch)
			}
		}
		if strings.Contains(batch, "secret") || !strings.Contains(p.laterLog(), "trace_id="+callerTrace) {
			t.Errorf("%s received %s, and the log is %s", endpoint, batch, p.laterLog())
		}
	}
}

func TestASilentCollectorDelaysNoRequestAndHardlyAShutdown(t *testing.T) {
	// The queue is full after the second request, while the first one's spans wait a minute for an answer.
	t.Setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
	t.Setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4")
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "60000")
	const slack = 10 * time.Second
	model := tinyModel(t, "llama")
	for _, protocol := range []string{otlp.GRPC, otlp.HTTP} {
		silent, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		defer silent.Close()
		t.Setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
		p := serve(t, model, "--otlp-traces-endpoint", silent.Addr().String())
		began := time.Now()
		for range 20 {
			status, reply := p.complete(t, object{"prompt": "a", "max_tokens": 1})
			if status != http.StatusOK || time.Since(began) > slack {
				t.Fatalf("%s: after %v, a request got %s", protocol, time.Since(began), reply)
			}
		}
		served := time.Now()
		p.stop(t)
		if time.Since(served) > otlp.FlushTime+slack || !strings.Contains(p.laterLog(), "the last spans did not") {
			t.Errorf("%s: the shutdown took %v: %s", protocol, time.Since(served), p.laterLog())
		}
	}
}

func TestAWrongTracesEndpointIsRefused(t *testing.T) {
	expectStartRefused(t, []string{tinyModel(t, "llama"), "--otlp-traces-endpoint", "ftp://localhost"},
		"--otlp-traces-endpoint: the scheme")
}
