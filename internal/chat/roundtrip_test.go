package chat_test

import (
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
	"lathe/internal/grammar"
)

// A reply that comes back in the next request must render as it was generated, or that request
// misses the prefix cache.
func TestRepliesRenderAsGenerated(t *testing.T) {
	eachTemplate(t, func(t *testing.T, name string, template *chat.Template) {
		format := template.Format()
		if format.Calls == reply.NoCalls {
			return
		}
		effort := ""
		if format.Calls == reply.DeepSeekV32 || format.Calls == reply.DeepSeekV4 || format.Calls == reply.Gemma {
			effort = "medium" // these do not reason by default
		}
		dropsReasoning := strings.HasPrefix(name, "smollm3") || name == "deepseek-v3" || name == "deepseek-v3.1"
		prompt := fitted(t, template, withEditTools(user("Go.")), generate, effort)
		generated := func(m chat.Message) string {
			text, ok := strings.CutPrefix(fitted(t, template, withEditTools(user("Go."), m), chat.Options{}, effort),
				prompt)
			if !ok {
				t.Fatalf("%q does not continue the prompt", text)
			}
			for _, end := range []string{"<|im_end|>\n", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>\n", "</s>",
				"<｜end▁of▁sentence｜>", "[e~[\n", "<|call|>", "<|return|>", "<turn|>\n",
				"<|tool_response>"} {
				text = strings.TrimSuffix(text, end)
			}
			return text
		}
		plan, err := reply.NewPlan(reply.Config{Format: format, Phase: format.Phase(prompt), Tools: editTools})
		if err != nil {
			t.Fatal(err)
		}
		for _, m := range []chat.Message{{Content: "Yes,\n\nindeed."}, {ToolCalls: editCalls[:1]},
			{Content: "Wait.", ToolCalls: editCalls}} {
			splitsText := format.Calls == reply.Llama || strings.HasPrefix(name, "mistral-")
			if splitsText && len(m.ToolCalls) > 1 {
				continue
			}
			if format.IsHarmony() { // a call ends the reply
				m.ToolCalls = m.ToolCalls[:min(1, len(m.ToolCalls))]
			}
			m.Role = "assistant"
			// Kimi's template keeps reasoning only while the model is calling tools.
			if format.Reasoning.Enabled() && !dropsReasoning && (format.Calls != reply.Kimi || len(m.ToolCalls) > 0) {
				m.Reasoning = "Hm,\n\nso."
			}
			got := parseReply(plan, generated(m))
			for i := range min(len(got.ToolCalls), len(m.ToolCalls)) {
				got.ToolCalls[i].ID = m.ToolCalls[i].ID // the server assigns the ids
			}
			if generated(got) != generated(m) || got.Reasoning != m.Reasoning || got.Content != m.Content ||
				len(got.ToolCalls) != len(m.ToolCalls) {
				t.Fatalf("%q was parsed as %+v", generated(m), got)
			}
			for i, call := range got.ToolCalls {
				want := m.ToolCalls[i].Arguments
				if format.Calls == reply.Gemma { // its template sorts the keys
					want = jinja.Respace(gjson.Get(want, `@pretty:{"sortKeys":true}`).Raw)
				}
				if call.Arguments != want {
					t.Errorf("%q gave the arguments %s", generated(m), call.Arguments)
				}
			}
		}

		if format.Calls == reply.Granite {
			return // the model writes the name last, and the grammar demands it first so that arguments stream
		}
		m := chat.Message{Role: "assistant", Reasoning: "Hm.",
			ToolCalls: []chat.ToolCall{{Name: "edit", Arguments: `{"text": "a", "all": false, "at": {"x": [1, 2]}}`}}}
		if format.Calls != reply.Llama && !format.IsHarmony() {
			m.ToolCalls = append(m.ToolCalls, editCalls[1])
		}
		wantAccepted(t, reply.Config{Format: format, Phase: format.Phase(prompt), Tools: editTools,
			Choice: reply.Required}, generated(m))
	})
}

func parseReply(plan *reply.Plan, text string) chat.Message {
	m, p := chat.Message{Role: "assistant"}, plan.NewParser()
	for _, e := range p.Finish(p.Add(nil, text), false) {
		switch e.Kind {
		case reply.Reasoning:
			m.Reasoning += e.Text
		case reply.Text:
			m.Content += e.Text
		case reply.CallStart:
			m.ToolCalls = append(m.ToolCalls, chat.ToolCall{Name: e.Text})
		case reply.Arguments:
			m.ToolCalls[len(m.ToolCalls)-1].Arguments += e.Text
		}
	}
	return m
}

func wantAccepted(t *testing.T, c reply.Config, text string) {
	plan, err := reply.NewPlan(c)
	if err != nil {
		t.Fatal(err)
	}
	e, err := plan.Grammar(t.Context(), grammar.Expr{})
	if err != nil {
		t.Fatal(err)
	}
	g, err := grammar.NewVocabulary(256, func(id int32) []byte { return []byte{byte(id)} }).Compile(t.Context(), e)
	if err != nil {
		t.Fatal(err)
	}
	state, ok := g.Start(), true
	for i := 0; ok && i < len(text); i++ {
		state, ok = state.Next(int32(text[i]))
	}
	if !ok || !state.Complete() {
		t.Errorf("the grammar refuses the template's own %q", text)
	}
}
