// Command collector runs the OpenTelemetry Collector's OTLP receiver, for the tests of tracing. It leaves out the rest
// of the Collector, which takes minutes to compile.
//
// Its arguments are the addresses on which to receive gRPC and HTTP. It prints "ready", and then each batch of spans as
// a line of OTLP's JSON. It exits when its standard input is closed.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/zap"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: collector GRPC_ADDRESS HTTP_ADDRESS")
	}
	if err := start(context.Background(), os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		log.Fatal(err)
	}
}

func start(ctx context.Context, grpcAddress, httpAddress string) error {
	factory := otlpreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	protocols := confmap.NewFromStringMap(map[string]any{
		"protocols::grpc::endpoint": grpcAddress,
		"protocols::http::endpoint": httpAddress,
	})
	if err := protocols.Unmarshal(config); err != nil {
		return err
	}
	printer, err := consumer.NewTraces(printBatch)
	if err != nil {
		return err
	}
	settings := receiver.Settings{
		ID: component.NewID(factory.Type()),
		TelemetrySettings: component.TelemetrySettings{
			Logger:         zap.NewNop(),
			TracerProvider: tracenoop.NewTracerProvider(),
			MeterProvider:  metricnoop.NewMeterProvider(),
		},
	}
	otlp, err := factory.CreateTraces(ctx, settings, config, printer)
	if err != nil {
		return err
	}
	return otlp.Start(ctx, host{})
}

func printBatch(_ context.Context, batch ptrace.Traces) error {
	line, err := new(ptrace.JSONMarshaler).MarshalTraces(batch)
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(append(line, '\n'))
	return err
}

// host is a Collector without extensions.
type host struct{}

func (host) GetExtensions() map[component.ID]component.Component { return nil }
