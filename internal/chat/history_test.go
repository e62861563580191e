package chat_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
)

func caller(calls ...chat.ToolCall) chat.Message {
	return chat.Message{Role: "assistant", ToolCalls: calls}
}

func numberedCall(id string, n int) chat.ToolCall {
	return chat.ToolCall{ID: id, Name: "edit", Arguments: fmt.Sprintf(`{"text": "call%d"}`, n)}
}

func TestResultsFollowTheOrderOfTheirCalls(t *testing.T) {
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		random := rand.New(rand.NewPCG(3, 4))
		for range 20 {
			inOrder, shuffled := []chat.Message{user("Go.")}, []chat.Message{user("Go.")}
			var texts []string
			for round := range 3 {
				var calls []chat.ToolCall
				var results []chat.Message
				for i := range 1 + random.IntN(5) {
					id := fmt.Sprint("id", 9-i) // some clients use the same ids in every round
					text := fmt.Sprint("result", round, i)
					calls = append(calls, numberedCall(id, i))
					results = append(results, result(id, text))
					texts = append(texts, text)
				}
				inOrder = slices.Concat(inOrder, []chat.Message{caller(calls...)}, results,
					[]chat.Message{user("More.")})
				results = append(results, user("More."))
				random.Shuffle(len(results), func(i, j int) { results[i], results[j] = results[j], results[i] })
				shuffled = slices.Concat(shuffled, []chat.Message{caller(calls...)}, results)
			}
			want := fitted(t, template, withEditTools(inOrder...), generate, "")
			wantInOrder(t, want, texts...)
			if got := fitted(t, template, withEditTools(shuffled...), generate, ""); got != want {
				t.Fatalf("got %q\nwant %q", got, want)
			}
		}
	})
}

func TestOddResultsStayWithTheirCalls(t *testing.T) {
	const messages = `{{ tools | length }}{{ tools[0].function.name if tools[0].function.name != 'edit' }}{% for m in messages %}[{{ m.content }}`
	positional := compile(t,
		messages+`{% for c in m.tool_calls or [] %}({{ c.function.arguments.values() | join }}){% endfor %}]{% endfor %}`, nil)
	byID := compile(t, messages+`{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}({{ c.id }} {{ c.function.arguments.values() | join }}){% endfor %}]{% endfor %}`, nil)
	a := numberedCall("a", 1)
	b := numberedCall("b", 2)
	c := numberedCall("c", 3)
	other := b
	other.Name = "other"
	named := func(id, name, text string) chat.Message {
		return chat.Message{Role: "tool", ToolCallID: id, Name: name, Content: text}
	}
	for name, test := range map[string]struct {
		template *chat.Template
		messages []chat.Message
		want     string
	}{
		"missing": {positional, []chat.Message{caller(a, b, c), result("b", "2")},
			"[(call1)(call2)(call3)][][2]"},
		"missing by id": {byID, []chat.Message{caller(a, b), result("b", "2")}, "[(a call1)(b call2)][2b]"},
		"repeated": {positional, []chat.Message{caller(a, b), result("a", "1"), result("a", "more"),
			result("b", "2")}, "[(call1)(call2)][1\nmore][2]"},
		"unknown id": {positional, []chat.Message{caller(a, b), result("x", "2"), result("a", "1")},
			"[(call1)(call2)][1][2]"},
		"no ids": {byID, []chat.Message{caller(a, b), result("", "1"), result("", "2")},
			"[(a call1)(b call2)][1a][2b]"},
		"one id": {positional, []chat.Message{caller(a, numberedCall("a", 2)), result("a", "1"),
			result("a", "2")}, "[(call1)(call2)][1][2]"},
		"by name": {positional, []chat.Message{caller(a, other, c), named("", "other", "2"), result("", "1"),
			named("", "edit", "0")}, "[(call1)(call2)(call3)][0][2][1]"},
		"one id, by name": {positional, []chat.Message{caller(numberedCall("b", 1), other), named("b", "other", "2"),
			named("b", "edit", "1")}, "[(call1)(call2)][1][2]"},
		"split calls": {positional, []chat.Message{caller(a), caller(b), result("b", "2"), result("a", "1")},
			"[(call1)][1][(call2)][2]"},
		"late": {positional, []chat.Message{caller(a), user("On."), caller(b), result("a", "1"),
			result("b", "2")}, "[(call1)][On.][(call2)][2][1]"},
	} {
		conversation := withEditTools(append([]chat.Message{user("Go.")}, test.messages...)...)
		if got := fitted(t, test.template, conversation, generate, ""); got != "1[Go.]"+test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}

	// Gemma's template finds a result's tool by the id, and otherwise calls it "unknown".
	unnamed := withEditTools(user("Go."), caller(chat.ToolCall{Name: "one"}, chat.ToolCall{Name: "two"}),
		result("", "1"), result("x", "2"))
	wantInOrder(t, fitted(t, loadCorpus(t).template(t, "gemma-4"), unnamed, generate, ""), "response:one", "1",
		"response:two", "2")
	byName := compile(t, `{{ tools }}{% for m in messages %}{{ m.tool_calls }}{% if m.role == 'tool' %}[{{ m.get('name') }} {{ m.content }}]{% endif %}{% endfor %}`, nil)
	wantInOrder(t, fitted(t, byName, unnamed, generate, ""), "[one 1][two 2]")
}

