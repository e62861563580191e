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
	"sync/atomic"
	"testing"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/tidwall/gjson"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/membudget"
	"lathe/internal/server/intake"
)

func withMemoryBudget(bytes int) serverOption {
	return func(_ *Server, m *frontend.Model) {
		m.MemoryBudget = bytes
		m.MaxLen = 1 << 16
	}
}

func (r *testServer) reserved() int { return r.model.Load().Memory.ReservedBytes() }

// occupy reserves part of the budget, as other requests would.
func (r *testServer) occupy(bytes int) *membudget.Reservation {
	others := r.model.Load().Memory.NewReservation()
	if err := others.Admit(membudget.Share{Bytes: bytes}); err != nil {
		r.Fatal(err)
	}
	return others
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
	runtime.GC() // the first collection leaves a sync.Pool's contents alive
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

// repeatingEngine returns an engine that writes the same token many times, 50 in each update.
func repeatingEngine(tokens int) *scriptedEngine {
	return &scriptedEngine{script: func(engine.Request) []int32 { return slices.Repeat([]int32{'a'}, tokens) },
		tokensPerUpdate: func() int { return 50 }}
}

// readHeaders reads the status and the headers of a reply, and leaves its body unread.
func readHeaders(t *testing.T, conn net.Conn) *http.Response {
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
		{"top_logprobs", chatPath, `{"n":128,"max_tokens":500,"logprobs":true,"top_logprobs":20,` + hello + `}`,
			10, 32 << 20},
		{"echo", textPath, `{"n":128,"echo":true,"logprobs":20,` + prompt + `}`, 3, 3 << 20},
		{"one long choice", textPath, `{"prompt_logprobs":20,"prompt":"` + strings.Repeat("x", 60000) + `"}`,
			3, 24 << 20},
		{"one long event", textPath,
			`{"stream":true,"echo":true,"logprobs":20,"prompt":"` + strings.Repeat("x", 60000) + `"}`, 3, 24 << 20},
		{"tokenize", "/tokenize", `{"return_token_strs":true,"prompt":"` + strings.Repeat("hello ", 400_000) + `"}`,
			2, 13 << 20},
		{"detokenize", "/detokenize", toJSON(object{"tokens": make([]int, 2<<20)}), 2, 3 << 20},
		{"render", textPath + "/render",
			toJSON(object{"prompt": slices.Repeat([][]int{slices.Repeat([]int{200}, 60000)}, 40)}), 2, 11 << 20},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := start(t, repeatingEngine(500), withMemoryBudget(1<<30))
			before := liveBytes(t)
			var conns []net.Conn
			for range c.clients {
				conn := r.dial(rawPost(c.path, c.body))
				response := readHeaders(t, conn) //nolint:bodyclose // closing would read it all
				if response.StatusCode != http.StatusOK {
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

// stalledEngine is an engine that keeps its requests queued.
type stalledEngine struct{ scriptedEngine }

func (e *stalledEngine) Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error) {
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
	text := strings.Repeat("x", 60000)
	messages := []object{{"role": "user", "content": []object{{"type": "text", "text": text}}}}
	schema := object{"type": "object", "description": text}
	for _, c := range []struct {
		name, path    string
		body          object
		choices, each int
	}{
		{"token ids", textPath, object{"prompt": slices.Repeat([]int{200}, 60000)}, 1, 300 << 10},
		{"text", textPath, object{"prompt": text}, 1, 300 << 10},
		{"chat", chatPath, object{"max_tokens": 16, "messages": messages}, 1, 300 << 10},
		{"messages", "/v1/messages", object{"max_tokens": 16, "messages": messages}, 1, 300 << 10},
		{"responses", "/v1/responses", object{"max_output_tokens": 16, "input": text, "store": false}, 1, 300 << 10},
		{"responses to be stored", "/v1/responses", object{"max_output_tokens": 16, "input": text}, 1,
			300<<10 + len(text)},
		{"tools", "/v1/responses", object{"max_output_tokens": 16, "input": "x",
			"tools": []object{{"type": "function", "name": "f", "parameters": schema}}}, 1, 190 << 10},
		{"stop strings", textPath, object{"prompt": "x", "stop": stops}, 1, 128 << 10},
		{"choices", textPath, object{"prompt": "x", "stop": stops, "n": 128}, 128, 1500 << 10},
	} {
		t.Run(c.name, func(t *testing.T) {
			const clients = 40
			e := new(stalledEngine)
			r := start(t, e, withMemoryBudget(1<<30))
			queue := func(requests int) {
				want := int(e.live.Load()) + requests*c.choices
				for range requests {
					r.dial(rawPost(c.path, toJSON(c.body)))
				}
				eventually(t, "all are queued", func() bool { return int(e.live.Load()) == want })
			}
			queue(1) // fills the tokenizer's memo, which has a bound of its own
			reserved := r.reserved()
			before := liveBytes(t)
			queue(clients)
			held := (liveBytes(t) - before) / clients
			t.Logf("each holds %s, and has reserved %s", sizeText(held), sizeText(reserved))
			if held > c.each || held > reserved {
				t.Errorf("each may hold %s, and no more than it reserves", sizeText(c.each))
			}
			// A further choice reserves mostly for the real engine's sequence, which this engine does not allocate.
			if c.choices == 1 && reserved > held+membudget.RequestBytes {
				t.Error("each reserves for memory that it has freed")
			}
		})
	}
}

// With many alternatives, the engine's empty buffer is larger than all else that a short reply holds.
func TestQueuedChoicesReserveTheEnginesBuffers(t *testing.T) {
	const choices, alternatives = 64, 1024
	e := new(stalledEngine)
	r := start(t, e, func(_ *Server, m *frontend.Model) { m.Logprobs.Max = new(alternatives) })
	r.dial(rawPost(textPath, toJSON(object{"prompt": "x", "max_tokens": 1, "n": choices, "logprobs": alternatives})))
	eventually(t, "all are queued", func() bool { return e.live.Load() == choices })
	if held := choices * (engine.BufferBytes(alternatives) + engine.TokenBytes(alternatives)); r.reserved() < held {
		t.Errorf("the choices will hold %s, and have reserved %s", sizeText(held), sizeText(r.reserved()))
	}
}

func TestBodiesCountAgainstTheBudgetAsTheyArrive(t *testing.T) {
	const sent = 100_000
	r := start(t, engineSaying("", eos), withMemoryBudget(4<<20))
	request := rawPost(textPath, paddedPrompt(intake.LargeBody))
	conn := r.dial(request[:sent])
	eventually(t, "it is charged", func() bool { return r.reserved() >= membudget.RequestBytes+sent })
	if reserved := r.reserved(); reserved > membudget.RequestBytes+sent+uploadPiece {
		t.Errorf("%d bytes are reserved, but %d were sent", reserved, sent)
	}
	r.occupy(3<<20 - r.reserved())
	if _, err := io.WriteString(conn, request[sent:]); err != nil {
		t.Fatal(err)
	}
	if status := statusOn(t, conn); status != http.StatusTooManyRequests {
		t.Errorf("the status is %d", status)
	}
}

func TestOnlyBodiesOfMiddleSizeWaitForAParser(t *testing.T) {
	r := start(t, engineSaying("", eos), func(s *Server, _ *frontend.Model) {
		s.timeouts.PermitWait = 50 * time.Millisecond
	})
	r.intake.Parsers.TryAcquire(intake.MaxParsers)
	r.postOK(textPath, paddedPrompt(intake.SmallBody))
	r.postOK(textPath, paddedPrompt(intake.LargeBody+1))
	if status, got := r.post(textPath, paddedPrompt(intake.SmallBody+1)); status != http.StatusServiceUnavailable {
		t.Errorf("status %d: %s", status, got)
	}
	r.intake.Parsers.Release(1)
	for range 2 {
		r.postOK(textPath, paddedPrompt(intake.LargeBody))
	}
}

func TestEveryRouteWithABodyKeepsToTheBudgetAndMetricsShowIt(t *testing.T) {
	r := start(t, engineSaying("", eos), withMemoryBudget(4<<20))
	bodies := map[string]string{
		"/tokenize":                 `{"prompt":"x"}`,
		"/detokenize":               `{"tokens":[1]}`,
		textPath + "/render":        `{"prompt":"x"}`,
		chatPath + "/render":        `{` + hello + `}`,
		"/v1/messages/count_tokens": `{` + hello + `}`,
		// This client sends more than the sockets hold before it reads.
		textPath: `{"prompt":` + strings.Repeat(" ", 16<<20) + `"x"}`,
	}
	others := r.occupy(3 << 20)
	for path, body := range bodies {
		response := readHeaders(t, r.dial(rawPost(path, body)))
		response.Body.Close()
		if response.StatusCode != http.StatusTooManyRequests || response.Header.Get("Retry-After") == "" ||
			!response.Close {
			t.Errorf("%s: %s %v", path, response.Status, response.Header)
		}
	}
	eventually(t, "only the others are left", func() bool { return r.reserved() == 3<<20 })
	expectMetrics := func(lines ...string) {
		_, page := r.get("/metrics")
		page = strings.ReplaceAll(page, `engine="0",model_name="org/tiny"`, "")
		for _, line := range lines {
			if !strings.Contains(page, "\nlathe_request_memory_"+line+"\n") {
				t.Errorf("the metrics lack %s", line)
			}
		}
	}
	expectMetrics("budget_bytes{} 4.194304e+06", "reserved_bytes{} 3.145728e+06", `refusals_total{,reason="full"} 6`,
		`refusals_total{,reason="too_large"} 0`)

	others.Release()
	for path, body := range bodies {
		r.postOK(path, body)
	}
	_, got := r.post("/tokenize", `{"prompt":"`+strings.Repeat("hello ", 200_000)+`"}`)
	expect(t, got, "error.code", toJSON(apierror.CodeOverBudget))
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
	expectMetrics("reserved_bytes{} 0", `refusals_total{,reason="too_large"} 1`)
}

func TestAFullBudgetRefusesUntilMemoryIsReleased(t *testing.T) {
	const budget = 4 << 20
	e := new(stalledEngine)
	r := start(t, e, withMemoryBudget(budget))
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
		response := readHeaders(t, r.dial(rawPost(path, body)))
		text, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if response.StatusCode != http.StatusTooManyRequests || response.Header.Get("Retry-After") == "" ||
			!strings.Contains(string(text), "memory budget") {
			t.Errorf("%s: %s %v %s", path, response.Status, response.Header, text)
		}
	}
	full := r.reserved()
	queued[0].Close()
	eventually(t, "its memory is released", func() bool { return r.reserved() < full })
	queue()
}

func TestARequestThatCanNeverFitIsToldWhy(t *testing.T) {
	r := start(t, repeatingEngine(60000), withMemoryBudget(1<<20))
	for _, c := range []struct{ path, body, param, words string }{
		{textPath, `{"prompt":"x","n":128}`, "n", "for its choices"},
		{textPath, `{"prompt":"x","n":16,"logprobs":20,"max_tokens":500}`, "n", "for its replies"},
		{textPath, `{"prompt_logprobs":20,"prompt":"` + strings.Repeat("x", 9000) + `"}`, "prompt_logprobs",
			"prompt's log-probabilities"},
		{textPath, `{"n":20,"echo":true,"prompt":"` + strings.Repeat("x", 60000) + `"}`, "", "echoes"},
		{textPath, `{"prompt":"x","max_tokens":60000}`, "max_tokens", "outgrown"},
	} {
		status, got := r.post(c.path, c.body)
		e := gjson.Get(got, "error")
		message := e.Get("message").Str
		if status != http.StatusBadRequest || e.Get("code").Str != apierror.CodeOverBudget ||
			e.Get("param").Str != c.param ||
			!strings.Contains(message, c.words) || !strings.Contains(message, "1.0 MiB") {
			t.Errorf("%.60s: status %d: %.300s", c.body, status, got)
		}
	}
	// A client that keeps up with a stream holds little, however long the reply.
	dataEvents(t, r.postOK(textPath, `{"prompt":"x","max_tokens":60000,"stream":true}`))
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
}

func TestAGrowingReplyMayUseTheLastQuarter(t *testing.T) {
	r := start(t, repeatingEngine(60000), withMemoryBudget(4<<20))
	r.occupy(5 << 19)
	r.postOK(textPath, `{"prompt":"x","max_tokens":12000}`)
	if status, got := r.post(textPath, `{"prompt":"x","max_tokens":24000}`); status != http.StatusTooManyRequests {
		t.Errorf("status %d: %.300s", status, got)
	}
}

func TestAStreamsBacklogCountsAgainstTheBudget(t *testing.T) {
	e := engineSaying("a")
	r := start(t, e, withMemoryBudget(1<<20))
	response := readHeaders(t, r.dial(rawPost(textPath, `{"prompt":"x","stream":true}`)))
	defer response.Body.Close()
	backlog := e.submitted()[0].Backlog
	backlog(2 << 20)
	text, _ := io.ReadAll(response.Body)
	all := dataEvents(t, string(text))
	expect(t, all[len(all)-1], "error.code", toJSON(apierror.CodeOverBudget))
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
	backlog(-2 << 20)
	backlog(1 << 19)
	if r.reserved() != 0 {
		t.Error("a request that has ended reserved more")
	}
}

func TestChoicesShareTheirPromptsScores(t *testing.T) {
	e := engineSaying("ab", eos)
	r := start(t, e)
	const request = `"prompt":["first","second"],"echo":true,"logprobs":2`
	alone := r.postOK(textPath, `{"prompt_logprobs":2,`+request+`}`)
	whole := r.postOK(textPath, `{"n":3,"prompt_logprobs":2,`+request+`}`)
	chunks := dataEvents(t, r.postOK(textPath, `{"n":3,"stream":true,`+request+`}`))
	for i := range 6 {
		want := gjson.Get(alone, fmt.Sprint("choices.", i/3))
		expect(t, gjson.Get(whole, fmt.Sprint("choices.", i)).Raw, "prompt_logprobs", want.Get("prompt_logprobs").Raw,
			"logprobs", want.Get("logprobs").Raw)
		if _, got := joinChunks(chunks, i, "logprobs.token_logprobs"); "["+strings.Join(got,
			",")+"]" != want.Get("logprobs.token_logprobs").Raw {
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
	text := `"\/"` + `\/"` // the first is the reply encoder's placeholder
	r := start(t, repeatingEngine(500), withMemoryBudget(1<<30))
	got := r.postOK(textPath, toJSON(object{"prompt": text, "echo": true, "n": 2, "logprobs": 20, "max_tokens": 500}))
	if len(got) < 128<<10 || !gjson.Valid(got) {
		t.Fatalf("%d bytes: %.300s", len(got), got)
	}
	expect(t, got, "choices.1.text", toJSON(text+strings.Repeat("a", 500)), "choices.1.logprobs.top_logprobs.#", "508",
		"usage.completion_tokens", "1000")
	// A slash is the text that the placeholder decodes to.
	got = r.postOK(textPath, `{"prompt":"/","echo":true,"logprobs":0,"max_tokens":0,"n":2}`)
	expect(t, got, "choices.1.text", `"/"`, "choices.1.logprobs.tokens", `["<s>","/"]`)
}

// largeGrammar returns a request whose regular expression is short, but compiles to a large automaton. Each salt gets
// its own grammar, and adds nothing to the vocabulary's cache of masks, which has a bound of its own.
func largeGrammar(salt int) string {
	return toJSON(object{"prompt": "x", "cache_salt": fmt.Sprint(salt),
		"structured_outputs": object{"regex": "[ab]*a[ab]{12}"}})
}

func TestQueuedRequestsReserveForTheirGrammarsOnce(t *testing.T) {
	e := new(stalledEngine)
	r := start(t, e, withMemoryBudget(1<<30))
	var conns []net.Conn
	queue := func(salt int) (reserved int) {
		before := r.reserved()
		conns = append(conns, r.dial(rawPost(textPath, largeGrammar(salt))))
		eventually(t, "it is queued", func() bool { return int(e.live.Load()) == len(conns) })
		return r.reserved() - before
	}
	first, sharing := queue(0), queue(0)
	const others = 10
	before := liveBytes(t)
	for salt := range others {
		queue(10 + salt)
	}
	held := (liveBytes(t) - before) / others
	t.Logf("a request holds %s and reserves %s, or %s if it shares its grammar", sizeText(held), sizeText(first),
		sizeText(sharing))
	if held > first || sharing > 2*membudget.RequestBytes {
		t.Fatal("a grammar must count once")
	}

	full := r.reserved()
	conns[0].Close()
	eventually(t, "the second request keeps the grammar", func() bool { return r.reserved() == full-sharing })
	rest := r.occupy(3<<28 - r.reserved() - 2*sharing)
	if status, got := r.post(textPath, largeGrammar(1)); status != http.StatusTooManyRequests {
		t.Errorf("status %d: %.300s", status, got)
	}
	rest.Release()
	for _, conn := range conns {
		conn.Close()
	}
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })

	_, got := start(t, e, withMemoryBudget(first-1)).post(textPath, largeGrammar(0))
	expect(t, got, "error.code", toJSON(apierror.CodeOverBudget))
}

// The scheduler gives each choice a copy of a prompt with images as soon as it is queued.
func TestChoicesWithImagesReserveForTheirCopiesOfThePrompt(t *testing.T) {
	const choices, promptTokens = 128, 60000
	e := new(stalledEngine)
	r := start(t, e, withVision(t, new(atomic.Int32)), withMemoryBudget(1<<30))
	r.dial(rawPost(chatPath,
		userRequest(`"n":128,"max_tokens":1,`, textOf(strings.Repeat("x", promptTokens)), chatImage(dataURL("ONE")))))
	eventually(t, "all are queued", func() bool { return e.live.Load() == choices })
	if reserved := r.reserved(); reserved < choices*promptTokens*frontend.IDBytes {
		t.Errorf("only %s is reserved", sizeText(reserved))
	}
}

func sizeText(bytes int) string { return humanize.IBytes(uint64(bytes)) }

// Each of these bodies is 100 KB, and would decode to between 1 and 17 MB.
func TestDecodedJSONCountsAgainstTheBudget(t *testing.T) {
	values := jsonList("0", 50_000)
	r := start(t, engineSaying("", eos), withMemoryBudget(1<<20))
	for path, field := range map[string]string{
		chatPath: "messages", "/tokenize": "messages", messagesPath: "system", countPath: "system",
		responsesPath: "input", responsesPath + "/compact": "input", textPath: "bad_words", "/detokenize": "tokens",
	} {
		status, got := r.post(path, `{"`+field+`":`+values+`}`)
		if status != http.StatusBadRequest || !strings.Contains(got, "to decode its JSON values") {
			t.Errorf("%s: status %d: %.300s", path, status, got)
		}
	}
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })

	// This item takes over 4 MiB to decode, whether it is in the body or in the store.
	r = start(t, engineSaying("", eos), withMemoryBudget(16<<20))
	body := `{"input":[{"role":"user","content":"hi","pad":` + jsonList("0", 10_000) + `}]}`
	continued := `{"input":"more","previous_response_id":` + gjson.Get(r.postOK(responsesPath, body), "id").Raw + `}`
	r.postOK(responsesPath, continued)
	eventually(t, "the budget is free", func() bool { return r.reserved() == 0 })
	r.occupy(10 << 20)
	r.postOK(responsesPath, `{"input":"hi"}`)
	for _, body := range []string{body, continued} {
		if status, got := r.post(responsesPath, body); status != http.StatusTooManyRequests {
			t.Errorf("%.60s: status %d: %.300s", body, status, got)
		}
	}
}
