package server

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/engine"
)

func budgeted(bytes int) func(*Server, *Model) {
	return func(_ *Server, m *Model) { m.MemoryBudget, m.MaxLen = bytes, 1<<16 }
}

func (r *rig) reserved() int {
	b := r.model.Load().memory
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reserved
}

// liveBytes returns the heap and the stacks that survive a collection. It first waits for handlers to block, because
// what they allocate during a collection would count.
func liveBytes(t *testing.T) int {
	var stats runtime.MemStats
	eventually(t, "the server is still", func() bool {
		last := stats.Mallocs
		time.Sleep(50 * time.Millisecond)
		runtime.ReadMemStats(&stats)
		return stats.Mallocs-last < 100
	})
	runtime.GC()
	runtime.GC() // the first leaves what is in a sync.Pool
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

func endless(tokens int) *scripted {
	return &scripted{say: func(engine.Request) []int32 { return slices.Repeat([]int32{'a'}, tokens) }, cut: func() int { return 50 }}
}

// head reads the status and the headers of a reply, and leaves its body unread.
func head(t *testing.T, conn net.Conn) *http.Response {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		t.Fatal(err)
	}
	return response
}

// The first of these replies is over 100 MB of JSON, and the second over 50 MB.
func TestUnreadRepliesHoldNoMoreThanTheyReserve(t *testing.T) {
	prompt := `"prompt":"` + strings.Repeat("x", 770) + `"`
	for _, c := range []struct {
		name, path, body string
		clients, each    int
	}{
		{"prompt_logprobs", textPath, `{"n":128,"prompt_logprobs":20,` + prompt + `}`, 30, 3 << 20},
		{"top_logprobs", chatPath, `{"n":128,"max_tokens":500,"logprobs":true,"top_logprobs":20,` + hello + `}`, 10, 32 << 20},
		{"echo", textPath, `{"n":128,"echo":true,"logprobs":20,` + prompt + `}`, 3, 3 << 20},
		{"one long choice", textPath, `{"prompt_logprobs":20,"prompt":"` + strings.Repeat("x", 60000) + `"}`, 3, 24 << 20},
		{"one long event", textPath, `{"stream":true,"echo":true,"logprobs":20,"prompt":"` + strings.Repeat("x", 60000) + `"}`, 3, 24 << 20},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := start(t, endless(500), budgeted(1<<30))
			before := liveBytes(t)
			var conns []net.Conn
			for range c.clients {
				conn := r.dial(rawPost(c.path, c.body))
				if response := head(t, conn); response.StatusCode != http.StatusOK { //nolint:bodyclose // closing would read it all
					t.Fatal(response.Status)
				}
				conns = append(conns, conn)
			}
			held := liveBytes(t) - before
			t.Logf("%d clients hold %s, and have reserved %s", c.clients, sizeText(held), sizeText(r.reserved()))
			if held > c.clients*c.each || r.reserved() > c.clients*c.each || held > r.reserved() {
				t.Errorf("each may hold %s, and no more than it reserves", sizeText(c.each))
			}
			for _, conn := range conns {
				conn.Close()
			}
			eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
		})
	}
}

// stalled is an engine that keeps its requests queued.
type stalled struct{ scripted }

func (e *stalled) Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error) {
	e.live.Add(1)
	return func(yield func(engine.Update, error) bool) {
		<-ctx.Done()
		runtime.KeepAlive(r)
		yield(engine.Update{}, ctx.Err())
	}, nil
}

func TestQueuedRequestsHoldNoMoreThanTheyReserve(t *testing.T) {
	stops := make([]string, maxStops)
	for i := range stops {
		stops[i] = fmt.Sprintf("%1024d", i)
	}
	for _, c := range []struct {
		name, body    string
		choices, each int
	}{
		{"long prompts", toJSON(object{"prompt": slices.Repeat([]int{1}, 60000)}), 1, 300 << 10},
		{"stop strings", toJSON(object{"prompt": "x", "stop": stops}), 1, 128 << 10},
		{"choices", toJSON(object{"prompt": "x", "stop": stops, "n": 128}), 128, 1500 << 10},
	} {
		t.Run(c.name, func(t *testing.T) {
			const clients = 40
			e := new(stalled)
			r := start(t, e, budgeted(1<<30))
			before := liveBytes(t)
			for range clients {
				r.dial(rawPost(textPath, c.body))
			}
			eventually(t, "all are queued", func() bool { return int(e.live.Load()) == clients*c.choices })
			held := liveBytes(t) - before
			t.Logf("each holds %s, and has reserved %s", sizeText(held/clients), sizeText(r.reserved()/clients))
			if held > clients*c.each || held > r.reserved() {
				t.Errorf("each may hold %s, and no more than it reserves", sizeText(c.each))
			}
		})
	}
}

func TestAFullBudgetRefusesUntilMemoryIsReleased(t *testing.T) {
	const budget = 4 << 20
	e := new(stalled)
	r := start(t, e, budgeted(budget))
	body := `{"max_tokens":9,"messages":[{"role":"user","content":"` + strings.Repeat("x", 60000) + `"}]}`
	var queued []net.Conn
	queue := func() {
		queued = append(queued, r.dial(rawPost(chatPath, body)))
		eventually(t, "it is queued", func() bool { return int(e.live.Load()) == len(queued) })
	}
	queue()
	for each := r.reserved(); r.reserved()+each <= budget*3/4; {
		queue()
	}
	for _, path := range []string{chatPath, "/v1/messages"} {
		response := head(t, r.dial(rawPost(path, body)))
		text, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if response.StatusCode != http.StatusTooManyRequests || response.Header.Get("Retry-After") == "" || !strings.Contains(string(text), "memory budget") {
			t.Errorf("%s: %s %v %s", path, response.Status, response.Header, text)
		}
	}
	full := r.reserved()
	queued[0].Close()
	eventually(t, "its memory is released", func() bool { return r.reserved() < full })
	queue()
}