var wordPattern = regexp.MustCompile(`[\pL\d_]+`)

func TestArgumentsGainNothing(t *testing.T) {
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		render := func(arguments string) string {
			call := chat.ToolCall{ID: "a", Name: "edit", Arguments: arguments}
			return fitted(t, template, withEditTools(user("Go."), caller(call), result("a", "Done.")), generate, "")
		}
		for plain, forms := range map[string][]string{
			`{}`:            {``, " \n", `null`, `"null"`, `""`, `"{}"`, `[]`, `None`, `undefined`},
			`{"text": "é"}`: {` {"text":"\u00e9"} `, `"{\"text\": \"é\"}"`, `"\"{\\\"text\\\": \\\"é\\\"}\""`},
		} {
			for _, form := range forms {
				if template.Format().IsHarmony() && strings.HasPrefix(form, " {") {
					continue // an object keeps the model's own spelling
				}
				if got, want := render(form), render(plain); got != want {
					t.Errorf("%s gave %q, want %q", form, got, want)
				}
			}
		}

		empty := render(`{}`)
		for _, text := range []string{`[1, "two"]`, `42`, `"a \"b\""`, `ls -l`, `{'text': 'a'}`,
			`{"a": 1}{"a": 2}`, `{"ke`} {
			before, after, _ := strings.Cut(render(text), text)
			if got, want := wordPattern.FindAllString(before+" "+after, -1),
				wordPattern.FindAllString(empty, -1); !slices.Equal(got, want) {
				t.Errorf("%s gave %q, but no arguments give %q", text, render(text), empty)
			}
		}

		// A call that the token limit cut short comes back either as it is or in the model's own tags.
		if got := render(`{"text": "Zü`); got != render(`{"text": "Zü"}`) &&
			got != strings.Replace(render(`{"text": "Zü"}`), `Zü"}`, `Zü`, 1) {
			t.Errorf("a call that was cut short gave %q", got)
		}
	})
}

func TestAddedNullsAreLeftOut(t *testing.T) {
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		history := func(arguments string) chat.Conversation {
			return withEditTools(user("Go."), caller(chat.ToolCall{ID: "a", Name: "edit", Arguments: arguments}),
				result("a", "Done."))
		}
		render := func(arguments string) string { return fitted(t, template, history(arguments), generate, "") }
		// The parser can give null for an integer and for a parameter that is not declared, but not for a string.
		const said = `"line": null, "undeclared": null, "at": {"text": null}}`
		calls := template.Format().Calls
		unquoted := calls == reply.QwenXML || calls == reply.GLM || calls == reply.GLM45 || calls == reply.MiniMax
		if got := render(`{"text": null, ` + said); (got == render("{"+said)) != unquoted {
			t.Errorf("a null for a string gave %q", got)
		}
		if want, _ := template.Render(history("{"+said), generate); unquoted && render("{"+said) != want.Text {
			t.Errorf("got %q, want %q", render("{"+said), want.Text)
		}
	})
}

func TestEmptyFieldsGainNothing(t *testing.T) {
	invented := regexp.MustCompile(`None|null|Undefined|unknown|call-\d`)
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		usual := fitted(t, template, withEditTools(user("Go.")), generate, "")
		odd := fitted(t, template, withEditTools(
			system(""), user(""), chat.Message{Role: "assistant"}, user("Go."),
			caller(chat.ToolCall{Name: "edit"}, chat.ToolCall{Name: "edit"}), result("", ""), result("", ""),
		), generate, "")
		if len(invented.FindAllString(odd, -1)) != len(invented.FindAllString(usual, -1)) {
			t.Errorf("got %q", odd)
		}
	})
}

// shown returns the prompt, or what CheckShown says is missing from it.
func shown(t *testing.T, template *chat.Template, c chat.Conversation) (prompt string, omitted *chat.OmissionError) {
	t.Helper()
	prompt = fitted(t, template, c, generate, "")
	omitted, _ = errors.AsType[*chat.OmissionError](template.CheckShown(template.Fit(c, generate, "")))
	return prompt, omitted
}

