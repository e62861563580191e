package chat

import (
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// gpt-oss's chat template departs from the Harmony format in three ways. It spells a call differently from the model,
// so that the call misses the prefix cache. It shows the text beside a call as reasoning, and refuses a message that
// has both. It puts a tool's result in JSON's quotes and escapes. So the template gets stand-ins for calls and
// results, and their Harmony forms replace the stand-ins in the rendered prompt.

// harmonyStandIn is random and never reaches a prompt, so no client can learn it and forge a stand-in.
var harmonyStandIn = "HARMONY" + rand.Text()

// harmonyReasoningKey is the key under which gpt-oss's template looks for a message's reasoning.
const harmonyReasoningKey = "thinking"

var errHarmonyLost = errors.New("the chat template does not show a tool call or its result as the Harmony format does")

// renderHarmony is render for a conversation that Fit has adapted to gpt-oss's template. No message has several calls.
func (t *Template) renderHarmony(c Conversation, o Options) (string, error) {
	standIn := func(i int) string { return harmonyStandIn + strconv.Itoa(i) + "x" }
	isCaller := func(m Message) bool { return m.Role == "assistant" && len(m.ToolCalls) == 1 }
	messages := c.Messages
	c.Messages = slices.Clone(messages)
	for i := range c.Messages {
		switch m := &c.Messages[i]; {
		case m.Role == "tool":
			m.Content = standIn(i)
		case isCaller(*m):
			m.Content = ""
			m.ToolCalls = []ToolCall{m.ToolCalls[0]}
			m.ToolCalls[0].Arguments = `{"` + standIn(i) + `": 0}`
		}
	}
	rest, err := t.renderInput(c, o)
	if err != nil {
		return "", err
	}
	var prompt strings.Builder
	for i, m := range messages {
		if m.Role != "tool" && !isCaller(m) {
			continue
		}
		before, after, found := strings.Cut(rest, standIn(i))
		header := strings.LastIndex(before, reply.HarmonyAssistant)
		switch {
		case !found, isCaller(m) && header < 0:
			return "", errHarmonyLost
		case isCaller(m):
			call := m.ToolCalls[0]
			prompt.WriteString(before[:header])
			prompt.WriteString(reply.HarmonyCall(m.Content, call.Name, plainArguments(call.Arguments)))
			_, rest, _ = strings.Cut(after, "}")
		default:
			prompt.WriteString(strings.TrimSuffix(before, `"`))
			prompt.WriteString(m.Content)
			rest = strings.TrimPrefix(after, `"`)
		}
	}
	prompt.WriteString(rest)
	return prompt.String(), nil
}

// completeHarmonyTools changes the valid tools on which gpt-oss's template would fail, because it joins a missing
// description, or a default that is not a string, to a string.
func completeHarmonyTools(tools any) {
	list, _ := tools.(jinja.List)
	for _, tool := range list {
		function, ok := asDict(tool).Get("function").(jinja.Dict)
		if !ok {
			continue
		}
		if _, described := function.Get("description").(string); !described {
			function.Set("description", "")
		}
		properties := asDict(asDict(function.Get("parameters")).Get("properties"))
		for name := range properties {
			p := asDict(properties.Get(name))
			value := p.Get("default")
			_, isString := value.(string)
			if value != nil && !isString && (p.Get("enum") != nil || p.Get("oneOf") != nil) {
				p.Set("default", jinja.JSON(value))
			}
		}
	}
}