func TestARequestThatCanNeverFitIsToldWhy(t *testing.T) {
	r := start(t, endless(60000), budgeted(1<<20))
	for _, c := range []struct{ path, body, param, words string }{
		{textPath, `{"prompt":"x","n":128}`, "n", "for its choices"},
		{textPath, `{"prompt":"x","n":16,"logprobs":20,"max_tokens":500}`, "n", "for its replies"},
		{textPath, `{"prompt_logprobs":20,"prompt":"` + strings.Repeat("x", 9000) + `"}`, "prompt_logprobs", "prompt's log-probabilities"},
		{textPath, `{"n":20,"echo":true,"prompt":"` + strings.Repeat("x", 60000) + `"}`, "", "echoes"},
		{textPath, `{"prompt":"x","max_tokens":60000}`, "max_tokens", "outgrown"},
	} {
		status, got := r.post(c.path, c.body)
		e := gjson.Get(got, "error")
		message := e.Get("message").Str
		if status != http.StatusBadRequest || e.Get("code").Str != codeOverBudget || e.Get("param").Str != c.param ||
			!strings.Contains(message, c.words) || !strings.Contains(message, "1.0 MiB") {
			t.Errorf("%.60s: status %d: %.300s", c.body, status, got)
		}
	}
	// A client that keeps up with a stream holds little, however long the reply.
	events(t, r.ok(textPath, `{"prompt":"x","max_tokens":60000,"stream":true}`))
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
}

func TestAGrowingReplyMayUseTheLastQuarter(t *testing.T) {
	r := start(t, endless(60000), budgeted(4<<20))
	others, err := r.model.Load().memory.admit(footprint{body: share{bytes: 5 << 19}})
	if err != nil {
		t.Fatal(err)
	}
	defer others.release()
	r.ok(textPath, `{"prompt":"x","max_tokens":12000}`)
	if status, got := r.post(textPath, `{"prompt":"x","max_tokens":24000}`); status != http.StatusTooManyRequests {
		t.Errorf("status %d: %.300s", status, got)
	}
}

func TestAStreamsBacklogCountsAgainstTheBudget(t *testing.T) {
	e := saying("a")
	r := start(t, e, budgeted(1<<20))
	response := head(t, r.dial(rawPost(textPath, `{"prompt":"x","stream":true}`)))
	defer response.Body.Close()
	backlog := e.submitted()[0].Backlog
	backlog(2 << 20)
	text, _ := io.ReadAll(response.Body)
	all := events(t, string(text))
	expect(t, all[len(all)-1], "error.code", toJSON(codeOverBudget))
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
	backlog(-2 << 20)
	backlog(1 << 19)
	if r.reserved() != 0 {
		t.Error("a request that has ended reserved more")
	}
}

func TestChoicesShareTheirPromptsScores(t *testing.T) {
	e := saying("ab", eos)
	r := start(t, e)
	const request = `"prompt":["first","second"],"echo":true,"logprobs":2`
	alone := r.ok(textPath, `{"prompt_logprobs":2,`+request+`}`)
	whole := r.ok(textPath, `{"n":3,"prompt_logprobs":2,`+request+`}`)
	chunks := events(t, r.ok(textPath, `{"n":3,"stream":true,`+request+`}`))
	for i := range 6 {
		want := gjson.Get(alone, fmt.Sprint("choices.", i/3))
		expect(t, gjson.Get(whole, fmt.Sprint("choices.", i)).Raw, "prompt_logprobs", want.Get("prompt_logprobs").Raw, "logprobs", want.Get("logprobs").Raw)
		if _, got := join(chunks, i, "logprobs.token_logprobs"); "["+strings.Join(got, ",")+"]" != want.Get("logprobs.token_logprobs").Raw {
			t.Errorf("choice %d streamed %v", i, got)
		}
	}
	for _, request := range e.submitted() {
		if request.ScorePrompt != (request.Sampling.Choice == 0) {
			t.Errorf("choice %d has ScorePrompt %t", request.Sampling.Choice, request.ScorePrompt)
		}
	}
}

func TestALongReplyIsWholeJSONWhateverItsText(t *testing.T) {
	text := string(lazyMark) + `\/"`
	r := start(t, endless(500), budgeted(1<<30))
	got := r.ok(textPath, toJSON(object{"prompt": text, "echo": true, "n": 2, "logprobs": 20, "max_tokens": 500}))
	if len(got) < 2*flushBytes || !gjson.Valid(got) {
		t.Fatalf("%d bytes: %.300s", len(got), got)
	}
	expect(t, got, "choices.1.text", toJSON(text+strings.Repeat("a", 500)), "choices.1.logprobs.top_logprobs.#", "508", "usage.completion_tokens", "1000")
	// A slash is the text that the placeholder decodes to.
	got = r.ok(textPath, `{"prompt":"/","echo":true,"logprobs":0,"max_tokens":0,"n":2}`)
	expect(t, got, "choices.1.text", `"/"`, "choices.1.logprobs.tokens", `["<s>","/"]`)
}
