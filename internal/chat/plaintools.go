package chat

import (
	"encoding/json"
	"slices"
	"strings"

	"lathe/internal/chat/jinja"
)

// A template that knows nothing of tools gets them as ordinary text, in the Hermes form.
const (
	toolsIntroduction = "You can use these tools, each described by one line of JSON:\n<tools>\n"
	toolsInstructions = "</tools>\n\nTo use a tool, write this and then stop:\n" +
		"<tool_call>\n{\"name\": \"the tool's name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>\n" +
		"The result will come back between <tool_response> and </tool_response>."
)

// describeTools adds the tools to the first system message.
func describeTools(messages []Message, tools []json.RawMessage) []Message {
	if messages[0].Role != "system" {
		messages = slices.Insert(messages, 0, Message{Role: "system"})
	}
	var text strings.Builder
	if messages[0].Content != "" {
		text.WriteString(messages[0].Content + "\n\n")
	}
	text.WriteString(toolsIntroduction)
	for _, tool := range tools {
		text.WriteString(jinja.Respace(string(tool)) + "\n")
	}
	messages[0].Content = text.String() + toolsInstructions
	return messages
}

// writeCalls moves calls into the assistant's text, and each run of results into one user's message.
func writeCalls(messages []Message) []Message {
	var written []Message
	for len(messages) > 0 {
		m := messages[0]
		var parts []string
		if m.Role == "tool" {
			for ; len(messages) > 0 && messages[0].Role == "tool"; messages = messages[1:] {
				parts = append(parts, "<tool_response>\n"+messages[0].Content+"\n</tool_response>")
			}
			written = append(written, Message{Role: "user", Content: strings.Join(parts, "\n")})
			continue
		}
		if m.Content != "" {
			parts = append(parts, m.Content)
		}
		for _, call := range m.ToolCalls {
			arguments := jinja.Respace(call.Arguments)
			if strings.TrimSpace(arguments) == "" {
				arguments = "{}"
			}
			parts = append(parts, "<tool_call>\n{\"name\": \""+call.Name+"\", \"arguments\": "+arguments+"}\n</tool_call>")
		}
		m.Content, m.ToolCalls = strings.Join(parts, "\n"), nil
		written, messages = append(written, m), messages[1:]
	}
	return written
}
