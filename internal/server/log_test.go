package server

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend"
)

// withJSONLog sends the server's log to logs, as JSON.
func withJSONLog(logs *syncBuffer) serverOption {
	return func(s *Server, _ *frontend.Model) { s.log = slog.New(slog.NewJSONHandler(logs, nil)) }
}

// records returns the JSON log's records that have a message.
func (b *syncBuffer) records(message string) (found []string) {
	for line := range strings.Lines(b.String()) {
		if gjson.Get(line, "msg").Str == message {
			found = append(found, line)
		}
	}
	return found
}

// awaitRequest returns the line of the nth request, counting from 0.
func (b *syncBuffer) awaitRequest(t testing.TB, n int) string {
	t.Helper()
	eventually(t, "it is logged", func() bool { return len(b.records("request")) > n })
	return b.records("request")[n]
}

// dialects has, for each route that generates, a request whose prompt is the word "secret". It lacks the last brace.
var dialects = map[string]string{
	textPath:        `{"prompt":"secret"`,
	chatPath:        `{"messages":[{"role":"user","content":"secret"}]`,
	"/invocations":  `{"prompt":"secret"`,
	"/v1/responses": `{"input":"secret"`,
	"/v1/messages":  `{"max_tokens":16,"messages":[{"role":"user","content":"secret"}]`,
}

// phaseTime is how long a phasedEngine spends on each phase of a request.
const phaseTime = 20 * time.Millisecond

// A phasedEngine keeps a request in the queue for a while, then in prefill, and then decodes "ok".
type phasedEngine struct{ scriptedEngine }

func (*phasedEngine) Submit(context.Context, engine.Request) (iter.Seq2[engine.Update, error], error) {
	return func(yield func(engine.Update, error) bool) {
		time.Sleep(phaseTime)
		u := engine.Update{Started: time.Now(), Cached: 2, Tokens: []engine.Token{{ID: 'o'}, {ID: 'k'}}}
		time.Sleep(phaseTime)
		if !yield(u, nil) {
			return
		}
		time.Sleep(phaseTime)
		u.Tokens = []engine.Token{{ID: eos}}
		u.Finish = engine.FinishStop
		yield(u, nil)
	}, nil
}

func TestARequestsLineHasItsTimesOnEveryDialect(t *testing.T) {
	for path, request := range dialects {
		logs := new(syncBuffer)
		start(t, new(phasedEngine), withJSONLog(logs)).postOK(path, request+"}")
		line := logs.awaitRequest(t, 0)
		expect(t, line, "status", "200", "cached_tokens", "2", "reply_tokens", "3", "finish_reason", `"stop"`,
			"error", "")
		previous := 0.0
		for _, field := range []string{"queue_seconds", "ttft_seconds", "seconds"} {
			const rounding = 0.0011
			value := gjson.Get(line, field).Num
			if value < previous+phaseTime.Seconds()-rounding {
				t.Errorf("%s is too short in %s", field, line)
			}
			previous = value
		}
	}
}

func TestALineSumsUpAllChoices(t *testing.T) {
	logs := new(syncBuffer)
	e := &scriptedEngine{script: func(r engine.Request) []int32 {
		return byteTokens([]string{"a", "abcd", "b"}[r.Sampling.Choice], eos)
	}}
	start(t, e, withJSONLog(logs)).postOK(textPath, `{"prompt":["abc","x"],"n":3,"max_tokens":3}`)
	expect(t, logs.awaitRequest(t, 0),
		"prompt_tokens", "6", "cached_tokens", "3", "reply_tokens", "14", "finish_reason", `"length,stop"`)
}

