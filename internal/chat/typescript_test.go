package chat_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
)

func withParameters(schema string) chat.Conversation {
	c := says("user", "Go.")
	c.Tools = []json.RawMessage{json.RawMessage(`{"type": "function", "function": {"name": "f",
		"description": "One.\n\nTwo.", "parameters": ` + schema + `}}`)}
	return c
}

func TestKimiGetsItsToolsInTypeScript(t *testing.T) {
	template := loadCorpus(t).template(t, "kimi-k2.5")
	c := withParameters(`{"type": "object", "required": ["z"], "additionalProperties": false, "properties": {
		"z": {"type": "integer", "description": "Z.", "minimum": 1, "maximum": 2.5},
		"b": {"type": "array", "items": {"type": "string", "maxLength": 3}, "default": ["é"]},
		"a": {"anyOf": [{"$ref": "#/$defs/at"}, {"enum": ["x", null]}], "default": true}},
		"$defs": {"at": {"type": "object", "properties": {"x": {"type": ["number", "null"]}}}}}`)
	wantInOrder(t, fitted(t, template, c, generate, ""), `tool_declare<|im_middle|># Tools

## functions
namespace functions {
interface at {
  x?: number | null
}
// One.

// Two.
type f = (_: {
  // Z.
  // maximum: 2.5, minimum: 1
  z: number,
  // Default: True
  a?: at | "x" | None,
  // Default: ["é"]
  b?: Array<
    // maxLength: 3
    string
  >,
  [k: string]: never
}) => any;
}
<|im_end|>`)

	deep := strings.Repeat(`{"type": "object", "properties": {"a": `, 100) +
		`{"type": "string", "description": "` + strings.Repeat(`a\n`, 10_000) + `"}` + strings.Repeat("}}", 100)
	for _, undeclarable := range []string{`{"properties": {"a": {"oneOf": [{}]}}}`, deep} {
		prompt := fitted(t, template, withParameters(undeclarable), generate, "")
		wantInOrder(t, prompt[:100], `tool_declare<|im_middle|>[{"type":"function"`)
	}
}

func TestATypeScriptTypeCompletesNoToken(t *testing.T) {
	template := loadCorpus(t).template(t, "kimi-k2.5").WithControlTokens([]string{"<tag>"}, reply.Format{})
	c := withParameters(`{"properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/tag"}}}, "$defs": {"tag": {}}}`)
	prompt, err := template.Render(template.Fit(c, generate, ""))
	if at := strings.Index(prompt.Text, "<tag>"); err != nil || at < 0 || !slices.Contains(prompt.Literal, at) {
		t.Errorf("%q has literal bytes at %v; %v", prompt.Text, prompt.Literal, err)
	}
}
