package server

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
)

// openAIConversation holds the fields that go to the chat template.
type openAIConversation struct {
	turnFields
	Messages             []openAIMessage   `json:"messages"`
	Tools                []json.RawMessage `json:"tools"`
	Documents            []json.RawMessage `json:"documents"`
	AddGenerationPrompt  *bool             `json:"add_generation_prompt"`
	ContinueFinalMessage bool              `json:"continue_final_message"`
	ReasoningEffort      string            `json:"reasoning_effort"`
}

type openAIMessage struct {
	Role             string  `json:"role"`
	Content          content `json:"content"`
	Reasoning        string  `json:"reasoning"`
	ReasoningContent string  `json:"reasoning_content"`
	Name             string  `json:"name"`
	ToolCallID       string  `json:"tool_call_id"`
	ToolCalls        []struct {
		ID       string `json:"id"`
		Function struct {
			Name      string   `json:"name"`
			Arguments document `json:"arguments"`
		} `json:"function"`
	} `json:"tool_calls"`
	// These two are read only to be refused.
	FunctionCall *struct{} `json:"function_call"`
	Audio        *struct{} `json:"audio"`
}

// read checks the conversation.
func (c *openAIConversation) read(m *served) (*turn, error) {
	t, err := c.newTurn(m, "messages")
	if err := cmp.Or(err, t.setEffort("reasoning_effort", c.ReasoningEffort), t.chooseTools(c.ToolChoice, chatToolName)); err != nil {
		return nil, err
	}
	if len(c.Messages) == 0 {
		return nil, invalid("messages", "must hold at least one message")
	}
	conversation := &t.conversation
	conversation.Messages = make([]chat.Message, len(c.Messages))
	for i := range c.Messages {
		if conversation.Messages[i], err = c.Messages[i].translate(t, i); err != nil {
			return nil, err
		}
	}
	for i, tool := range c.Tools {
		if kind := gjson.GetBytes(tool, "type"); kind.Exists() && kind.Str != "function" {
			return nil, unimplemented(fmt.Sprintf("tools[%d].type", i), `must be "function"`)
		}
		if gjson.GetBytes(tool, "function.name").Str == "" {
			return nil, invalid(fmt.Sprintf("tools[%d].function.name", i), "is required")
		}
	}
	for i, document := range c.Documents {
		if document[0] != '{' {
			return nil, invalid(fmt.Sprintf("documents[%d]", i), "must be an object")
		}
	}
	conversation.Tools, conversation.Documents = c.Tools, c.Documents
	o := &t.options
	o.AddGenerationPrompt, o.ContinueFinalMessage = valueOr(c.AddGenerationPrompt, !c.ContinueFinalMessage), c.ContinueFinalMessage
	if o.AddGenerationPrompt && o.ContinueFinalMessage {
		return nil, invalid("continue_final_message", "cannot be combined with add_generation_prompt")
	}
	return t, nil
}

func chatToolName(tool gjson.Result) string { return tool.Get("function.name").Str }

var toolChoices = map[string]reply.Choice{"auto": reply.Auto, "none": reply.None, "required": reply.Required}

// chooseTools reads OpenAI's tool_choice. name finds a tool's in the objects that refer to one.
func (t *turn) chooseTools(text json.RawMessage, name func(gjson.Result) string) error {
	choice, known := gjson.ParseBytes(text), true
	switch {
	case choice.Type == gjson.Null:
	case choice.Type == gjson.String:
		t.choice, known = toolChoices[choice.Str]
	case choice.Get("type").Str == "allowed_tools":
		if nested := choice.Get("allowed_tools"); nested.Exists() {
			choice = nested
		}
		for _, tool := range choice.Get("tools").Array() {
			t.only = append(t.only, name(tool))
		}
		t.choice, known = toolChoices[choice.Get("mode").Str]
		known = known && len(t.only) > 0
	default:
		t.choice, t.only, t.single, known = reply.Required, []string{name(choice)}, true, name(choice) != ""
	}
	if !known {
		return invalid("tool_choice", "must be auto, none, required, a function's name in an object, or allowed_tools with a mode and tools")
	}
	return nil
}

func (m *openAIMessage) translate(t *turn, index int) (chat.Message, error) {
	field := func(name string) string { return fmt.Sprintf("messages[%d].%s", index, name) }
	out := chat.Message{Role: m.Role, Reasoning: cmp.Or(m.Reasoning, m.ReasoningContent), Name: m.Name, ToolCallID: m.ToolCallID}
	// Templates drop the roles that they do not know without a word.
	switch m.Role {
	case "system", "user", "assistant", "tool":
	case "developer":
		out.Role = "system"
	default:
		return out, invalid(field("role"), "must be system, developer, user, assistant or tool, not %s", quote(m.Role))
	}
	switch {
	case !m.Content.given && (out.Role == "system" || out.Role == "user"):
		// Or a misspelt key would get a reply to an empty message.
		return out, invalid(field("content"), "is required in a %s message", m.Role)
	case m.Content.problem != nil || m.Content.file != nil:
		return out, m.Content.check(field("content"), false)
	case m.FunctionCall != nil:
		return out, unimplemented(field("function_call"), "is not supported; use tool_calls")
	case m.Audio != nil:
		return out, unimplemented(field("audio"), "is not supported")
	}
	out.Content = t.join(m.Content.named(field("content")))
	for i, call := range m.ToolCalls {
		if call.Function.Name == "" {
			return out, invalid(field(fmt.Sprintf("tool_calls[%d].function.name", i)), "is required")
		}
		out.ToolCalls = append(out.ToolCalls, chat.ToolCall{ID: call.ID, Name: call.Function.Name, Arguments: string(call.Function.Arguments)})
	}
	return out, nil
}