func TestACancelledRequestsLineHasItsTokens(t *testing.T) {
	for _, said := range []string{"", "abc"} {
		logs, waiting := new(syncBuffer), make(chan struct{})
		e := engineSaying(said)
		e.afterScript = func(ctx context.Context) error {
			time.Sleep(phaseTime)
			close(waiting)
			<-ctx.Done()
			return ctx.Err()
		}
		conn := start(t, e, withJSONLog(logs)).dial(rawPost(textPath, `{"prompt":"12345"}`))
		<-waiting
		conn.Close()
		line := logs.awaitRequest(t, 0)
		expect(t, line, "status", "499", "prompt_tokens", "6", "reply_tokens", fmt.Sprint(len(said)),
			"finish_reason", `"abort"`, "error", `"the client has disconnected"`)
		neverStarted := said == ""
		if gjson.Get(line, "ttft_seconds").Exists() == neverStarted ||
			neverStarted && gjson.Get(line, "queue_seconds").Num < phaseTime.Seconds() {
			t.Errorf("after %q, the line is %s", said, line)
		}
	}
}

func TestAFailedStreamsLineHasTheCause(t *testing.T) {
	logs := new(syncBuffer)
	e := engineSaying("ab")
	e.afterScript = func(context.Context) error { return errors.New("device lost") }
	start(t, e, withJSONLog(logs)).postOK(textPath, `{"prompt":"x","stream":true}`)
	expect(t, logs.awaitRequest(t, 0),
		"status", "503", "reply_tokens", "2", "finish_reason", `"error"`, "error", `"device lost"`)
}

// quotingRefusals are requests whose error messages quote the word "secret", with the causes that may be recorded.
var quotingRefusals = []struct{ path, body, cause string }{
	{textPath, `{"prompt":"x","model":"secret"}`, "the model _ does not exist; this server has _"},
	{chatPath, `{"messages":[{"role":"secret","content":"x"}]}`, "messages[0].role must be"},
	{chatPath, `{` + hello + `,"structured_outputs":{"json":{"$ref":"#/secret"}}}`,
		"structured_outputs.json cannot be enforced: _"},
	{"/v1/messages", `{"max_tokens":1,"messages":[{"role":"secret","content":"x"}]}`,
		"messages[0].role must be user, assistant or system, not _"},
	{"/v1/responses", `{"input":"x","previous_response_id":"secret"}`, "previous_response_not_found"},
	{"/v1/responses", `{"input":[{"type":"item_reference","id":"secret"}]}`, "Item with id '_' not found."},
	{textPath, `{"prompt":"the engine refuses this"}`, "invalid request"},
}

func refusingEngine() *scriptedEngine {
	return &scriptedEngine{refuse: func(engine.Request) error { return fmt.Errorf("%w: secret", engine.ErrInvalid) }}
}

func TestARefusalsLineHasTheCauseWithoutTheClientsText(t *testing.T) {
	logs := new(syncBuffer)
	r := start(t, refusingEngine(), withJSONLog(logs), withFormat(reply.NoCalls))
	for i, c := range quotingRefusals {
		_, message := r.post(c.path, c.body)
		line := logs.awaitRequest(t, i)
		if !strings.Contains(message, "secret") || !strings.HasPrefix(gjson.Get(line, "error").Str, c.cause) {
			t.Errorf("%s got %s, and logged %s", c.body, message, line)
		}
	}
	// Keys are the client's text too.
	for _, field := range []string{"logit_bias", "chat_template_kwargs", "metadata", "structured_outputs"} {
		r.post(chatPath, `{`+hello+`,"`+field+`":{"secret":["secret"]}}`)
	}
	logs.awaitRequest(t, len(quotingRefusals)+3)
	if strings.Contains(logs.String(), "secret") {
		t.Error(logs)
	}
}

