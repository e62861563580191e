package server

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/wire"
	"lathe/internal/sample"
	"lathe/internal/tokenizer"
)

// The test vocabulary has the 256 bytes, then bos and eos, then testWords. The ids from there up to testVocab belong
// to the model, and the tokenizer does not know them.
const (
	bos = 256 + iota
	eos
	firstWord
	testVocab  = 300
	testMaxLen = 200
)

var testWords = []string{"ab!", "!ba", "世a界"}

const testTemplate = `{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}` +
	`{% for m in messages %}{% if m.content == 'raise' %}{{ raise_exception('no good') }}{% endif %}` +
	`[{{ m.role }}]{{ m.content }}` +
	`{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments.city }}){% endfor %}` +
	`{% if m.tool_call_id %}#{{ m.tool_call_id }}{% endif %};{% endfor %}` +
	`{% if add_generation_prompt %}[assistant]{% endif %}` +
	`{% if enable_thinking is defined and not enable_thinking %}[quick]{% endif %}`

// testTokenizer returns a tokenizer without merges, in which a byte's token id is the byte's value.
func testTokenizer(t testing.TB) *tokenizer.Tokenizer {
	t.Helper()
	vocab := map[string]int{}
	spare := rune(256) // byte-level BPE spells the unprintable bytes with code points from 256 on
	for b := range rune(256) {
		if b > 32 && b < 127 || b > 160 && b != 173 {
			vocab[string(b)] = int(b)
		} else {
			vocab[string(spare)] = int(b)
			spare++
		}
	}
	var added []object
	for i, text := range append([]string{"<s>", "</s>"}, testWords...) {
		added = append(added, object{"id": bos + i, "content": text, "special": i < 2, "normalized": false})
	}
	tok, err := tokenizer.Parse([]byte(toJSON(object{
		"added_tokens":  added,
		"pre_tokenizer": object{"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
		"decoder":       object{"type": "ByteLevel"},
		"model":         object{"type": "BPE", "vocab": vocab, "merges": []string{}},
		"post_processor": object{
			"type":           "TemplateProcessing",
			"single":         []object{{"SpecialToken": object{"id": "<s>"}}, {"Sequence": object{"id": "A"}}},
			"special_tokens": object{"<s>": object{"id": "<s>", "ids": []int{bos}, "tokens": []string{"<s>"}}},
		},
	})))
	if err != nil {
		t.Fatal(err)
	}
	return tok
}

func toJSON(v any) string {
	text, err := json.Marshal(v)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// byteTokens returns a token for each byte of text, followed by more.
func byteTokens(text string, more ...int32) []int32 {
	var ids []int32
	for _, b := range []byte(text) {
		ids = append(ids, int32(b))
	}
	return append(ids, more...)
}

// scriptedEngine is an engine without a model. It replies with the tokens that the test gives it.
type scriptedEngine struct {
	script          func(engine.Request) []int32 // the reply, before StopTokens and MaxTokens cut it
	tokensPerUpdate func() int                   // called for each update; nil means one
	score           func(id int32) float32       // the log-probability; nil means -id/64
	refuse          func(engine.Request) error
	// afterScript runs if the script ends before the reply has finished, and returns the request's error. If it is
	// nil, the request waits to be cancelled.
	afterScript func(context.Context) error
	stats       engine.Stats
	fingerprint func(engine.Request) string // may be nil

	mu       sync.Mutex
	requests []engine.Request
	failure  atomic.Pointer[error]
	live     atomic.Int32 // requests that have neither finished nor been cancelled
}

// engineSaying returns an engine that answers every request with text, followed by more.
func engineSaying(text string, more ...int32) *scriptedEngine {
	return &scriptedEngine{script: func(engine.Request) []int32 { return byteTokens(text, more...) }}
}

func (e *scriptedEngine) Stats() engine.Stats { return e.stats }

func (e *scriptedEngine) Err() error { return wire.ValueOr(e.failure.Load(), nil) }

func (e *scriptedEngine) submitted() []engine.Request {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.requests)
}

// last returns the latest request.
func (e *scriptedEngine) last() engine.Request {
	all := e.submitted()
	return all[len(all)-1]
}

// token returns id, with the log-probabilities that r asks for. The top alternatives are 'A', 'B', and so on.
func (e *scriptedEngine) token(r engine.Request, id int32) engine.Token {
	t := engine.Token{ID: id}
	if !r.Logprobs && !r.ScorePrompt {
		return t
	}
	score := e.score
	if score == nil {
		score = func(id int32) float32 { return -float32(id) / 64 }
	}
	t.Logprob = score(id)
	t.Top = slices.Grow(t.Top, r.TopLogprobs) // as little spare room as the real engine leaves
	for i := range int32(r.TopLogprobs) {
		t.Top = append(t.Top, sample.Scored{Token: 'A' + i, Logprob: score('A' + i)})
	}
	return t
}

func (e *scriptedEngine) Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error) {
	if e.refuse != nil {
		if err := e.refuse(r); err != nil {
			return nil, err
		}
	}
	e.mu.Lock()
	e.requests = append(e.requests, r)
	e.mu.Unlock()
	e.live.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { e.live.Add(-1) })
	return func(yield func(engine.Update, error) bool) {
		defer cancel()
		blank := engine.Update{Cached: len(r.Prompt) / 2, Started: time.Now()}
		if e.fingerprint != nil {
			blank.Fingerprint = e.fingerprint(r)
		}
		for i := 1; r.ScorePrompt && i < len(r.Prompt); i++ {
			u := blank
			u.Prompt = []engine.Token{e.token(r, r.Prompt[i])}
			if !yield(u, nil) {
				return
			}
		}
		u := blank
		script := e.script(r)
		if r.MaxTokens == 0 {
			u.Finish = engine.FinishLength
			yield(u, nil)
			return
		}
		for i, id := range script {
			u.Tokens = append(u.Tokens, e.token(r, id))
			if slices.Contains(r.Sampling.StopTokens, id) {
				u.Finish = engine.FinishStop
			} else if i+1 == r.MaxTokens {
				u.Finish = engine.FinishLength
			}
			continues := u.Finish == engine.Unfinished && i+1 < len(script)
			if continues && e.tokensPerUpdate != nil && len(u.Tokens) < e.tokensPerUpdate() {
				continue
			}
			if !yield(u, nil) || u.Finish != engine.Unfinished {
				return
			}
			u = blank
		}
		if e.afterScript != nil {
			yield(engine.Update{}, e.afterScript(ctx))
			return
		}
		<-ctx.Done()
		yield(engine.Update{}, ctx.Err())
	}, nil
}

