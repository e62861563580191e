package server

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
)

type anthropicContent []anthropicBlock

type anthropicBlock struct {
	Type      string          `json:"type"`
	Text      string          `json:"text"`
	Thinking  string          `json:"thinking"`
	ID        string          `json:"id"`
	Name      string          `json:"name"`
	Input     document        `json:"input"`
	ToolUseID string          `json:"tool_use_id"`
	ToolName  string          `json:"tool_name"`
	Content   json.RawMessage `json:"content"`
	Source    json.RawMessage `json:"source"`
}

func (anthropicContent) forms() string { return "a string or an array of content blocks" }

func (c *anthropicContent) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		*c = anthropicContent{{Type: "text"}}
		return decodeAs[anthropicContent](data, &(*c)[0].Text)
	}
	return decodeAs[anthropicContent](data, (*[]anthropicBlock)(c))
}

// billingHeader starts a system block that Claude Code varies, which would defeat the cache.
const billingHeader = "x-anthropic-billing-header"

// addMessage adds a message's tool results, and then the rest of it.
func (r *anthropicRequest) addMessage(t *turn, param, role string, c anthropicContent) error {
	m, all := chat.Message{Role: role}, &t.conversation.Messages
	var texts, thoughts []string
	results := 0
	for i, b := range c {
		switch at := fmt.Sprintf("%s[%d]", param, i); {
		case role == "system" && strings.HasPrefix(b.Text, billingHeader):
			if _, rest, _ := strings.Cut(b.Text, "\n"); strings.TrimSpace(rest) != "" {
				texts = append(texts, strings.TrimLeft(rest, "\r\n")) // a proxy has joined the blocks
			}
		case role == "assistant" && b.Type == "thinking":
			thoughts = append(thoughts, b.Thinking)
		case role == "assistant" && b.Type == "redacted_thinking":
		case role == "assistant" && b.Type == "tool_use":
			if b.Name == "" {
				return invalid(at+".name", "is required")
			}
			m.ToolCalls = append(m.ToolCalls, chat.ToolCall{ID: b.ID, Name: b.Name, Arguments: string(b.Input)})
		case role == "user" && b.Type == "tool_result":
			text, err := r.result(at+".content", &b)
			if err != nil {
				return err
			}
			*all, results = append(*all, chat.Message{Role: "tool", ToolCallID: b.ToolUseID, Content: text}), results+1
		default:
			text, err := r.text(at, &b)
			if err != nil {
				return err
			}
			texts = append(texts, text)
		}
	}
	if m.Content, m.Reasoning = strings.Join(texts, "\n"), strings.Join(thoughts, "\n"); m.Content != "" || results == 0 && role != "system" {
		*all = append(*all, m)
	}
	return nil
}

func (r *anthropicRequest) result(param string, b *anthropicBlock) (string, error) {
	var parts anthropicContent
	if b.Content != nil && json.Unmarshal(b.Content, &parts) != nil {
		return "", invalid(param, "must hold %s", parts.forms())
	}
	texts := make([]string, len(parts))
	for i := range parts {
		var err error
		if texts[i], err = r.text(fmt.Sprintf("%s[%d]", param, i), &parts[i]); err == nil {
			continue
		}
		if texts[i] = unseen; parts[i].Type != "image" && parts[i].Type != "document" {
			return "", err
		}
	}
	return strings.Join(texts, "\n"), nil
}

func (r *anthropicRequest) text(param string, b *anthropicBlock) (string, error) {
	switch source := gjson.ParseBytes(b.Source); {
	case b.Type == "text":
		return b.Text, nil
	case b.Type == "tool_reference":
		return r.show(b.ToolName), nil
	case b.Type == "document" && source.Get("type").Str == "text":
		return source.Get("data").Str, nil
	}
	return "", unimplemented(param, "has the type %s, which is not supported here", quote(b.Type))
}

// show returns a deferred tool's definition the first time, and otherwise the name.
func (r *anthropicRequest) show(name string) string {
	definition, ok := r.unshown[name]
	if !ok {
		return name
	}
	delete(r.unshown, name)
	return "<tools>\n" + unescapeHTML.Replace(string(definition)) + "\n</tools>"
}

// unescapeHTML undoes what json.Marshal does for browsers.
var unescapeHTML = strings.NewReplacer(`\\`, `\\`, `\u003c`, "<", `\u003e`, ">", `\u0026`, "&")
