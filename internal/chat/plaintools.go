package chat

import (
	"encoding/json"
	"strings"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// A template that ignores tools gets them as ordinary text, with instructions for the Hermes format, or
// for its own format if it has one that can be taught by an example.
const (
	toolsIntroduction = "You can use these tools, each described by one line of JSON:\n<tools>\n"
	beforeExample     = "</tools>\n\nTo use a tool, write this and then stop:\n"
	toolsInstructions = beforeExample +
		"<tool_call>\n" + `{"name": "the tool's name", "arguments": {"a parameter": "its value"}}` +
		"\n</tool_call>\n" +
		"The result will come back between <tool_response> and </tool_response>."
)

// nativeExample returns "" if the format cannot be taught by an example.
func nativeExample(calls reply.CallFormat) string {
	return calls.Example("tool_name", `{"a parameter": "its value"}`)
}

// describeTools adds the tools to the first message, which is a system message.
func (r *traits) describeTools(messages []Message, tools []json.RawMessage) []Message {
	var text strings.Builder
	if messages[0].Content != "" {
		text.WriteString(messages[0].Content + "\n\n")
	}
	text.WriteString(toolsIntroduction)
	for _, tool := range tools {
		text.WriteString(hideCuts(jinja.Respace(string(tool)), r.cuts) + "\n")
	}
	instructions := toolsInstructions
	if example := nativeExample(r.format.Calls); example != "" {
		instructions = beforeExample + example
	}
	messages[0].Content = text.String() + instructions
	return messages
}

// writeCalls moves each message's calls into its content. spell returns the content followed by the calls.
func writeCalls(messages []Message, spell func(content string, calls []ToolCall) string) []Message {
	for i := range messages {
		m := &messages[i]
		if len(m.ToolCalls) > 0 {
			m.Content = spell(m.Content, m.ToolCalls)
			m.ToolCalls = nil
		}
	}
	return messages
}

// callMembers returns the two members of a call's JSON object.
func callMembers(call ToolCall) (name, arguments string) {
	arguments = plainArguments(call.Arguments)
	if isObject(arguments) {
		arguments = jinja.Respace(arguments)
	}
	return `"name": ` + jinja.Quote(call.Name), `"arguments": ` + arguments
}

func hermesCalls(content string, calls []ToolCall) string {
	var parts []string
	if content != "" {
		parts = append(parts, content)
	}
	for _, call := range calls {
		name, arguments := callMembers(call)
		parts = append(parts, "<tool_call>\n{"+name+", "+arguments+"}\n</tool_call>")
	}
	return strings.Join(parts, "\n")
}

// graniteCalls spells calls as Granite 3.1 generates them, so that the next request hits the prefix cache.
// Although its system message asks for <|tool_call|>, the model writes <tool_call>, and puts the name last.
func graniteCalls(content string, calls []ToolCall) string {
	var objects []string
	for _, call := range calls {
		name, arguments := callMembers(call)
		objects = append(objects, "{"+arguments+", "+name+"}")
	}
	return content + "<tool_call>[" + strings.Join(objects, ", ") + "]"
}

// writeResults turns each run of tool results into one user message, in the Hermes format.
func writeResults(messages []Message) []Message {
	var written []Message
	var run []string
	for i, m := range messages {
		if m.Role != "tool" {
			written = append(written, m)
			continue
		}
		run = append(run, "<tool_response>\n"+m.Content+"\n</tool_response>")
		if i+1 == len(messages) || messages[i+1].Role != "tool" {
			written = append(written, Message{Role: "user", Content: strings.Join(run, "\n")})
			run = nil
		}
	}
	return written
}
