// Package otlp sends spans to an OpenTelemetry collector, over gRPC or HTTP. It is apart from package tracing so that
// the server and its tests compile without gRPC.
//
// Spans wait in a bounded queue, which one goroutine sends in batches. When the queue is full, new spans are dropped,
// so a collector that is slow or dead never delays a request.
package otlp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

// These are the protocols, as OTEL_EXPORTER_OTLP_TRACES_PROTOCOL names them.
const (
	GRPC = "grpc"
	HTTP = "http/protobuf"
)

// FlushTime is how long Close waits for the collector.
const FlushTime = 2 * time.Second

// Config says where spans go. The SDK reads its other settings, such as headers and sampling, from the environment.
type Config struct {
	// Endpoint is a URL, or a host and a port. Only the scheme https uses TLS.
	Endpoint string
	Protocol string
	Version  string // Lathe's
}

// Check finds the mistakes in a configuration.
func (c Config) Check() error {
	_, err := c.url()
	return err
}

// url returns the endpoint as the SDK takes it. An error never quotes the endpoint, which may hold a password.
func (c Config) url() (string, error) {
	schemes := map[string][]string{GRPC: {"grpc", "http", "https"}, HTTP: {"http", "https"}}[c.Protocol]
	if schemes == nil {
		return "", fmt.Errorf("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be %s or %s, not %q", GRPC, HTTP, c.Protocol)
	}
	if !strings.Contains(c.Endpoint, "://") {
		c.Endpoint = "http://" + c.Endpoint
	}
	u, err := url.Parse(c.Endpoint)
	switch {
	case err != nil || u.Hostname() == "":
		return "", errors.New("the endpoint must be a URL, as in http://localhost:4317")
	case !slices.Contains(schemes, u.Scheme):
		return "", fmt.Errorf("the scheme must be one of %s, since the protocol is %s", strings.Join(schemes, ", "),
			c.Protocol)
	case u.User != nil || u.RawQuery != "":
		return "", errors.New("the endpoint cannot have a user or a query; " +
			"put credentials in OTEL_EXPORTER_OTLP_TRACES_HEADERS")
	}
	if u.Scheme == "grpc" {
		u.Scheme = "http" // vLLM's examples write grpc:// for a plain connection, and the SDK would use TLS
	}
	hasPath := u.Path != "" && u.Path != "/"
	switch {
	case c.Protocol == GRPC && hasPath:
		return "", fmt.Errorf("a gRPC endpoint has no path; for HTTP, set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=%s", HTTP)
	case c.Protocol == GRPC:
		u.Path = ""
	case !hasPath:
		u.Path = "/v1/traces"
	}
	return u.String(), nil
}

// An Exporter has a tracer whose spans it sends to the collector.
type Exporter struct {
	Tracer trace.Tracer

	provider *sdktrace.TracerProvider
	log      *slog.Logger
}

// Start returns an exporter, which the caller must close. It does not wait for the collector.
func Start(ctx context.Context, c Config, log *slog.Logger) (*Exporter, error) {
	endpoint, err := c.url()
	if err != nil {
		return nil, err
	}
	var client sdktrace.SpanExporter
	if c.Protocol == GRPC {
		client, err = otlptracegrpc.New(ctx, otlptracegrpc.WithEndpointURL(endpoint))
	} else {
		client, err = otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(endpoint))
	}
	if err != nil {
		return nil, fmt.Errorf("tracing cannot start: %w", err)
	}
	// OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES come last, so that they override the defaults.
	service, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "lathe"),
			attribute.String("service.version", c.Version)),
		resource.WithTelemetrySDK(), resource.WithHost(), resource.WithProcessPID(), resource.WithFromEnv())
	if err != nil {
		log.Warn("the traces lack some resource attributes", "error", err)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithResource(service),
		sdktrace.WithBatcher(&reportingClient{SpanExporter: client, log: log}))
	log.Info("sending traces", "endpoint", endpoint, "protocol", c.Protocol)
	return &Exporter{Tracer: provider.Tracer("lathe"), provider: provider, log: log}, nil
}

// Close sends the spans that are still queued, and gives up after FlushTime.
func (e *Exporter) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), FlushTime)
	defer cancel()
	if err := e.provider.Shutdown(ctx); err != nil {
		e.log.Warn("the last spans did not reach the trace collector", "error", err)
	}
}

// A reportingClient logs when the collector stops taking spans and when it takes them again. The SDK itself would log
// every batch that fails. It never calls ExportSpans concurrently.
type reportingClient struct {
	sdktrace.SpanExporter
	log     *slog.Logger
	failing bool
}

func (c *reportingClient) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	err := c.SpanExporter.ExportSpans(ctx, spans)
	switch {
	case err != nil && !c.failing:
		c.log.Warn("the trace collector takes no spans, so they are being dropped", "error", err)
	case err == nil && c.failing:
		c.log.Info("the trace collector takes spans again")
	}
	c.failing = err != nil
	return nil
}
