package server

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
)

// openAIConversation holds the fields that go to the chat template.
type openAIConversation struct {
	Messages             []openAIMessage            `json:"messages"`
	Tools                []json.RawMessage          `json:"tools"`
	Documents            []json.RawMessage          `json:"documents"`
	AddGenerationPrompt  *bool                      `json:"add_generation_prompt"`
	ContinueFinalMessage bool                       `json:"continue_final_message"`
	Variables            map[string]json.RawMessage `json:"chat_template_kwargs"`
	ReasoningEffort      string                     `json:"reasoning_effort"`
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
			Name      string `json:"name"`
			Arguments string `json:"arguments"`
		} `json:"function"`
	} `json:"tool_calls"`
	// These two are read only to be refused.
	FunctionCall *struct{} `json:"function_call"`
	Audio        *struct{} `json:"audio"`
}

// content is a message's text. Parts are joined by newlines, as vLLM joins them.
type content struct {
	text  string
	given bool // neither absent nor null
	// problem describes the first part that is not text. It is reported once the message's index is
	// known.
	problem string
}

func (content) forms() string { return "a string or an array of content parts" }

func (c *content) UnmarshalJSON(data []byte) error {
	c.given = data[0] != 'n'
	if data[0] != '[' {
		return decodeAs[content](data, &c.text)
	}
	var parts []struct {
		Type    string  `json:"type"`
		Text    *string `json:"text"`
		Refusal *string `json:"refusal"`
	}
	if err := decodeAs[content](data, &parts); err != nil {
		return err
	}
	texts := make([]string, len(parts))
	for i, part := range parts {
		text := cmp.Or(part.Text, part.Refusal)
		switch {
		case !slices.Contains([]string{"text", "input_text", "output_text", "refusal"}, part.Type):
			c.problem = "has a part of type " + quote(part.Type) + ", but only text is supported"
			return nil
		case text == nil:
			c.problem = "has a text part without text"
			return nil
		}
		texts[i] = *text
	}
	c.text = strings.Join(texts, "\n")
	return nil
}

// read checks the conversation.
func (c *openAIConversation) read() (conversation chat.Conversation, options chat.Options, err error) {
	if len(c.Messages) == 0 {
		return conversation, options, invalid("messages", "must hold at least one message")
	}
	conversation.Messages = make([]chat.Message, len(c.Messages))
	for i := range c.Messages {
		if conversation.Messages[i], err = c.Messages[i].translate(i); err != nil {
			return conversation, options, err
		}
	}
	for i, tool := range c.Tools {
		if kind := gjson.GetBytes(tool, "type"); kind.Exists() && kind.Str != "function" {
			return conversation, options, invalid(fmt.Sprintf("tools[%d].type", i), `must be "function"`)
		}
		if gjson.GetBytes(tool, "function.name").Str == "" {
			return conversation, options, invalid(fmt.Sprintf("tools[%d].function.name", i), "is required")
		}
		conversation.Tools = append(conversation.Tools, tool)
	}
	for i, document := range c.Documents {
		if document[0] != '{' {
			return conversation, options, invalid(fmt.Sprintf("documents[%d]", i), "must be an object")
		}
		conversation.Documents = append(conversation.Documents, document)
	}
	options, err = c.options()
	return conversation, options, err
}

func (c *openAIConversation) options() (chat.Options, error) {
	o := chat.Options{
		AddGenerationPrompt:  valueOr(c.AddGenerationPrompt, !c.ContinueFinalMessage),
		ContinueFinalMessage: c.ContinueFinalMessage,
		Variables:            c.Variables,
	}
	if o.AddGenerationPrompt && o.ContinueFinalMessage {
		return o, invalid("continue_final_message", "cannot be combined with add_generation_prompt")
	}
	if c.ReasoningEffort == "" {
		return o, nil
	}
	efforts := []string{"none", "minimal", "low", "medium", "high", "xhigh", "max"}
	if !slices.Contains(efforts, c.ReasoningEffort) {
		return o, invalid("reasoning_effort", "must be one of %s", strings.Join(efforts, ", "))
	}
	if o.Variables == nil {
		o.Variables = map[string]json.RawMessage{}
	}
	o.Variables["reasoning_effort"] = fmt.Appendf(nil, "%q", c.ReasoningEffort)
	// Most templates know only this switch.
	if _, set := o.Variables["enable_thinking"]; !set {
		o.Variables["enable_thinking"] = fmt.Append(nil, c.ReasoningEffort != "none")
	}
	return o, nil
}

func (m *openAIMessage) translate(index int) (chat.Message, error) {
	field := func(name string) string { return fmt.Sprintf("messages[%d].%s", index, name) }
	out := chat.Message{
		Role: m.Role, Content: m.Content.text, Reasoning: cmp.Or(m.Reasoning, m.ReasoningContent),
		Name: m.Name, ToolCallID: m.ToolCallID,
	}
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
	case m.Content.problem != "":
		return out, invalid(field("content"), "%s", m.Content.problem)
	case m.FunctionCall != nil:
		return out, invalid(field("function_call"), "is not supported; use tool_calls")
	case m.Audio != nil:
		return out, invalid(field("audio"), "is not supported")
	}
	for i, call := range m.ToolCalls {
		if call.Function.Name == "" {
			return out, invalid(field(fmt.Sprintf("tool_calls[%d].function.name", i)), "is required")
		}
		out.ToolCalls = append(out.ToolCalls, chat.ToolCall{ID: call.ID, Name: call.Function.Name, Arguments: call.Function.Arguments})
	}
	return out, nil
}
