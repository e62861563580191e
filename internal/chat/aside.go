package chat

import (
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"strings"
)

// An aside is a later system message that the template would refuse, drop or move. The template gets
// a user's message that stands in for it, and the text is put in afterwards. The stand-in looks like
// a tool's result, because Qwen's templates drop all reasoning before the last real question.
const standInClose = "</tool_response>"

// standInOpen never reaches a prompt, so no client can learn it and write a stand-in of its own.
var standInOpen = "<tool_response>" + rand.Text()

// renderAsides is render for a conversation that may have asides.
func (t *Template) renderAsides(c Conversation, o Options) (string, error) {
	if !slices.ContainsFunc(c.Messages, func(m Message) bool { return m.aside }) {
		return t.render(c, o)
	}
	messages, size := c.Messages, 0
	c.Messages = slices.Clone(messages)
	for i, m := range messages {
		if m.aside {
			c.Messages[i] = Message{Role: "user", Content: standInOpen + strconv.Itoa(i) + standInClose}
			size += len(m.Content)
		}
	}
	rest, err := t.render(c, o)
	if err != nil {
		return "", err
	}
	r := t.traits()
	var prompt strings.Builder
	prompt.Grow(len(rest) + size)
	for i, m := range messages {
		if !m.aside {
			continue
		}
		before, after, found := strings.Cut(rest, c.Messages[i].Content)
		if !found {
			return "", errAsideLost
		}
		before, isTurn := strings.CutSuffix(before, r.userHeader)
		prompt.WriteString(before)
		if isTurn {
			prompt.WriteString(r.systemHeader)
		}
		prompt.WriteString(m.Content)
		rest = after
	}
	prompt.WriteString(rest)
	return prompt.String(), nil
}

var errAsideLost = errors.New("the chat template cannot show a system message that is not first")
