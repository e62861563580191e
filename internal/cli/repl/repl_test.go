package repl

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

// scripted answers by the last message, and notes the messages of each request.
func scripted(t *testing.T) (Options, *[]string) {
	var asked []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		switch {
		case r.Header.Get("Authorization") != "Bearer key":
			w.WriteHeader(http.StatusUnauthorized)
			return
		case r.URL.Path == "/v1/models":
			fmt.Fprint(w, `{"data": [{"id": "first"}, {"id": "second"}]}`)
			return
		}
		asked = append(asked, gjson.GetBytes(body, "model").Str+gjson.GetBytes(body, "messages.#.content").Raw)
		events := []string{`{"choices": [{"delta": {"reasoning": "hm"}}]}`,
			`{"choices": [{"delta": {"content": "a\u001b"}}]}`,
			`{"choices": [{"delta": {"content": "[2Jb"}, "finish_reason": "length"}]}`,
			`{"choices": [], "usage": {"completion_tokens": 3}}`, "[DONE]"}
		switch gjson.GetBytes(body, "messages.@reverse.0.content").Str {
		case "refuse":
			http.Error(w, `{"error": {"message": "too long\u001b"}}`, http.StatusBadRequest)
			return
		case "cut":
			events = events[:2]
		case "fail":
			events = []string{`{"error": {"message": "the engine hung"}}`}
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for _, event := range events {
			fmt.Fprintf(w, "data: %s\n\n", event)
		}
	}))
	t.Cleanup(server.Close)
	return Options{URL: server.URL + "/v1/", Key: "key"}, &asked
}

func TestAPipeGetsOnlyTheAnswerAndNoEscapes(t *testing.T) {
	o, asked := scripted(t)
	o.System = "be brief"
	var answers, info strings.Builder
	if err := Run(t.Context(), o, strings.NewReader("two\nlines\r\n"), &answers, &info); err != nil {
		t.Fatal(err)
	}
	if answers.String() != "a\ufffd[2Jb\n" || !slices.Equal(*asked, []string{`first["be brief","two\nlines"]`}) {
		t.Errorf("asked %q, and printed %q", *asked, answers.String())
	}
	for _, want := range []string{"hm\n", "[3 tokens, ", " tokens/s, first token after ", "cut short"} {
		if !strings.Contains(info.String(), want) {
			t.Errorf("%q lacks %q", info.String(), want)
		}
	}
}

func TestFailuresNameTheirCause(t *testing.T) {
	o, _ := scripted(t)
	gone := httptest.NewServer(nil)
	gone.Close()
	for want, o := range map[string]Options{
		"answered 400: too long\ufffd": {URL: o.URL, Key: o.Key, Quick: "refuse"},
		"closed before the reply":      {URL: o.URL, Key: o.Key, Quick: "cut"},
		"the engine hung":              {URL: o.URL, Key: o.Key, Quick: "fail"},
		"the input is empty":           o,
		"--api-key":                    {URL: o.URL},
		"--url must look like":         {URL: "localhost:8000"},
		"`lathe serve MODEL`":          {URL: gone.URL},
	} {
		if err := Run(t.Context(), o, strings.NewReader("\n"), io.Discard, io.Discard); err == nil ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestOnlyAnsweredTurnsJoinTheHistory(t *testing.T) {
	o, asked := scripted(t)
	o.Model = "second"
	client, err := connect(t.Context(), o)
	if err != nil {
		t.Fatal(err)
	}
	typed := []string{"refuse", " ", "cut", "fail", "last"}
	c := conversation{client: client, screen: screen{answers: io.Discard, info: io.Discard}}
	err = c.converse(t.Context(), func(string) (text string, _ error) {
		if len(typed) == 0 {
			return "", io.EOF
		}
		text, typed = typed[0], typed[1:]
		return text, nil
	})
	if err != nil || len(*asked) != 4 || (*asked)[3] != `second["cut","a\u001b","last"]` {
		t.Errorf("asked %q (%v)", *asked, err)
	}
}
