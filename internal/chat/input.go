package chat

import (
	"encoding/json"
	"fmt"
	"time"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// messageOverhead is the number of bytes that a message's role and keys add to the size of the input.
const messageOverhead = 64

// input is a conversation in the shape in which transformers gives it to a template.
type input struct {
	jinja.Input
	loose         []looseCall
	textArguments bool
	imageFirst    bool // see contentParts
}

func (t *Template) newInput(c Conversation, o Options) (*input, error) {
	in := &input{Input: jinja.Input{Now: o.Now, IgnoredError: o.ignoredError}, textArguments: t.textArguments}
	in.imageFirst = t.leadingImage != ""
	if in.Now.IsZero() {
		in.Now = time.Now()
	}
	tools, err := in.objects("tools", c.Tools)
	if err != nil {
		return nil, err
	}
	documents, err := in.objects("documents", c.Documents)
	if err != nil {
		return nil, err
	}
	messages := make(jinja.List, len(c.Messages))
	for i, m := range c.Messages {
		message := in.message(m)
		if o.calls == reply.Harmony {
			in.setOptional(message, harmonyReasoningKey, m.Reasoning)
		}
		messages[i] = message
	}
	if o.calls == reply.Harmony {
		completeHarmonyTools(tools)
	}
	in.Variables = map[string]any{
		"messages": messages, "tools": tools, "documents": documents, "add_generation_prompt": o.AddGenerationPrompt,
	}
	for name, text := range o.Variables {
		if _, taken := in.Variables[name]; taken {
			return nil, fmt.Errorf("chat_template_kwargs cannot set %q; use the request's own field", name)
		}
		in.Bytes += len(text)
		in.Variables[name], err = jinja.FromJSON(text)
		if err != nil {
			return nil, fmt.Errorf("chat_template_kwargs.%s: %w", name, err)
		}
	}
	if list, ok := tools.(jinja.List); ok && t.wantsTypeScript && in.Variables[typeScriptVariable] == nil {
		if declarations, ok := typeScriptTools(list); ok {
			in.Bytes += len(declarations)
			in.Variables[typeScriptVariable] = declarations
		}
	}
	for name, token := range t.specialTokens {
		if _, taken := in.Variables[name]; !taken {
			in.Variables[name] = token
		}
	}
	return in, nil
}

// objects parses a list of JSON objects. An empty list becomes None, because templates test `tools is not none`.
func (in *input) objects(field string, texts []json.RawMessage) (any, error) {
	if len(texts) == 0 {
		return jinja.None, nil
	}
	list := make(jinja.List, len(texts))
	for i, text := range texts {
		in.Bytes += len(text)
		value, err := jinja.FromJSON(text)
		if err != nil {
			return nil, fmt.Errorf("%s[%d]: %w", field, i, err)
		}
		if _, ok := value.(jinja.Dict); !ok {
			return nil, fmt.Errorf("%s[%d]: not a JSON object", field, i)
		}
		list[i] = value
	}
	return list, nil
}

// message converts one message. It leaves out optional fields that are empty, because templates test for their
// keys.
func (in *input) message(m Message) jinja.Dict {
	in.Bytes += messageOverhead + len(m.Content)
	d := jinja.Dict{}
	d.Set("role", m.Role)
	if hasImage(m.Content) {
		d.Set("content", contentParts(m.Content, in.imageFirst))
	} else {
		d.Set("content", m.Content)
	}
	in.setOptional(d, "reasoning_content", m.Reasoning)
	in.setOptional(d, "name", m.Name)
	in.setOptional(d, "tool_call_id", m.ToolCallID)
	if len(m.ToolCalls) > 0 {
		calls := make(jinja.List, len(m.ToolCalls))
		for i, call := range m.ToolCalls {
			calls[i] = in.toolCall(call)
		}
		d.Set("tool_calls", calls)
	}
	return d
}

func (in *input) setOptional(d jinja.Dict, key, text string) {
	if text != "" {
		in.Bytes += len(text)
		d.Set(key, text)
	}
}

func (in *input) toolCall(call ToolCall) jinja.Dict {
	in.Bytes += messageOverhead + len(call.Name) + len(call.Arguments)
	function := jinja.Dict{}
	function.Set("name", call.Name)
	text := plainArguments(call.Arguments)
	value, _ := jinja.FromJSON([]byte(text)) // after an error, value is not an object
	arguments, parsed := value.(jinja.Dict)
	switch {
	case in.textArguments && parsed:
		function.Set("arguments", jinja.Respace(text))
	case in.textArguments:
		function.Set("arguments", text)
	case parsed:
		function.Set("arguments", arguments)
	default:
		in.loose = append(in.loose, looseCall{function, text})
	}
	d := jinja.Dict{}
	in.setOptional(d, "id", call.ID)
	d.Set("type", "function")
	d.Set("function", function)
	return d
}
