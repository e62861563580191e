package server

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/intake"
)

// expectError checks the status, the error object, and that its message has the given words.
func expectError(t testing.TB, status int, body string, wantStatus int, param, words string) {
	t.Helper()
	e := gjson.Get(body, "error")
	if status != wantStatus || e.Get("param").Str != param || !strings.Contains(e.Get("message").Str, words) ||
		e.Get("type").Str == "" || !e.Get("code").Exists() || !gjson.Valid(body) {
		t.Errorf("got %d %.500s\nwant %d, param %q, saying %q", status, body, wantStatus, param, words)
	}
}

func jsonList(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }

func TestBadSharedFields(t *testing.T) {
	e := engineSaying("", eos)
	r := start(t, e)
	for _, c := range []struct{ fields, param, words string }{
		{`"temperature":"hot"`, "temperature", "a number, not string"},
		{`"temperature":2.5`, "temperature", "between 0 and 2"},
		{`"temperature":1e999`, "temperature", "a number"},
		{`"top_p":1.1`, "top_p", "between"},
		{`"top_k":-2`, "top_k", "between"},
		{`"top_k":1.5`, "top_k", "an integer"},
		{`"n":"2"`, "n", "an integer"},
		{`"seed":9007199254740993.0`, "seed", "an integer"},
		{`"min_p":-1`, "min_p", "between"},
		{`"repetition_penalty":0`, "repetition_penalty", "between"},
		{`"frequency_penalty":3`, "frequency_penalty", "between"},
		{`"presence_penalty":-3`, "presence_penalty", "between"},
		{`"n":0`, "n", "between"},
		{`"n":129`, "n", "between"},
		{`"seed":9223372036854775808`, "seed", "an integer"},
		{`"max_tokens":0`, "max_tokens", "at least 1"},
		{`"max_completion_tokens":-1,"echo":true`, "max_completion_tokens", "at least 1"},
		{`"max_tokens":199`, "max_tokens", "maximum context length is 200"},
		{`"max_tokens":9223372036854775807`, "max_tokens", "maximum context length"},
		{`"min_tokens":5,"max_tokens":4`, "min_tokens", "limit of 4"},
		{`"min_tokens":1,"allowed_token_ids":[257]`, "min_tokens", "cannot be met"},
		{`"logit_bias":{"300":1}`, "logit_bias", "0 to 299"},
		{`"logit_bias":{"cat":1}`, "logit_bias", "token ids"},
		{`"allowed_token_ids":[]`, "allowed_token_ids", "empty"},
		{`"allowed_token_ids":[-1]`, "allowed_token_ids", "0 to 299"},
		{`"stop_token_ids":[1,null]`, "stop_token_ids", "null"},
		{`"stop_token_ids":[4294967296]`, "stop_token_ids", "token ids"},
		{`"stop":7`, "stop", "a string or an array of strings"},
		{`"stop":["a",""]`, "stop", "1 to 1024"},
		{`"stop":"` + strings.Repeat("a", maxStopBytes+1) + `"`, "stop", "1 to 1024"},
		{`"stop":` + jsonList(`"a"`, maxStops+1), "stop", "at most 64"},
		{`"cache_salt":"` + strings.Repeat("a", maxSaltBytes+1) + `"`, "cache_salt", "at most"},
		{`"stream_options":{"include_usage":1}`, "stream_options.include_usage", "true or false"},
		{`"prompt_logprobs":21`, "prompt_logprobs", "between"},
		{`"prompt_logprobs":1`, "prompt_logprobs", "streamed"},
		{`"response_format":{"type":"xml"}`, "response_format.type", "must be text"},
		{`"response_format":{"type":"json_schema","json_schema":{"name":"a"}}`, "response_format.json_schema.schema",
			"a JSON schema"},
		{`"response_format":{"type":"json_schema","json_schema":{"schema":{"type":"array","unevaluatedItems":false}}}`,
			"response_format.json_schema.schema", "unevaluatedItems"},
		{`"response_format":{"type":"json_object"},"guided_regex":"a"`, "guided_regex",
			"combined with response_format"},
		{`"structured_outputs":{"regex":"("}`, "structured_outputs.regex", "cannot be enforced"},
		{`"structured_outputs":{"grammar":"root ::= lost"}`, "structured_outputs.grammar", "lost"},
		{`"structured_outputs":{"json":"{"}`, "structured_outputs.json", "cannot be enforced"},
		{`"structured_outputs":{"json":false}`, "structured_outputs.json", "cannot be enforced"},
		{`"structured_outputs":{"choice":[]}`, "structured_outputs.choice", "1 to"},
		{`"structured_outputs":{"json":{},"whitespace_pattern":""}`, "structured_outputs.whitespace_pattern",
			"not supported"},
		{`"bad_words":[" "]`, "bad_words", "1 to 256"},
		{`"bad_words":` + jsonList(`"a"`, maxBadWords+1), "bad_words", "at most 256"},
		{`"request_id":"a\r\nb"`, "request_id", "printable"},
		{`"truncation_side":"up"`, "truncation_side", "left or right"},
		{`"best_\u006ff":2`, "best_of", "not supported"},
		{`"Best_Of":2`, "Best_Of", "not supported"},
		{`"suffix":" "`, "suffix", "not supported"},
		{`"use_beam_search":true`, "use_beam_search", "not supported"},
		{`"truncate_prompt_tokens":0`, "truncate_prompt_tokens", "at least 1"},
		{`"x":` + strings.Repeat("[", maxDepth) + strings.Repeat("]", maxDepth), "", "levels deep"},
		{`"x":"` + "\xff" + `"`, "", "UTF-8"},
		{`"x":`, "", "not valid JSON"},
		{`"x":1}{"y":2`, "", "not valid JSON"},
	} {
		for path, input := range map[string]string{chatPath: hello, textPath: `"prompt":"x"`} {
			status, body := r.post(path, `{"stream":true,`+input+`,`+c.fields+`}`)
			expectError(t, status, body, http.StatusBadRequest, c.param, c.words)
		}
	}
	if n := len(e.submitted()); n > 0 {
		t.Errorf("%d bad requests reached the engine", n)
	}
}

