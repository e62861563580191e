package engine

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"lathe/internal/graph"
	"lathe/internal/sample"
	"lathe/internal/sched"
)

// A stream carries one request's results from the step loop to the request's reader. The loop appends results and
// never waits, so a slow reader costs only the memory of its own reply.
type stream struct {
	// These fields do not change once the request is in the inbox.
	guide        Guide // may be nil
	images       []PromptImage
	topLogprobs  int
	wantsExperts bool
	arrived      time.Time
	backlog      func(bytes int) // Request.Backlog; never nil
	ready        chan struct{}   // has a value when there may be something new to read
	hung         <-chan struct{} // is closed if the engine hangs

	// These fields belong to the loop.
	seq         *sched.Seq // nil once the request has ended
	nextExperts int        // the index of the first token whose routed experts have not been sent
	imageDelays int        // how often one of the request's images has given way to another request's

	// These fields belong to the reader.
	lastUpdateBytes  int
	promptScoresLeft int // how many of the results still to be read are prompt logprobs

	mu sync.Mutex
	// status is the next update, without its Prompt and Tokens.
	status Update
	// unread has 1+topLogprobs entries for each position: the token, and then the likeliest tokens there.
	unread        []sample.Scored
	unreadExperts []byte
	err           error
}

// TokenBytes returns the memory that one Token of an Update takes, with its top logprobs.
func TokenBytes(topLogprobs int) int {
	return int(reflect.TypeFor[Token]().Size()) + (1+topLogprobs)*int(reflect.TypeFor[sample.Scored]().Size())
}

// A stream's buffer starts with room for usualBacklog tokens, which is enough while the reader keeps up. A buffer that
// has grown past largeBacklog tokens is replaced once it has been read.
const (
	usualBacklog = 4
	largeBacklog = 64
)

// BufferBytes returns the memory of a request's empty buffer, which it holds from the moment that it is queued.
func BufferBytes(topLogprobs int) int { return usualBacklog * TokenBytes(topLogprobs) }

func newStream(r Request, vocab int) *stream {
	seq := newSeq(&r, vocab)
	s := &stream{
		guide:        r.Guide,
		images:       r.Images,
		topLogprobs:  seq.TopLogprobs,
		wantsExperts: r.Experts,
		nextExperts:  r.ExpertsStart,
		backlog:      r.Backlog,
		ready:        make(chan struct{}, 1),
		seq:          seq,
	}
	if s.backlog == nil {
		s.backlog = func(int) {}
	}
	s.promptScoresLeft = r.scoredTokens()
	s.unread = s.newBuffer()
	return s
}

// newSeq returns a request in the scheduler's form.
func newSeq(r *Request, vocab int) *sched.Seq {
	q := &sched.Seq{
		Tokens:          r.Prompt,
		MaxNew:          r.MaxTokens,
		Sampling:        r.Sampling,
		Salt:            r.Salt,
		Priority:        r.Priority,
		CacheKey:        r.CacheKey,
		StablePrefixLen: r.StablePrefixLen,
		Logprobs:        r.Logprobs || r.ScorePrompt,
		ScorePrompt:     r.ScorePrompt,
		ScoreStart:      r.ScoreStart,
		LogprobsMode:    r.LogprobsMode,
		Guide:           r.Guide,
	}
	for _, image := range r.Images {
		rows, columns := image.Grid()
		q.ImageSpans = q.ImageSpans.With(image.At, rows, columns)
		q.Images = append(q.Images, sched.Image{Digest: image.Digest()})
	}
	if q.Logprobs {
		q.TopLogprobs = r.TopLogprobs
		q.LogprobTokens = r.LogprobTokens
	}
	if len(r.Allowed) > 0 {
		q.Mask = sample.NewMask(vocab, r.Allowed)
	}
	return q
}

func (s *stream) entriesPerToken() int { return 1 + s.topLogprobs }

func (s *stream) newBuffer() []sample.Scored {
	return make([]sample.Scored, 0, usualBacklog*s.entriesPerToken())
}

// start records that the request has left the queue. The loop calls it.
func (s *stream) start(at time.Time, fingerprint string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.status.Started = at
	s.status.Fingerprint = fingerprint
	s.status.Cached = s.seq.CachedTokens
}

// send appends results and, if finish or err is set, ends the stream. The loop calls it.
func (s *stream) send(results []graph.Result, finish Finish, err error) {
	s.backlog(len(results) * TokenBytes(s.topLogprobs))
	s.mu.Lock()
	for i := range results {
		s.unread = append(s.unread, results[i].Scored)
		s.unread = append(s.unread, results[i].Top...)
	}
	s.status.Finish = finish
	s.err = err
	s.mu.Unlock()
	notify(s.ready)
}

// next waits until there are new tokens or the stream has ended. The reader calls it.
func (s *stream) next(ctx context.Context) (Update, error) {
	for {
		u, err := s.take()
		if err != nil || u.Finish != Unfinished || len(u.Prompt)+len(u.Tokens) > 0 {
			return u, err
		}
		select {
		case <-s.ready:
		case <-s.hung:
			return s.progress(), ErrHung
		case <-ctx.Done():
			return s.progress(), ctx.Err()
		}
	}
}

// progress returns the update that accompanies an error.
func (s *stream) progress() Update {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Update{Cached: s.status.Cached, Started: s.status.Started}
}

// takeExperts returns the unread routed experts. The caller holds the lock. A small buffer is kept, so that a decode
// step does not allocate.
func (s *stream) takeExperts() []byte {
	const largeBuffer = 8 << 10
	experts := s.unreadExperts
	if cap(experts) > largeBuffer {
		s.unreadExperts = make([]byte, 0, largeBuffer)
		return experts
	}
	s.unreadExperts = experts[:0]
	return slices.Clone(experts)
}

// take returns everything that is unread, without waiting. It returns the stream's error only after the last results.
func (s *stream) take() (Update, error) {
	s.mu.Lock()
	entries := slices.Clone(s.unread)
	u := s.status
	err := s.err
	s.unread = s.unread[:0]
	if len(entries) > 0 { // the experts are sent just before their results
		u.Experts = s.takeExperts()
	}
	if cap(s.unread) > largeBacklog*s.entriesPerToken() {
		s.unread = s.newBuffer()
	}
	s.mu.Unlock()

	// A reader that asks for an update has finished with the previous update.
	count := len(entries) / s.entriesPerToken()
	s.backlog(-s.lastUpdateBytes)
	s.lastUpdateBytes = count*TokenBytes(s.topLogprobs) + len(u.Experts)
	if count == 0 && err != nil {
		return s.progress(), err
	}

	tokens := make([]Token, 0, count)
	for position := range slices.Chunk(entries, s.entriesPerToken()) {
		top := slices.DeleteFunc(position[1:], func(t sample.Scored) bool { return t.Token == sample.None })
		tokens = append(tokens, Token{ID: position[0].Token, Logprob: position[0].Logprob, Top: top})
	}
	ofPrompt := min(s.promptScoresLeft, count)
	s.promptScoresLeft -= ofPrompt
	if u.Finish == FinishAbort && s.promptScoresLeft > 0 {
		return Update{}, ErrAborted
	}
	u.Prompt = tokens[:ofPrompt:ofPrompt]
	u.Tokens = tokens[ofPrompt:]
	return u, nil
}
