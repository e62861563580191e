package otlp

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func TestEndpoints(t *testing.T) {
	for _, c := range []struct{ protocol, endpoint, want, refusal string }{
		{GRPC, "localhost:4317", "http://localhost:4317", ""},
		{GRPC, "grpc://[::1]:4317/", "http://[::1]:4317", ""},
		{GRPC, "https://localhost", "https://localhost", ""},
		{HTTP, "localhost:4318", "http://localhost:4318/v1/traces", ""},
		{HTTP, "https://localhost/otlp/v1/traces", "https://localhost/otlp/v1/traces", ""},
		{GRPC, "http://localhost:4318/v1/traces", "", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"},
		{HTTP, "grpc://localhost:4317", "", "one of http, https"},
		{"http/json", "localhost:4318", "", "must be grpc or http/protobuf"},
		{GRPC, "localhost:secret", "", "must be a URL"},
		{GRPC, "grpc://", "", "must be a URL"},
		{HTTP, "https://me:secret@localhost", "", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"},
		{HTTP, "https://localhost/v1/traces?key=secret", "", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"},
	} {
		got, err := Config{Endpoint: c.endpoint, Protocol: c.protocol}.url()
		if got != c.want || err != nil && (!strings.Contains(err.Error(), c.refusal) ||
			strings.Contains(err.Error(), "secret")) {
			t.Errorf("%s at %s gave %q and %v", c.protocol, c.endpoint, got, err)
		}
	}
}

func TestAnOutageIsLoggedOnce(t *testing.T) {
	var admitted atomic.Bool
	collector := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !admitted.Load() || r.Header.Get("X-Key") != "secret" {
			w.WriteHeader(http.StatusForbidden)
		}
	}))
	defer collector.Close()
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "x-key=secret")
	var log strings.Builder
	e, err := Start(t.Context(), Config{Endpoint: collector.URL, Protocol: HTTP},
		slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil {
		t.Fatal(err)
	}
	for _, up := range []bool{false, false, false, true, true} {
		admitted.Store(up)
		_, span := e.Tracer.Start(t.Context(), "span")
		span.End()
		if err := e.provider.ForceFlush(t.Context()); err != nil {
			t.Error(err)
		}
	}
	e.Close()
	if got := log.String(); strings.Count(got, "WARN") != 1 || !strings.Contains(got, "403") ||
		strings.Count(got, "takes spans again") != 1 || strings.Contains(got, "secret") {
		t.Error(got)
	}
}
