package server

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/frontend"
)

// generatingRoutes has the fields of a minimal request to each route that generates. All but two render a chat.
var generatingRoutes = map[string]string{
	"/v1/completions":       `"prompt": ["a", "b"], "n": 2`,
	"/invocations":          `"prompt": "a"`,
	"/v1/chat/completions":  `"messages": [{"role": "user", "content": "a"}], "n": 2`,
	"/v1/messages":          `"messages": [{"role": "user", "content": "a"}], "max_tokens": 9`,
	"/v1/responses":         `"input": "a"`,
	"/v1/responses/compact": `"input": "a"`,
}

// topLevels returns a whole reply, or the objects in a stream that stand for the whole reply.
func topLevels(body string) (all []gjson.Result) {
	if gjson.Valid(body) {
		return []gjson.Result{gjson.Parse(body)}
	}
	for line := range strings.Lines(body) {
		event := gjson.Parse(strings.TrimPrefix(line, "data: "))
		for _, o := range []gjson.Result{event, event.Get("message"), event.Get("response")} {
			if o.Get("model").Exists() {
				all = append(all, o)
			}
		}
	}
	return all
}

func serving(fingerprint string) serverOption {
	return func(_ *Server, m *frontend.Model) {
		m.Identity = func() frontend.Identity { return frontend.Identity{Fingerprint: fingerprint} }
		m.MaxLen = 1000
	}
}

func TestEveryReplyHasItsSeedAndTheFingerprintOfItsWeights(t *testing.T) {
	e := engineSaying("Hi", eos)
	e.fingerprint = func(engine.Request) string { return "fp_old" }
	r := start(t, e, serving("fp_new"))
	for path, fields := range generatingRoutes {
		for _, more := range []string{``, `, "seed": -1`, `, "seed": -5`, `, "seed": 9007199254740993`,
			`, "stream": true, "stream_options": {"include_usage": true}`} {
			if path == "/v1/responses/compact" && strings.Contains(more, "stream") {
				continue
			}
			body := r.postOK(path, "{"+fields+more+"}")
			seed := int64(e.last().Sampling.Seed)
			if given := gjson.Get("{"+fields+more+"}", "seed"); given.Exists() && given.Int() != -1 {
				seed = given.Int()
			} else if seed < 0 || seed >= 1<<53 {
				t.Errorf("%s: JavaScript cannot hold the seed %d", path, seed)
			}
			replies := topLevels(body)
			if len(replies) == 0 {
				t.Fatalf("%s: no reply in %s", path, body)
			}
			for _, reply := range replies {
				expect(t, reply.Raw, "seed", fmt.Sprint(seed), "system_fingerprint", `"fp_old"`, "template_date", "")
			}
		}
	}
	_, models := r.get("/v1/models")
	expect(t, models, "data.0.system_fingerprint", `"fp_new"`, "data.0.commit", "null")

	created := r.postOK("/v1/responses", `{"input": "a", "seed": 3}`)
	_, stored := r.get("/v1/responses/" + gjson.Get(created, "id").Str)
	expect(t, stored, "seed", "3", "system_fingerprint", `"fp_old"`, "template_date", "")
}

func TestAReplyNeverMixesWeights(t *testing.T) {
	e := engineSaying("Hi", eos)
	e.fingerprint = func(r engine.Request) string { return fmt.Sprint("fp_", r.Sampling.Choice) }
	status, body := start(t, e).post("/v1/completions", `{"prompt": "a", "n": 2}`)
	if status != http.StatusServiceUnavailable || !strings.Contains(body, "weights were replaced") {
		t.Errorf("status %d: %s", status, body)
	}
}

func TestARequestCanPinTheTemplatesDate(t *testing.T) {
	template, err := chat.NewTemplate(`{{ strftime_now("%a %d %b %Y %H:%M:%S.%f %z") }}`+testTemplate, nil)
	if err != nil {
		t.Fatal(err)
	}
	e := engineSaying("Hi", eos)
	r := start(t, e, serving("fp"), func(_ *Server, m *frontend.Model) { m.Template = template })
	for path, fields := range generatingRoutes {
		if strings.Contains(fields, "prompt") {
			continue
		}
		ask := func(date string) (prompt, used string) {
			reply := r.postOK(path, "{"+fields+`, "template_date": `+date+"}")
			return testTokenizer(t).Decode(e.last().Prompt, false), gjson.Get(reply, "template_date").Raw
		}
		today, used := ask("null")
		if again, _ := ask(used); again != today {
			t.Errorf("%s: with %s the prompt is %q, want %q", path, used, again, today)
		}
		for date, want := range map[string][2]string{
			`"2024-02-29"`:                  {"Thu 29 Feb 2024 00:00:00", `"2024-02-29T00:00:00"`},
			`"2024-02-29T23:30:05.5-08:00"`: {"Thu 29 Feb 2024 23:30:05", `"2024-02-29T23:30:05"`},
		} {
			if prompt, used := ask(date); !strings.HasPrefix(prompt, want[0]) || used != want[1] {
				t.Errorf("%s: %s gives %s and %q", path, date, used, prompt)
			}
		}
		for _, date := range []string{`"2023-02-29"`, `""`, `"today"`, `"0001-01-01"`, `20240229`} {
			status, body := r.post(path, "{"+fields+`, "template_date": `+date+"}")
			if status != http.StatusBadRequest || !strings.Contains(body, "template_date") {
				t.Errorf("%s: %s gives status %d: %s", path, date, status, body)
			}
		}
	}
}
