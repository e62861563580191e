package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"lathe/internal/server"
	"lathe/internal/server/tracing/otlp"
)

type tracingFlags struct {
	OTLPTracesEndpoint string `placeholder:"URL" help:"Send OpenTelemetry traces to this collector, as in grpc://localhost:4317. For HTTP, set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf."`
}

func (f *tracingFlags) tracingIsOn() bool {
	return f.OTLPTracesEndpoint != "" && !strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true")
}

func (f *tracingFlags) otlpConfig() otlp.Config {
	protocol := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), otlp.GRPC)
	return otlp.Config{Endpoint: f.OTLPTracesEndpoint, Protocol: protocol, Version: version()}
}

func (f *tracingFlags) checkTracing() error {
	if !f.tracingIsOn() {
		return nil
	}
	if err := f.otlpConfig().Check(); err != nil {
		return fmt.Errorf("--otlp-traces-endpoint: %w", err)
	}
	return nil
}

// startTracing gives the server's options a tracer, if tracing is on. stop sends the last spans.
func (f *tracingFlags) startTracing(ctx context.Context, o *server.Options, log *slog.Logger) (stop func(), err error) {
	if !f.tracingIsOn() {
		return func() {}, nil
	}
	exporter, err := otlp.Start(ctx, f.otlpConfig(), log)
	if err != nil {
		return nil, err
	}
	o.Tracer = exporter.Tracer
	return exporter.Close, nil
}
