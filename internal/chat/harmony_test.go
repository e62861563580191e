package chat_test

import (
	"encoding/json"
	"strings"
	"testing"

	"lathe/internal/chat"
)

func TestHarmonyHistory(t *testing.T) {
	template := loadCorpus(t).template(t, "gpt-oss")
	const next = "<|end|><|start|>assistant"
	const call = `<|channel|>commentary to=functions.edit <|constrain|>json<|message|>`
	const resultHeader = "<|call|><|start|>functions.edit to=assistant<|channel|>commentary<|message|>"
	c := withEditTools(user("Go."), chat.Message{Role: "assistant", Reasoning: "Hm.", Content: "Wait.",
		ToolCalls: []chat.ToolCall{{Name: "edit", Arguments: `{"line":1}`}, {Name: "edit", Arguments: `{"li`}}},
		result("", "\"A\"\n"), result("", ""), system("Note."))
	calls := "<|channel|>commentary<|message|>Wait." + next + call + `{"line":1}` + resultHeader + "\"A\"\n" + next +
		call + `{"li` + resultHeader + "<|end|><|start|>developer<|message|>Note." + next
	wantInOrder(t, fitted(t, template, c, generate, ""), "Go."+next+"<|channel|>analysis<|message|>Hm."+next+calls)

	// Reasoning is dropped once the model has answered.
	c.Messages = append(c.Messages, chat.Message{Role: "assistant", Reasoning: "So.", Content: "Done."}, user("More."))
	wantInOrder(t, fitted(t, template, c, generate, ""), "Go."+next+calls+"<|channel|>final<|message|>Done.<|end|>")
}

func TestHarmonyTakesEveryValidTool(t *testing.T) {
	c := says("user", "Go.")
	c.Tools = []json.RawMessage{json.RawMessage(`{"type": "function", "function": {"name": "f", "parameters":
		{"properties": {"a": {"enum": [1, 2], "default": 2}, "b": {"oneOf": [{}], "default": null}, "c": true}}}}`)}
	prompt := fitted(t, loadCorpus(t).template(t, "gpt-oss"), c, generate, "")
	wantInOrder(t, prompt, "type f =", "a?:", "default: 2,", "b?:", "default: null,", "c?:")
	if strings.Contains(prompt, "None") {
		t.Error(prompt)
	}
}