// testServer is a Server on a loopback port.
type testServer struct {
	testing.TB
	*Server
	address string
	stop    func() error // ends Serve and returns its result
	logs    *syncBuffer
}

type syncBuffer struct {
	sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.Lock()
	defer b.Unlock()
	return b.text.String()
}

func testModel(t testing.TB, e frontend.Engine) frontend.Model {
	t.Helper()
	template, err := chat.NewTemplate(testTemplate, nil)
	if err != nil {
		t.Fatal(err)
	}
	return frontend.Model{
		Names: []string{"org/tiny", "alias"}, Root: "models/tiny", MaxLen: testMaxLen, Vocab: testVocab, PageTokens: 16,
		Engine: e, Tokenizer: testTokenizer(t), Template: template,
		Defaults: sample.Params{Temperature: 0.5, TopK: 20, TopP: 0.75, StopTokens: []int32{eos}},
	}
}

// A serverOption changes a test's server or model before the server starts.
type serverOption func(*Server, *frontend.Model)

// start serves e until the test ends. If e is nil, the server stays in its loading state.
func start(t testing.TB, e frontend.Engine, options ...serverOption) *testServer {
	t.Helper()
	logs := new(syncBuffer)
	s := New(slog.New(slog.NewTextHandler(logs, &slog.HandlerOptions{Level: slog.LevelDebug})),
		Options{Drain: time.Second, AccessLog: true, Development: true})
	m := testModel(t, e)
	for _, option := range options {
		option(s, &m)
	}
	if e != nil {
		s.Ready(m)
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- s.Serve(ctx, l) }()
	stop := sync.OnceValue(func() error {
		cancel()
		return <-done
	})
	r := &testServer{TB: t, Server: s, address: l.Addr().String(), stop: stop, logs: logs}
	t.Cleanup(func() {
		http.DefaultClient.CloseIdleConnections()
		if err := r.stop(); err != nil {
			t.Error(err)
		}
		if strings.Contains(logs.String(), "panic") {
			t.Error(logs)
		}
	})
	return r
}

func (r *testServer) url(path string) string { return "http://" + r.address + path }

func (r *testServer) send(method, path string, body io.Reader) (int, string) {
	r.Helper()
	request, err := http.NewRequestWithContext(r.Context(), method, r.url(path), body)
	if err != nil {
		r.Fatal(err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		r.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		r.Fatal(err)
	}
	return response.StatusCode, string(text)
}

func (r *testServer) get(path string) (int, string) {
	r.Helper()
	return r.send(http.MethodGet, path, nil)
}

func (r *testServer) post(path, body string) (int, string) {
	r.Helper()
	return r.send(http.MethodPost, path, strings.NewReader(body))
}

// postOK posts a request that must succeed, and returns the body of the reply.
func (r *testServer) postOK(path, body string) string {
	r.Helper()
	status, reply := r.post(path, body)
	if status != http.StatusOK {
		r.Fatalf("%.200s: status %d: %s", body, status, reply)
	}
	return reply
}

// dial opens a raw TCP connection to the server, and writes text to it.
func (r *testServer) dial(text string) net.Conn {
	r.Helper()
	conn, err := net.Dial("tcp", r.address)
	if err == nil {
		r.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(waitLimit))
		_, err = io.WriteString(conn, text)
	}
	if err != nil {
		r.Fatal(err)
	}
	return conn
}

func rawPost(path, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body)
}

// dataEvents returns the JSON of each server-sent event. The stream must be well formed and end in [DONE].
func dataEvents(t testing.TB, stream string) []string {
	t.Helper()
	body, ok := strings.CutSuffix(stream, "\n\ndata: [DONE]\n\n")
	if !ok {
		t.Fatalf("no [DONE] ends %q", stream)
	}
	var all []string
	for event := range strings.SplitSeq(body, "\n\n") {
		data, ok := strings.CutPrefix(event, "data: ")
		if !ok || strings.Contains(data, "\n") || !json.Valid([]byte(data)) {
			t.Fatalf("malformed event %q", event)
		}
		all = append(all, data)
	}
	return all
}

// expect checks a JSON document. Each pair is a gjson path and the JSON text expected at that path.
func expect(t testing.TB, document string, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		if got := gjson.Get(document, pair[0]).Raw; got != pair[1] {
			t.Errorf("%s is %s, want %s\nin %.2000s", pair[0], got, pair[1], document)
		}
	}
}

const waitLimit = 20 * time.Second

// eventually waits until holds returns true. what describes the condition, for the message if time runs out.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

const (
	chatPath = "/v1/chat/completions"
	textPath = "/v1/completions"
	hello    = `"messages":[{"role":"user","content":"hi"}]`
)
