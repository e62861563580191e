//go:build !race

// Compiling gRPC for the race detector takes longer than all of this package's tests.

package server

import (
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"lathe/internal/frontend"
	"lathe/internal/server/tracing/otlp"
	"lathe/internal/testenv"
)

// BenchmarkObservabilityCPU measures the CPU time that logging and tracing add to a request, which is too little to see
// in a real model's throughput. The engine is scripted. The time includes the client's and the export of the spans, but
// not the collector's.
func BenchmarkObservabilityCPU(b *testing.B) {
	b.Setenv("OTEL_BSP_MAX_QUEUE_SIZE", "100000") // a span that was dropped would cost too little
	testenv.ReportMedians(b, func() map[string]float64 {
		quiet := cpuPerRequest(b, false, false)
		logged := cpuPerRequest(b, true, false)
		both := cpuPerRequest(b, true, true)
		return map[string]float64{
			"quiet-µs/request": quiet, "logging-µs/request": logged - quiet, "logging+tracing-µs/request": both - quiet,
		}
	})
}

// cpuPerRequest starts a server, and returns the microseconds of CPU time that this process spends on each request.
func cpuPerRequest(b *testing.B, logging, tracing bool) float64 {
	const requests = 2000
	file, err := os.Create(filepath.Join(b.TempDir(), "log"))
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	log := slog.New(slog.NewTextHandler(file, nil))
	var exporter *otlp.Exporter
	if tracing {
		collector := testenv.StartCollector(b)
		exporter, err = otlp.Start(b.Context(), otlp.Config{Endpoint: collector.GRPC, Protocol: otlp.GRPC}, log)
		if err != nil {
			b.Fatal(err)
		}
		defer func() {
			if traces := strings.Count(collector.Stop(), `"llm_request"`); traces != requests {
				b.Errorf("%d of %d traces arrived", traces, requests)
			}
		}()
	}
	r := start(b, engineSaying("sixteen tokens.", eos), func(s *Server, _ *frontend.Model) {
		s.log = log
		s.options.AccessLog = logging
		if tracing {
			s.options.Tracer = exporter.Tracer
		}
	})

	runtime.GC()
	began := cpuTime(b)
	for range requests {
		r.postOK(chatPath, "{"+hello+"}")
	}
	if err := r.stop(); err != nil {
		b.Fatal(err)
	}
	if tracing {
		exporter.Close()
	}
	return float64((cpuTime(b) - began).Microseconds()) / requests
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
