package chat_test

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
	"lathe/internal/testenv"
)

func system(text string) chat.Message { return chat.Message{Role: "system", Content: text} }
func user(text string) chat.Message   { return chat.Message{Role: "user", Content: text} }
func result(id, text string) chat.Message {
	return chat.Message{Role: "tool", ToolCallID: id, Content: text}
}

var (
	editTools = []json.RawMessage{json.RawMessage(`{"type":"function",
		"function":{"name":"edit","description":"Edits.","parameters":{"type":"object",
		"properties":{"text":{"type":"string"},"line":{"type":"integer"},"all":{"type":"boolean"},
		"at":{"type":"object"}}}}}`)}
	editCalls = []chat.ToolCall{
		{ID: "a", Name: "edit", Arguments: `{"text": "  é \"1\"\n", "line": 12345678901234567890, "all": true, "at": {"x": [1.5, null]}}`},
		{ID: "b", Name: "edit", Arguments: `{"text": "123"}`},
	}
)

func (c corpus) template(t testing.TB, name string) *chat.Template {
	return compile(t, c.source(t, name), map[string]string{"bos_token": "<s>", "eos_token": "</s>"})
}

// hubTemplates names the models whose templates come from the Hub.
var hubTemplates = map[string]string{
	"smollm3-released": "HuggingFaceTB/SmolLM3-3B",
	"granite-3.1":      "ibm-granite/granite-3.1-1b-a400m-instruct",
}

// mistralSettings makes testdata/mistral.jinja stand in for each of Mistral's templates.
var mistralSettings = map[string]string{
	"mistral-nemo":          `{% set release = "nemo" %}`,
	"mistral-small-3.2":     `{% set release = "small-3.2" %}{% set default_system = "Be helpful." %}`,
	"ministral-3-reasoning": `{% set release = "3-reasoning" %}{% set default_system = "Use [THINK] and [/THINK]." %}`,
}

func (c corpus) source(t testing.TB, name string) string {
	if model, ok := hubTemplates[name]; ok {
		return testenv.ChatTemplate(t, model)
	}
	switch name {
	case "minimax-m2", "glm-4.5", "deepseek-v3":
		return `{% set family = "` + name + `" %}` + callsStandIn
	case "deepseek-v3.2":
		return chat.BuiltinTemplate("deepseek_v32")
	case "kimi-k2.5":
		return corpus{dir: testenv.Data(t, "released/moonshotai--Kimi-K2.5")}.read(t, "chat_template.jinja")
	}
	if settings, ok := mistralSettings[name]; ok {
		return settings + mistralStandIn
	}
	return c.read(t, strings.TrimSuffix(name, ".jinja")+".jinja")
}

//go:embed testdata/mistral.jinja
var mistralStandIn string

//go:embed testdata/calls.jinja
var callsStandIn string

// fitted returns the prompt, and checks that Fit left its arguments alone.
func fitted(t *testing.T, template *chat.Template, c chat.Conversation, o chat.Options, effort string) string {
	t.Helper()
	before := fmt.Sprint(c, o)
	prompt, err := template.Render(template.Fit(c, o, effort))
	if err != nil {
		t.Fatal(err)
	}
	if after := fmt.Sprint(c, o); after != before {
		t.Fatalf("the request changed to %s", after)
	}
	return prompt.Text
}

func withEditTools(messages ...chat.Message) chat.Conversation {
	return chat.Conversation{Messages: messages, Tools: editTools}
}

func wantInOrder(t *testing.T, prompt string, parts ...string) {
	t.Helper()
	rest, found := prompt, false
	for _, part := range parts {
		_, rest, found = strings.Cut(rest, part)
		if !found {
			t.Fatalf("%q is missing or out of place in %q", part, prompt)
		}
	}
}

var generate = chat.Options{AddGenerationPrompt: true}

