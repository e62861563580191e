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

// typing holds a conversation with a server that numbers its replies. It returns the requests, and what was shown.
func typing(t *testing.T, o Options, lines ...string) (requests []gjson.Result, shown string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.Method == http.MethodGet {
			fmt.Fprint(w, `{"data": [{"id": "m"}]}`)
			return
		}
		requests = append(requests, gjson.ParseBytes(body))
		if gjson.GetBytes(body, "temperature").Num > 2 {
			http.Error(w, `{"error": {"message": "too hot"}}`, http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(w, `data: {"seed": 9007199254740993, "system_fingerprint": "fp_1", `+
			`"choices": [{"delta": {"content": "%d"}, "finish_reason": "stop"}]}`+"\n\n", len(requests))
	}))
	defer server.Close()
	o.URL = server.URL
	var info strings.Builder
	c, err := newConversation(t.Context(), o, screen{answers: io.Discard, info: &info})
	if err != nil {
		t.Fatal(err)
	}
	err = c.converse(t.Context(), func(string) (text string, _ error) {
		if len(lines) == 0 {
			return "", io.EOF
		}
		text, lines = lines[0], lines[1:]
		return text, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return requests, info.String()
}

func TestCommandsEditTheConversation(t *testing.T) {
	requests, _ := typing(t, Options{System: "s"}, "/undo", "/retry", "a", "b", "/retry", "/undo", "/system t", "c",
		"/clear", "/typo", "//x", "/clear", "/system", "/etc/hosts is?", "/set temperature 3", "/retry",
		"/unset temperature", `"""one`, "", "/exit", `two"""`, "/clear", `""" x """`, "/clear",
		`/system """u`, `v"""`, "d", "/clear", `/set system """w"""`, "e", "/BYE", "never")
	var got []string
	for _, r := range requests {
		got = append(got, r.Get("messages.#.content").Raw)
	}
	want := []string{`["s","a"]`, `["s","a","1","b"]`, `["s","a","1","b"]`, `["t","a","1","c"]`, `["t","/x"]`,
		`["/etc/hosts is?"]`, `["/etc/hosts is?"]`, // the refused retry keeps the earlier reply
		`["/etc/hosts is?","6","one\n\n/exit\ntwo"]`, `[" x "]`, `["u\nv","d"]`, `["w","e"]`}
	if !slices.Equal(got, want) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestSettingsReachTheRequest(t *testing.T) {
	requests, shown := typing(t, Options{Settings: Settings{"temperature": 0.5, "top_k": 4}}, "a",
		"/set temperature 0", "/set parameter num_predict 7", "/set top-p 0.9", "/unset top_k", `/set stop "\n\n"`,
		"/set stop <b> c", "/set seed 9007199254740993", "/set min_p NaN", "/set seed 1.5", "/set model x", "/set", "b",
		"/show", "/help")
	const fields = "{temperature,top_k,top_p,min_p,max_tokens,seed,stop}"
	for i, want := range []string{`{"temperature":0.5,"top_k":4}`,
		`{"temperature":0,"top_p":0.9,"max_tokens":7,"seed":9007199254740993,"stop":["\n\n","\u003cb\u003e c"]}`} {
		if got := requests[i].Get(fields).Raw; got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	for _, want := range []string{`min_p must be a number, not "NaN"`, "seed must be a whole number",
		`no setting "model"`, "use /set NAME VALUE", ", seed 9007199254740993]", "first token", "fp_1", "/clear  "} {
		if !strings.Contains(shown, want) {
			t.Errorf("%q lacks %q", shown, want)
		}
	}
}
