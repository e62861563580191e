package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/runbatch"
)

// runBatch runs requests through the server's handler, and checks that each gets its reply.
func (r *testServer) runBatch(requests int) {
	r.Helper()
	var input strings.Builder
	for n := range requests {
		fmt.Fprintf(&input, `{"custom_id":"%d","url":%q,"body":{"prompt":"x","max_tokens":9}}`+"\n", n, textPath)
	}
	dir := r.TempDir()
	files := runbatch.Config{Input: filepath.Join(dir, "in"), Output: filepath.Join(dir, "out"),
		Log: slog.New(slog.DiscardHandler)}
	if err := os.WriteFile(files.Input, []byte(input.String()), 0o600); err != nil {
		r.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(r.Context(), 30*time.Second)
	defer cancel()
	job, err := runbatch.Open(ctx, files)
	if err != nil {
		r.Fatal(err)
	}
	defer job.Close()
	err = job.Run(ctx, runbatch.Server{Handler: r.Server, MaxInflight: requests})
	output, _ := os.ReadFile(files.Output)
	if err != nil || strings.Count(string(output), `"text":"ab"`) != requests {
		r.Fatalf("got %v and %s", err, output)
	}
}

func TestABatchFillsTheEnginesQueue(t *testing.T) {
	const requests = 50
	var waiting atomic.Int64
	full, markFull := context.WithTimeout(t.Context(), 20*time.Second)
	defer markFull()
	e := &scriptedEngine{script: func(engine.Request) []int32 {
		if waiting.Add(1) == requests {
			markFull()
		}
		<-full.Done()
		return byteTokens("ab", eos)
	}}
	start(t, e).runBatch(requests)
	if errors.Is(full.Err(), context.DeadlineExceeded) {
		t.Error("the requests never were in the engine all at once")
	}
}

func TestABatchKeepsNoResponses(t *testing.T) {
	r := start(t, delayedEngine(0, "ab"), func(s *Server, _ *frontend.Model) { s.options.ForgetResponses = true })
	reply := gjson.Parse(r.postOK(responsesPath, `{"input": "x"}`))
	status, _ := r.get(responsesPath + "/" + reply.Get("id").Str)
	if !reply.Get("store").Bool() || status != http.StatusNotFound {
		t.Errorf("fetching %s gave the status %d", reply, status)
	}
}

func TestABatchWaitsForTheMemoryBudget(t *testing.T) {
	r := start(t, delayedEngine(20*time.Millisecond, "ab"), withMemoryBudget(1<<20))
	r.runBatch(60)
	if !strings.Contains(r.logs.String(), "status=429") {
		t.Error("the budget was never full")
	}
}