func TestBadRequests(t *testing.T) {
	e := engineSaying("", eos)
	r := start(t, e)
	message := func(fields string) string { return `{"messages":[{"role":"user","content":""},{` + fields + `}]}` }
	for _, c := range []struct {
		path, body, param, words string
		status                   int
	}{
		{path: textPath, body: ``, words: "JSON object"},
		{path: textPath, body: `null`, words: "JSON object"},
		{path: textPath, body: `{}`, param: "prompt", words: "required"},
		{path: textPath, body: `{"prompt":[ ]}`, param: "prompt", words: "required"},
		{path: textPath, body: `{"prompt":[[1],[]]}`, param: "prompt", words: "at least one token"},
		{path: textPath, body: `{"prompt":"","add_special_tokens":false}`, param: "prompt",
			words: "at least one token"},
		{path: textPath, body: `{"prompt":["a",null]}`, param: "prompt", words: "null"},
		{path: textPath, body: `{"prompt":["a",1]}`, param: "prompt", words: "an array of either"},
		{path: textPath, body: `{"prompt":{}}`, param: "prompt", words: "an array of either"},
		{path: textPath, body: `{"prompt":[[1],[300]]}`, param: "prompt", words: "0 to 299"},
		{path: textPath, body: `{"prompt":` + jsonList("1", testMaxLen) + `}`, param: "prompt", words: "has 200"},
		{path: textPath, body: `{"prompt":"` + strings.Repeat("x", 4<<20) + `"}`, param: "prompt",
			words: "more than 200"},
		{path: textPath, body: `{"n":128,"prompt":` + jsonList(`"a"`, 9) + `}`, param: "prompt", words: "1024 choices"},
		{path: textPath, body: `{"n":128,"prompt_logprobs":20,"prompt":` + jsonList(jsonList("1", 199), 8) + `}`,
			param: "prompt", words: "too long to score"},
		{path: textPath, body: `{"prompt":"x","logprob_token_ids":[1]}`, param: "logprob_token_ids", words: "needs"},
		{path: textPath, body: `{"prompt":"x","logprobs":0,"logprob_token_ids":[99999]}`, param: "logprob_token_ids"},
		{path: textPath, body: `{"prompt":"x","logprobs":0,"logprob_token_ids":` + jsonList("1", 257) + `}`,
			param: "logprob_token_ids", words: "at most 256"},
		{path: textPath, body: `{"prompt":"x","logprobs":0,"logprob_token_ids":[1],"echo":true,"max_tokens":0}`,
			param: "logprob_token_ids", words: "max_tokens"},
		{path: textPath, body: `{"prompt":[1,2,3],"prompt_logprob_start":1}`, param: "prompt_logprob_start",
			words: "needs prompt_logprobs"},
		{path: textPath, body: `{"prompt":[1,2,3],"prompt_logprobs":0,"prompt_logprob_start":2}`,
			param: "prompt_logprob_start", words: "less than 2"},
		{path: textPath, body: `{"prompt":"x","logprobs":21}`, param: "logprobs", words: "between 0 and 20"},
		{path: textPath, body: `{"prompt":"x","model":"gpt"}`, param: "model", words: "org/tiny", status: 404},
		{path: chatPath, body: `{"messages":[]}`, param: "messages", words: "at least one"},
		{path: chatPath, body: `{"messages":"hi"}`, param: "messages", words: "an array"},
		{path: chatPath, body: `{"messages":` + jsonList("0", wire.ChatBody.MaxValues) + `}`, words: "JSON values"},
		{path: chatPath, body: message(`"content":"a"`), param: "messages[1].role", words: "must be system"},
		{path: chatPath, body: message(`"role":"user","text":"a"`), param: "messages[1].content", words: "required"},
		{path: chatPath, body: message(`"role":"developer","content":null`), param: "messages[1].content",
			words: "required"},
		{path: chatPath, body: message(`"role":"user","content":["a",1]`), param: "messages.content",
			words: "content parts, not number"},
		{path: textPath, body: `{"prompt":[1,"a"]}`, param: "prompt", words: "either, not an array with this string"},
		{path: chatPath, body: message(`"role":"user","content":5`), param: "messages.content", words: "content parts"},
		{path: chatPath, body: message(`"role":"user","content":[{"type":"text","text":5}]`),
			param: "messages.content.text", words: "a string"},
		{path: chatPath, body: message(`"role":"user","content":[{"type":"text"}]`), param: "messages[1].content",
			words: "without text"},
		{path: chatPath, body: message(`"role":"user","content":[{"type":"image_url"}]`), param: "messages[1].content",
			words: "image_url"},
		{path: chatPath, body: message(`"role":"assistant","tool_calls":[{}]`),
			param: "messages[1].tool_calls[0].function.name"},
		{path: chatPath, body: message(`"role":"assistant","function_call":{"arguments":"{}"}`),
			param: "messages[1].function_call.name"},
		{path: chatPath, body: message(`"role":"user","content":"raise"`), param: "messages", words: "no good"},
		{path: chatPath, body: message(`"role":"user","content":"` + strings.Repeat("x", 300) + `"`), param: "messages",
			words: "maximum context"},
		{path: chatPath, body: `{"tools":[null],` + hello + `}`, param: "tools[0].function.name"},
		{path: chatPath, body: `{"tools":[{"type":"custom"}],` + hello + `}`, param: "tools[0].custom.name"},
		{path: chatPath, body: `{"tools":[{"type":"web_search"}],` + hello + `}`, param: "tools[0].type"},
		{path: chatPath, body: `{"tools":[{"defer_loading":true,"function":{"name":"f"}}],` + hello + `}`,
			param: "tools", words: "without defer_loading"},
		{path: chatPath, body: `{"functions":[{}],` + hello + `}`, param: "functions[0].name"},
		{path: chatPath, body: `{"functions":[{"name":"f"}],"tools":[{"function":{"name":"g"}}],` + hello + `}`,
			param: "functions", words: "combined"},
		{path: chatPath, body: `{"function_call":{"name":"f"},` + hello + `}`, param: "function_call",
			words: "no functions"},
		{path: chatPath, body: message(`"role":"user","content":"a","task":"title"`), param: "messages[1].task"},
		{path: chatPath, body: message(`"role":"assistant","audio":{"id":"a"}`), param: "messages[1].audio"},
		{path: chatPath, body: message(`"role":"user","content":[` + pdfFile + `]`), param: "messages[1].content",
			words: "PDFs are not read"},
		{path: textPath, body: `{"prompt":"x","thinking_token_budget":5}`, param: "thinking_token_budget",
			words: "not supported"},
		{path: chatPath, body: `{"tool_choice":"required",` + hello + `}`, param: "tool_choice", words: "no tools"},
		{path: chatPath, body: `{"tool_choice":"some",` + hello + `}`, param: "tool_choice", words: "must be auto"},
		{path: chatPath, body: `{"tool_choice":{"function":{"name":"g"}},"tools":[{"function":{"name":"f"}}],` + hello + `}`, param: "tool_choice", words: "not among"},
		{path: chatPath,
			body:  `{"tools":` + jsonList(`{"function":{"name":"f"}}`, frontend.MaxTools+1) + `,` + hello + `}`,
			param: "tools", words: "at most"},
		{path: chatPath, body: `{"thinking_token_budget":-2,` + hello + `}`, param: "thinking_token_budget"},
		{path: chatPath, body: `{"include_reasoning":false,"logprobs":true,` + hello + `}`, param: "include_reasoning"},
		{path: chatPath, body: `{"documents":[null],` + hello + `}`, param: "documents[0]"},
		{path: chatPath, body: `{"top_logprobs":1,` + hello + `}`, param: "top_logprobs", words: "needs logprobs"},
		{path: chatPath, body: `{"reasoning_effort":"lots",` + hello + `}`, param: "reasoning_effort"},
		{path: chatPath, body: `{"continue_final_message":true,"add_generation_prompt":true,` + hello + `}`,
			param: "continue_final_message"},
		{path: "/tokenize", body: `{}`, param: "prompt", words: "or messages"},
		{path: "/detokenize", body: `{}`, param: "tokens", words: "required"},
		{path: "/detokenize", body: `{"tokens":[300]}`, param: "tokens", words: "0 to 299"},
		{path: "/v1/embeddings", body: `{}`, words: "no route", status: 404},
		{path: "/health", body: `{}`, words: "takes GET", status: 405},
	} {
		status, body := r.post(c.path, c.body)
		expectError(t, status, body, cmp.Or(c.status, http.StatusBadRequest), c.param, c.words)
	}
	status, body := r.get(chatPath)
	expectError(t, status, body, http.StatusMethodNotAllowed, "", "takes POST")
	status, body = r.get("/v1/models/gpt")
	expectError(t, status, body, http.StatusNotFound, "model", "does not exist")
	if n := len(e.submitted()); n > 0 {
		t.Errorf("%d bad requests reached the engine", n)
	}

	status, body = start(t, e, func(_ *Server, m *frontend.Model) { m.Template = nil }).post(chatPath, "{"+hello+"}")
	expectError(t, status, body, http.StatusBadRequest, "messages", "no chat template")
}