func TestABadImagesLineHasTheCauseWithoutItsURL(t *testing.T) {
	for url, cause := range map[string]string{
		"data:secret":              "has a URL that cannot be decoded",
		"http://127.0.0.1/secret":  "could not be fetched", // the host is not allowed, so nothing is sent
		"data:image/png,Xa secret": "is not an image that can be read: _",
	} {
		logs := new(syncBuffer)
		r := start(t, engineSaying("a"), withJSONLog(logs), withVision(t, new(atomic.Int32), "images.example"))
		part := `{"type":"image_url","image_url":{"url":"` + url + `"}}`
		r.post(chatPath, `{"messages":[{"role":"user","content":[`+part+`]}]}`)
		expect(t, logs.awaitRequest(t, 0), "error", `"messages[0].content[0] `+cause+`"`)
	}
}

// A loadedEngine reports whatever statistics the test stores.
type loadedEngine struct {
	*scriptedEngine
	current atomic.Pointer[engine.Stats]
}

func (e *loadedEngine) Stats() engine.Stats { return *e.current.Load() }

func TestASummaryCoversTheTimeSinceTheLastOne(t *testing.T) {
	logs := new(syncBuffer)
	e := &loadedEngine{scriptedEngine: engineSaying("abc", eos)}
	e.current.Store(&engine.Stats{PrefixQueries: 100, PrefixHits: 100, Preemptions: 5})
	r := start(t, e, withJSONLog(logs))
	summarize := func() []string {
		r.model.Load().metrics.LogSummary(t.Context(), r.log)
		return logs.records("summary")
	}
	if got := summarize(); len(got) != 0 {
		t.Fatalf("an idle server logged %s", got)
	}

	r.postOK(textPath, `{"prompt":"x","n":2}`)
	stats := engine.Stats{Running: 2, Waiting: 3, Pages: 8, HeldPages: 2, PrefixQueries: 150, PrefixHits: 120,
		Preemptions: 6, LongestWait: 2500 * time.Millisecond}
	stats.Drafts.Tokens = 3
	stats.Drafts.Accepted = 2
	e.current.Store(&stats)
	line := summarize()[0]
	expect(t, line, "running", "2", "waiting", "3", "finished", "2", "kv_cache_usage", "0.25",
		"prefix_cache_hit_rate", "0.4", "draft_acceptance_rate", "0.667", "preemptions", "1",
		"longest_wait_seconds", "2.5")
	ratio := gjson.Get(line, "reply_tokens_per_second").Num / gjson.Get(line, "prompt_tokens_per_second").Num
	if !(ratio > 1.8 && ratio < 2.2) {
		t.Errorf("4 prompt tokens and 8 reply tokens gave %s", line)
	}

	// Requests that make no progress are worth a line.
	expect(t, summarize()[1], "running", "2", "finished", "0", "reply_tokens_per_second", "0",
		"prefix_cache_hit_rate", "", "preemptions", "")
	e.current.Store(&engine.Stats{Pages: 8, HeldPages: 2})
	if got := summarize(); len(got) != 2 {
		t.Errorf("an idle server logged %s", got[2:])
	}
}

func TestAWaitForTheEndOfAPauseIsTimeInTheQueue(t *testing.T) {
	logs, held, resumed := new(syncBuffer), make(chan struct{}, 2), make(chan struct{})
	r := start(t, engineSaying("a"), withJSONLog(logs), func(_ *Server, m *frontend.Model) {
		m.Enter = func(ctx context.Context) (func(), error) {
			time.Sleep(phaseTime)
			held <- struct{}{}
			select {
			case <-resumed:
			case <-ctx.Done():
			}
			return func() {}, ctx.Err()
		}
	})
	const request = `{"prompt":["abc","x"],"n":2,"max_tokens":1}`
	conn := r.dial(rawPost(textPath, request))
	<-held
	conn.Close()
	expect(t, logs.awaitRequest(t, 0), "status", "499", "prompt_tokens", "6", "reply_tokens", "0",
		"finish_reason", `"abort"`)

	close(resumed)
	r.postOK(textPath, request)
	for n := range 2 {
		if line := logs.awaitRequest(t, n); gjson.Get(line, "queue_seconds").Num < phaseTime.Seconds() {
			t.Errorf("the wait is missing from %s", line)
		}
	}
}
