package reply_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
)

func TestNames(t *testing.T) {
	for _, calls := range []reply.CallFormat{reply.Hermes, reply.QwenXML, reply.GLM, reply.Llama, reply.Granite,
		reply.Mistral} {
		if got, err := (reply.Format{}).WithToolCallParser(calls.String()); got.Calls != calls || err != nil {
			t.Errorf("%v gave %v, %v", calls, got, err)
		}
	}
	detected := reply.Format{Calls: reply.MistralList}
	if got, _ := detected.WithToolCallParser("mistral"); got.Calls != reply.MistralList {
		t.Error("naming the parser lost the form that the template has")
	}
	if _, err := (reply.Format{}).WithToolCallParser("pythonic"); !strings.Contains(fmt.Sprint(err), "qwen3_coder") {
		t.Errorf("got %v, want the known names", err)
	}
	for name, want := range map[string]reply.ReasoningFormat{"glm45": reply.ThinkTags, "mistral": reply.MistralThink} {
		if got, err := (reply.Format{}).WithReasoningParser(name); got.Reasoning != want || err != nil {
			t.Errorf("%s gave %v, %v", name, got, err)
		}
	}
	if _, err := (reply.Format{}).WithReasoningParser("granite"); !strings.Contains(fmt.Sprint(err), "qwen3") {
		t.Errorf("got %v, want the known names", err)
	}
}

func TestMarkersCoverACall(t *testing.T) {
	text := "<think></think>" + glmCall("f", "k", "v")
	for _, marker := range glm.Format.Markers() {
		text = strings.ReplaceAll(text, marker, "")
	}
	if text != "fkv" || !slices.Contains(llama.Format.Markers(), "<|python_tag|>") {
		t.Errorf("left %q; Llama has %q", text, llama.Format.Markers())
	}
}

func TestPhase(t *testing.T) {
	for prompt, want := range map[string]reply.Phase{
		"assistant\n<think>\n":                 reply.Thinking,
		"assistant\n<think>\n\n</think>\n\n":   reply.Answering,
		"user\n<think><|im_end|>\nassistant\n": reply.Undecided,
	} {
		if got := hermes.Format.Phase(prompt); got != want || (reply.Format{}).Phase(prompt) != reply.Answering {
			t.Errorf("%q gave %v, want %v", prompt, got, want)
		}
	}
}

func TestConstrains(t *testing.T) {
	for i, e := range []struct {
		change func(*reply.Config)
		want   bool
	}{
		{func(*reply.Config) {}, false},
		{func(c *reply.Config) {
			c.Tools = nil
			c.Choice = reply.None
			c.SingleCall = true
		}, false},
		{structured, true},
		{func(c *reply.Config) { c.Choice = reply.None }, true},
		{func(c *reply.Config) { c.Choice, c.Format.Calls = reply.Required, reply.NoCalls }, true},
		{func(c *reply.Config) { c.SingleCall = true }, true},
		{func(c *reply.Config) { c.AllowedTools = []string{"f"} }, true},
		{func(c *reply.Config) { c.Tools = []json.RawMessage{tool("f", `, "strict": true`)} }, true},
	} {
		if got := newPlan(t, with(hermes, e.change)).Constrains(); got != e.want {
			t.Errorf("case %d gave %v", i, got)
		}
	}
}

func TestPlanRefuses(t *testing.T) {
	for want, c := range map[string]reply.Config{
		"cannot hold [":           {Format: mistral.Format, Tools: []json.RawMessage{tool("a[0]", "")}},
		"has no tools":            {Choice: reply.Required},
		`names "g"`:               {Tools: tools, AllowedTools: []string{"g"}},
		"tools[0]: a tool must":   {Tools: []json.RawMessage{json.RawMessage("[]")}},
		"tools[1]: function.name": {Tools: []json.RawMessage{tools[0], tool("a>b", "")}},
	} {
		if _, err := reply.NewPlan(c); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestReasoningEnds(t *testing.T) {
	for text, c := range map[string]reply.Config{
		"[/THINK]": mistral, "[TOOL_CALLS]now": mistral, "[TOOL_CALLS][{": mistral, "<|tool_call|>[{": granite,
	} {
		ends := newPlan(t, c).ReasoningEnds()
		endsIn := func(text string) bool {
			return slices.ContainsFunc(ends, func(end string) bool { return strings.Contains(text, end) })
		}
		if !endsIn(text) || endsIn("`[TOOL_CALLS]` or `<|tool_call|>`") {
			t.Errorf("for %q the ends are %q", text, ends)
		}
	}
}