func TestBracketsInStringsDoNotNest(t *testing.T) {
	start(t, engineSaying("", eos)).postOK(textPath,
		toJSON(object{"prompt": "x", "a": `\`, "b": `"` + strings.Repeat("[", 2*maxDepth)}))
}

func TestOversizedBody(t *testing.T) {
	r := start(t, engineSaying("", eos))
	// A declared size is refused before any of the body is sent.
	conn := r.dial(fmt.Sprintf("POST %s HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n", textPath,
		intake.MaxBodyBytes+1))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	expectError(t, response.StatusCode, string(body), http.StatusRequestEntityTooLarge, "", "32 MiB")

	undeclared := io.MultiReader(strings.NewReader(strings.Repeat(" ", intake.MaxBodyBytes+1)))
	status, text := r.send(http.MethodPost, textPath, undeclared)
	expectError(t, status, text, http.StatusRequestEntityTooLarge, "", "32 MiB")
	if r.uploaded() != 0 {
		t.Error("the refused body still counts against the budget")
	}
}

func TestPromptsStayOutOfLogs(t *testing.T) {
	e := engineSaying("", eos)
	e.refuse = func(engine.Request) error { return io.ErrUnexpectedEOF }
	r := start(t, e)
	r.post(textPath, `{"prompt":"secret"}`)
	r.post(textPath, `{"prompt":"x","model":"secret"}`)
	r.post(chatPath, `{"messages":[{"role":"secret"}]}`)
	r.post("/secret", `secret`)
	if logs := r.logs.String(); strings.Contains(logs, "secret") || strings.Count(logs, "\n") < 7 {
		t.Errorf("logged:\n%s", logs)
	}
}

// FuzzRequests holds every body to a well-formed reply or refusal.
func FuzzRequests(f *testing.F) {
	f.Add(`{"prompt":[[1,2],[3]],"n":2,"echo":true,"logprobs":2,"stop":["a"],"logit_bias":{"1":1},"max_tokens":0}`)
	f.Add(`{"prompt":["é<s>"],"stream":true,"echo":true,"logprobs":0,"stop_token_ids":[97],"suffix":""}`)
	f.Add(`{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]}],"tools":[{"function":{"name":"f"}}],"tokens":[1]}`)
	s := New(slog.New(slog.DiscardHandler), Options{})
	m := testModel(f, nil)
	f.Fuzz(func(t *testing.T, body string) {
		m.Engine = engineSaying(strings.Repeat("aé", testMaxLen))
		s.Ready(m)
		for _, path := range []string{textPath, chatPath, "/tokenize", "/detokenize"} {
			w := httptest.NewRecorder()
			s.ServeHTTP(w, httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)))
			reply := w.Body.String()
			if strings.HasPrefix(reply, "data: ") {
				reply = "[" + strings.Join(dataEvents(t, reply), ",") + "]"
			}
			if !slices.Contains([]int{200, 400, 404}, w.Code) || !gjson.Valid(reply) ||
				gjson.Get(reply, "error").Exists() != (w.Code != 200) {
				t.Errorf("%s: %d %s", path, w.Code, reply)
			}
		}
	})
}
