package engine

import (
	"context"
	"slices"
	"testing"
	"time"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

func TestBacklogCountsResultsUntilTheReaderHasFinishedWithThem(t *testing.T) {
	held := 0
	r := Request{Prompt: []int32{1}, Logprobs: true, TopLogprobs: 3, Backlog: func(bytes int) { held += bytes }}
	s := newStream(r, 10)
	results := func(n int) []graph.Result { return slices.Repeat([]graph.Result{{Top: make([]sample.Scored, 3)}}, n) }
	expect := func(when string, tokens int) {
		t.Helper()
		if held != tokens*TokenBytes(3) {
			t.Errorf("%s, the backlog is %d bytes, want %d tokens of %d", when, held, tokens, TokenBytes(3))
		}
	}
	s.send(results(1000), Unfinished, nil)
	expect("before a read", 1000)
	_, _ = s.take()
	s.send(results(2), Unfinished, nil)
	expect("while the reader has an update", 1002)
	_, _ = s.take()
	expect("after the next read", 2)
	if cap(s.unread) > largeBacklog*s.entriesPerToken() {
		t.Errorf("the stream keeps room for %d entries", cap(s.unread))
	}
}

func TestAnErrorComesWithWhenTheRequestStarted(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, failure := range []error{nil, ErrStopped} {
		s, at := newStream(Request{Prompt: []int32{1, 2}}, 10), time.Now()
		s.seq.CachedTokens = 1
		s.start(at, "")
		s.send(nil, Unfinished, failure)
		if u, err := s.next(cancelled); err == nil || !u.Started.Equal(at) || u.Cached != 1 {
			t.Errorf("got %+v and %v", u, err)
		}
	}
}