func TestNothingIsDropped(t *testing.T) {
	const (
		loop  = `{% for m in messages %}`
		tools = `{{ tools | tojson if tools }}`
		calls = `{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}`
	)
	check := func(t *testing.T, _ string, template *chat.Template) {
		talking := caller(numberedCall("a", 1), numberedCall("b", 2))
		talking.Content = "Wait."
		messages := []chat.Message{system("Rule."), user("Go."), talking, result("a", "One."), result("b", "Two.")}
		for _, c := range []chat.Conversation{withEditTools(messages...), {Messages: messages}} {
			prompt, omitted := shown(t, template, c)
			wantInOrder(t, prompt, "Go.", "call1", "call2", "Two.")
			for _, part := range []string{"Rule.", "Wait.", "One.", "Edits."} {
				if n := strings.Count(prompt, part); omitted != nil || n != 1 && (part != "Edits." || c.Tools != nil) {
					t.Errorf("%q is %d times in %q; %v", part, n, prompt, omitted)
				}
			}
		}
	}
	eachTemplate(t, check)
	for name, source := range map[string]string{
		"no system, as in ChatGLM": loop + `{% if m.role in ['user', 'assistant'] %}{{ m.role }}: {{ m.content }}{% endif %}{% endfor %}`,
		"refuses a system":         loop + `{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}{% endfor %}`,
		"no calls":                 tools + loop + `{{ m.content }}{% endfor %}`,
		"no results":               tools + loop + `{{ m.content if m.role != 'tool' }}` + calls + `{% endfor %}`,
		"text hides calls": tools + loop + `{% if m.content %}{{ m.content }}{% else %}` +
			calls + `{% endif %}{% endfor %}`,
		"tools need a system": loop + `{% if m.role == 'system' %}` + tools +
			`{% endif %}{{ m.content }}` + calls + `{% endfor %}`,
		"system needs a last user": tools + loop + `{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}` + calls + `{% endfor %}`,
	} {
		t.Run(name, func(t *testing.T) {
			template := compile(t, source, nil)
			check(t, name, template)
			wantInOrder(t, fitted(t, template, withEditTools(user("Go.")), generate, ""), "Edits.")
		})
	}
}

func TestWhatCannotBeShownIsRefused(t *testing.T) {
	corpus := loadCorpus(t)
	documents := says("user", "Hi")
	documents.Documents = []json.RawMessage{json.RawMessage(`{"title": "A", "text": "B"}`)}
	turns := withEditTools(user("One."), chat.Message{Role: "assistant", Content: "Two."}, user("Three."))
	for _, test := range []struct {
		template     *chat.Template
		conversation chat.Conversation
		want         string
	}{
		{corpus.template(t, "qwen3"), documents, "the documents"},
		{compile(t, "{{ documents }}{{ messages }}", nil), documents, ""},
		{corpus.template(t, "gemma-4"), withEditTools(user("Go."), result("a", "Stray.")),
			"a message with the role tool"},
		{corpus.template(t, "qwen3"), withEditTools(user("Go."), result("a", "Stray.")), ""},
		{corpus.template(t, "qwen3"), withEditTools(chat.Message{Role: "user", Content: "Go.", ToolCalls: editCalls}),
			"a tool call"},
		{compile(t, "{{ tools }}{{ messages[-2:] }}", nil), turns, "a message with the role user"},
		{compile(t, "{{ tools if messages | length < 3 }}{{ messages }}", nil), turns, "the tools"},
	} {
		var got string
		if _, omitted := shown(t, test.template, test.conversation); omitted != nil {
			got = omitted.What
		}
		if got != test.want {
			t.Errorf("%v: %q is missing, want %q", test.conversation.Messages, got, test.want)
		}
	}
}

func TestContinuingAMessageDropsNoCall(t *testing.T) {
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		talking := caller(numberedCall("a", 1))
		talking.Content = "Wait."
		c, o := template.Fit(withEditTools(user("Go."), talking), chat.Options{ContinueFinalMessage: true}, "")
		prompt, err := template.Render(c, o)
		if err == nil && template.CheckShown(c, o) == nil && !strings.Contains(prompt.Text, "call1") {
			t.Errorf("the call is missing from %q", prompt.Text)
		}
	})
}

// SmolLM3's template takes these words out of the system message, where Fit describes the tools.
func TestDescribedToolsSetNoSwitch(t *testing.T) {
	template := loadCorpus(t).template(t, "smollm3")
	render := func(description string) string {
		c := says("user", "Go.")
		c.Tools = []json.RawMessage{fmt.Appendf(nil, `{"function": {"name": "f", "description": %q}}`, description)}
		return fitted(t, template, c, chat.Options{AddGenerationPrompt: true, Now: time.Unix(0, 0)}, "")
	}
	const description = "Gets /thinkers, /no_think or /system_override."
	if got, want := render(description), strings.Replace(render("PLAIN"), "PLAIN", description, 1); got != want {
		t.Errorf("got %q\nwant %q", got, want)
	}
}
