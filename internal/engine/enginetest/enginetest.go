// Package enginetest runs an engine for the length of a test.
package enginetest

import (
	"iter"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/engine"
)

// Start runs an engine on the executor. When the test ends, the engine is stopped and the executor is closed.
func Start(t testing.TB, executor backend.Executor, c engine.Config) *engine.Engine {
	c.Experts = engine.NewExpertCache(c.Program, c.Limits)
	e := engine.New(executor, c)
	done := make(chan error)
	go func() { done <- e.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
		executor.Close()
	})
	return e
}

// Generate submits all the requests, so that they run concurrently, and waits for them. For each request it returns
// the last update, with the tokens of all the updates.
func Generate(t testing.TB, e *engine.Engine, requests ...engine.Request) []engine.Update {
	t.Helper()
	streams := make([]iter.Seq2[engine.Update, error], len(requests))
	for i, r := range requests {
		stream, err := e.Submit(t.Context(), r)
		if err != nil {
			t.Fatal(err)
		}
		streams[i] = stream
	}
	replies := make([]engine.Update, len(requests))
	for i, stream := range streams {
		for u, err := range stream {
			if err != nil {
				t.Fatal(err)
			}
			u.Prompt = append(replies[i].Prompt, u.Prompt...)
			u.Tokens = append(replies[i].Tokens, u.Tokens...)
			u.Experts = append(replies[i].Experts, u.Experts...)
			replies[i] = u
		}
	}
	return replies
}