var formats = map[string]reply.Format{
	"deepseek-v3.1": {Reasoning: reply.ThinkTags, Calls: reply.DeepSeekV31},
	"deepseek-v4":   {Reasoning: reply.ThinkTags, Calls: reply.DeepSeekV4},
	"kimi-k2.5":     {Reasoning: reply.ThinkTags, Calls: reply.Kimi},
	"gemma-4":       {Reasoning: reply.GemmaThought, Calls: reply.Gemma},
	"gpt-oss":       {Reasoning: reply.HarmonyChannels, Calls: reply.Harmony},
	"deepseek-v3":   {Reasoning: reply.ThinkTags, Calls: reply.DeepSeekV3},
	"deepseek-v3.2": {Reasoning: reply.ThinkTags, Calls: reply.DeepSeekV32},
	"minimax-m2":    {Reasoning: reply.ThinkTags, Calls: reply.MiniMax},
	"glm-4.5":       {Reasoning: reply.ThinkTags, Calls: reply.GLM45},
	"glm-4.7-flash": {Reasoning: reply.ThinkTags, Calls: reply.GLM},
	"glm-5.2":       {Reasoning: reply.ThinkTags, Calls: reply.GLM},
	"llama-3.1":     {Calls: reply.Llama}, "llama-3.2": {Calls: reply.Llama},
	"qwen3":            {Reasoning: reply.ThinkTags, Calls: reply.Hermes},
	"smollm3":          {Reasoning: reply.ThinkTags, Calls: reply.Hermes},
	"smollm3-released": {Reasoning: reply.ThinkTags, Calls: reply.Hermes}, "granite-3.1": {Calls: reply.Granite},
	"mistral-nemo": {Calls: reply.MistralList}, "mistral-small-3.2": {Calls: reply.Mistral},
	"ministral-3-reasoning": {Reasoning: reply.MistralThink, Calls: reply.Mistral},
	"qwen3-coder":           {Calls: reply.QwenXML}, "qwen3.5": {Reasoning: reply.ThinkTags, Calls: reply.QwenXML},
	"qwen3.6": {Reasoning: reply.ThinkTags, Calls: reply.QwenXML},
	"qwen3.8": {Reasoning: reply.ThinkTags, Calls: reply.QwenXML},
}

func eachTemplate(t *testing.T, test func(t *testing.T, name string, template *chat.Template)) {
	c := loadCorpus(t)
	for name := range formats {
		t.Run(name, func(t *testing.T) { test(t, name, c.template(t, name)) })
	}
}

func TestFormat(t *testing.T) {
	eachTemplate(t, func(t *testing.T, name string, template *chat.Template) {
		if got := template.Format(); got != formats[name] {
			t.Errorf("got %+v, want %+v", got, formats[name])
		}
	})
}

func TestFitLeavesOrdinaryConversationsAlone(t *testing.T) {
	c := chat.Conversation{Messages: []chat.Message{system("Be brief."), user("Hi"),
		{Role: "assistant", Content: "Hello"}, user("Bye")}}
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		if want, _ := template.Render(c, generate); fitted(t, template, c, generate, "") != want.Text {
			t.Error("the prompt changed")
		}
	})
}

func TestEffort(t *testing.T) {
	c := loadCorpus(t)
	for name, want := range map[string]string{
		"qwen3.8":     `"low" "low" "low" "medium" "xhigh" "xhigh" "xhigh" `,
		"glm-5.2":     `"high" "high" "high" "high" "high" "max" "max" `,
		"gpt-oss":     `"low" "low" "low" "medium" "high" "high" "high" `,
		"deepseek-v4": `    "high" "max" "max" `,
		"qwen3.6":     `       `,
	} {
		template, got := c.template(t, name), ""
		for _, effort := range strings.Fields("none minimal low medium high xhigh max") {
			_, o := template.Fit(says("user", "Hi"), generate, effort)
			got += string(o.Variables["reasoning_effort"]) + " "
			phase := template.Format().Phase(fitted(t, template, says("user", "Hi"), generate, effort))
			if (phase == reply.Thinking) != (effort != "none" && name != "gpt-oss") {
				t.Errorf("%s at %s starts in phase %v", name, effort, phase)
			}
		}
		if got != want {
			t.Errorf("%s has the levels %s, want %s", name, got, want)
		}
	}
	qwen := c.template(t, "qwen3.8")
	wantInOrder(t, fitted(t, qwen, says("user", "Hi"), variable("reasoning_effort", `"low"`), "max"), "set to low")
	wantInOrder(t, fitted(t, qwen, says("user", "Hi"), variable("reasoning_effort", `"high"`), ""), "set to xhigh")
	wantInOrder(t, fitted(t, qwen, says("user", "Hi"), variable("enable_thinking", "true"), "none"), "set to low")
}

