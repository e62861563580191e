package main

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"lathe/internal/testenv"
)

// BenchmarkRunBatch races run-batch against a client that sends the same requests over HTTP, in the file's order, at
// several concurrencies. Every run has a new process, and is timed from its start, so none finds a warm cache.
// batch/best-http is the ratio of the speeds, and should be at least 1.
func BenchmarkRunBatch(b *testing.B) {
	model := testenv.Model(b, testenv.ChatModelName) // the small cache below is sized for this model
	lines := questionsOnDocuments(b)
	race := func(flags ...string) func(*testing.B) {
		return func(b *testing.B) {
			testenv.ReportMedians(b, func() map[string]float64 { return raceBatch(b, model, lines, flags) })
		}
	}
	b.Run("cache-holds-all", race())
	b.Run("cache-holds-half", race("--kv-cache-memory-bytes", "16M", "--max-model-len", "512"))
}

func raceBatch(b *testing.B, model string, lines, flags []string) map[string]float64 {
	figures := map[string]float64{}
	var best float64
	for _, concurrency := range []int{4, 16, len(lines)} {
		rate := rateOverHTTP(b, model, lines, flags, concurrency)
		figures[fmt.Sprintf("http%d-req/s", concurrency)] = rate
		best = max(best, rate)
	}

	file := newBatch(b, model, lines, flags...)
	started := time.Now()
	log := file.run(b)
	rate := float64(len(lines)) / time.Since(started).Seconds()
	if !strings.Contains(log, "failed=0 resumed=0") {
		b.Fatal(log)
	}
	figures["batch-req/s"] = rate
	figures["batch/best-http"] = rate / best
	return figures
}

// questionsOnDocuments returns 48 requests on 6 documents, in an order that separates those on one document.
func questionsOnDocuments(b *testing.B) (lines []string) {
	const documents, questions, documentWords = 6, 8, 150
	words := strings.Fields("the a river town mill old new bridge king built crossed near after before winter market")
	for n := range documents * questions {
		random := rand.New(rand.NewPCG(uint64(n%documents), 0))
		var text strings.Builder
		for range documentWords {
			text.WriteString(words[random.IntN(len(words))] + " ")
		}
		fmt.Fprintf(&text, "\nQuestion %d: what happened?", n)
		lines = append(lines, batchLine(b, n, "/v1/chat/completions", object{"seed": n, "ignore_eos": true,
			"max_tokens": 8 + n*7%32, "messages": []object{{"role": "user", "content": text.String()}}}))
	}
	return lines
}

func rateOverHTTP(b *testing.B, model string, lines, flags []string, concurrency int) float64 {
	started := time.Now()
	p := serve(b, model, append(flags, "--no-access-log")...)
	var clients errgroup.Group
	clients.SetLimit(concurrency)
	for _, line := range lines {
		clients.Go(func() error {
			status, body, err := p.postLine(line)
			if err == nil && status != http.StatusOK {
				err = fmt.Errorf("status %d: %s", status, body)
			}
			return err
		})
	}
	must(b, clients.Wait())
	rate := float64(len(lines)) / time.Since(started).Seconds()
	p.stop(b)
	return rate
}
