package main

import (
	"cmp"
	"os"
	"strings"
	"testing"
	"time"

	"lathe/internal/testenv"
)

// BenchmarkObservability compares the throughput of a server that traces and logs with that of one that does neither.
// The cost is for each request, so the requests are short. The collector shares the processors.
func BenchmarkObservability(b *testing.B) {
	const clients, promptTokens, replyTokens = 8, 16, 16
	dir := testenv.Model(b, cmp.Or(os.Getenv("LATHE_BENCH_MODEL"), testenv.ChatModelName))
	_, m, err := openModel(dir)
	must(b, err)
	collector := testenv.StartCollector(b)
	// With the usual 5 s between batches, half of the sending would fall in the other server's turns.
	b.Setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
	common := []string{speculative, noDrafts, "--max-model-len", "1024", "--kv-cache-memory-bytes", "256M"}
	quiet := serve(b, dir, append([]string{"--no-access-log", "--disable-log-stats"}, common...)...)
	observed := serve(b, dir, append([]string{"--otlp-traces-endpoint", collector.GRPC}, common...)...)

	traced := 0
	turn := func(p *process) (seconds float64) {
		began := time.Now()
		// Each client sends two requests, so that the first ones' spans are sent while the second ones run.
		for range 2 {
			p.timeStreams(b, m.Program.Vocab(), clients, promptTokens, replyTokens)
			if p == observed {
				traced += clients
			}
		}
		return time.Since(began).Seconds()
	}
	turn(quiet)
	turn(observed)
	testenv.ReportMedians(b, func() map[string]float64 {
		// This order cancels a steady drift in the machine's speed.
		quiet1, observed1, observed2, quiet2 := turn(quiet), turn(observed), turn(observed), turn(quiet)
		return map[string]float64{
			"quiet-ms/request": 1000 * (quiet1 + quiet2) / (4 * clients),
			"%lost":            100 * (1 - (quiet1+quiet2)/(observed1+observed2)),
			"%noise":           100 * (max(quiet1, quiet2)/min(quiet1, quiet2) - 1),
		}
	})

	observed.stop(b)
	spans, lines := strings.Count(collector.Stop(), `"llm_request"`), strings.Count(observed.laterLog(), "trace_id=")
	if spans != traced || lines != traced {
		b.Errorf("%d requests gave %d traces and %d lines", traced, spans, lines)
	}
}