// GLM-5.3's template is of this kind.
func TestEffortWithoutASwitch(t *testing.T) {
	template := compile(t, "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", nil)
	for effort, want := range map[string]string{"": "max", "none": "low", "low": "low", "medium": "high",
		"xhigh": "max"} {
		if got := fitted(t, template, says("user", "Hi"), generate, effort); got != want {
			t.Errorf("%q gave %s, want %s", effort, got, want)
		}
	}
}

func TestLaterSystemMessagesStayInPlace(t *testing.T) {
	history := []chat.Message{
		system("First rule."), {Role: "developer", Content: "Second rule."}, user("Question."), system("Note one."),
		{Role: "assistant", Reasoning: "A thought.", ToolCalls: editCalls[1:]}, result("b", "Outcome."),
		system("Note two."),
	}
	eachTemplate(t, func(t *testing.T, name string, template *chat.Template) {
		prompt := fitted(t, template, withEditTools(history...), generate, "high")
		wantInOrder(t, prompt, "First rule.", "Second rule.", "Question.", "Note one.", "Outcome.", "Note two.")
		if strings.HasPrefix(name, "mistral-") {
			return // these templates move the tools to the last user message
		}
		for n := 3; n < len(history); n++ {
			earlier := fitted(t, template, withEditTools(history[:n]...), chat.Options{}, "high")
			if !strings.HasPrefix(prompt, earlier) {
				t.Fatalf("the first %d messages were %q, but became %q", n, earlier, prompt)
			}
		}
		if strings.HasPrefix(name, "qwen3.") {
			wantInOrder(t, prompt, "A thought.",
				"</tool_response><|im_end|>\n<|im_start|>system\nNote two.<|im_end|>\n<|im_start|>assistant\n")
			c, o := template.Fit(withEditTools(history...), generate, "high")
			if kept := prompt[:template.StablePrefixLen(c, o, prompt)]; !strings.Contains(kept, "Note one.") {
				t.Errorf("only %q is kept", kept)
			}
		}
	})
}

func TestAgentHistories(t *testing.T) {
	eachTemplate(t, func(t *testing.T, name string, template *chat.Template) {
		parallel := withEditTools(user("Go."), chat.Message{Role: "assistant", ToolCalls: editCalls},
			result("b", "Second."), result("a", "First."))
		prompt := fitted(t, template, parallel, generate, "")
		if strings.HasPrefix(name, "llama") {
			wantInOrder(t, prompt, "67890", "First.", "123", "Second.")
		}
		wantInOrder(t, prompt, "67890", "123", "Second.")
		wantInOrder(t, fitted(t, template, withEditTools(system("Work alone.")), generate, ""), "Work alone.")
	})
}

func TestReasoningLeftInTheContent(t *testing.T) {
	c := withEditTools(user("Hi"),
		chat.Message{Role: "assistant", Content: "<think>\nHm.\n</think>\n\nHello"}, user("Bye"))
	wantInOrder(t, fitted(t, loadCorpus(t).template(t, "qwen3.8"), c, generate, ""),
		"assistant\n<think>\nHm.\n</think>\n\nHello<")
	wantInOrder(t, fitted(t, loadCorpus(t).template(t, "deepseek-v4"), c, generate, "medium"),
		"｜><think>\nHm.\n</think>Hello<")
}

func TestToolsForATemplateWithoutThem(t *testing.T) {
	template := compile(t, chatML, chatMLTokens)
	c := withEditTools(user("Go."), chat.Message{Role: "assistant", Content: "Wait.",
		ToolCalls: []chat.ToolCall{{Name: "edit", Arguments: `{"line":1}`}, {Name: "edit"}}},
		result("", "One."), result("", "Two."))
	wantInOrder(t, fitted(t, template, c, generate, ""), "system\n",
		`"name": "edit", "description": "Edits."`, "user\nGo.",
		"assistant\nWait.\n<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"line\": 1}}\n</tool_call>\n"+
			"<tool_call>\n{\"name\": \"edit\", \"arguments\": {}}\n</tool_call><|im_end|>",
		"user\n<tool_response>\nOne.\n</tool_response>\n<tool_response>\nTwo.\n</tool_response><|im_end|>")
	if template.Format() != (reply.Format{Calls: reply.Hermes}) {
		t.Errorf("the format is %+v", template.Format())
	}
	c.Tools = nil
	wantInOrder(t, fitted(t, template, c, generate, ""), "Be helpful.", "Go.", "Wait.\n<tool_call>",
		"<tool_response>\nOne.")
}
