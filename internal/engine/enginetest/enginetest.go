// Package enginetest runs an engine for the length of a test.
package enginetest

import (
	"iter"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/engine"
)

// Start runs an engine on the executor, and closes both when the test ends.
func Start(t testing.TB, executor backend.Executor, c engine.Config) *engine.Engine {
	e, done := engine.New(executor, c), make(chan error)
	go func() { done <- e.Run(t.Context()) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
		executor.Close()
	})
	return e
}

// Generate submits all the requests, then returns each one's updates joined into one.
func Generate(t testing.TB, e *engine.Engine, requests ...engine.Request) []engine.Update {
	t.Helper()
	streams := make([]iter.Seq2[engine.Update, error], len(requests))
	for i, r := range requests {
		var err error
		if streams[i], err = e.Submit(t.Context(), r); err != nil {
			t.Fatal(err)
		}
	}
	replies := make([]engine.Update, len(requests))
	for i, stream := range streams {
		for u, err := range stream {
			if err != nil {
				t.Fatal(err)
			}
			u.Prompt, u.Tokens = append(replies[i].Prompt, u.Prompt...), append(replies[i].Tokens, u.Tokens...)
			replies[i] = u
		}
	}
	return replies
}
