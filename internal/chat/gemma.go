package chat

import (
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/chat/reply"
)

// Gemma 4's chat templates show the text beside a call after the call's result, and end the model's turn there although
// the model has yet to go on. So the template gets the message without its text, and with a label in front of its first
// call's name. The text is then put before that call, where the model wrote it.

// gemmaLabel is random and never reaches a prompt, so no client can learn it and forge a label.
var gemmaLabel = "GEMMA" + rand.Text()

var errGemmaTextLost = errors.New("the chat template cannot show the text beside a tool call")

// renderGemma is render for a conversation that Fit has adapted to one of Gemma 4's templates.
func (t *Template) renderGemma(c Conversation, o Options) (string, error) {
	label := func(i int) string { return gemmaLabel + strconv.Itoa(i) + "x" }
	isTalking := func(m Message) bool { return m.Role == "assistant" && len(m.ToolCalls) > 0 && m.Content != "" }
	messages := c.Messages
	c.Messages = slices.Clone(messages)
	for i := range c.Messages {
		if m := &c.Messages[i]; isTalking(*m) {
			m.Content = ""
			m.ToolCalls = slices.Clone(m.ToolCalls)
			m.ToolCalls[0].Name = label(i) + m.ToolCalls[0].Name
		}
	}
	rest, err := t.renderInput(c, o)
	if err != nil {
		return "", err
	}
	var prompt strings.Builder
	previousLabel := gemmaLabel // the template repeats a label in the call's results
	for i, m := range messages {
		if !isTalking(m) {
			continue
		}
		before, after, found := strings.Cut(rest, reply.GemmaCallStart+label(i))
		if !found {
			return "", errGemmaTextLost
		}
		prompt.WriteString(strings.ReplaceAll(before, previousLabel, ""))
		prompt.WriteString(m.Content + reply.GemmaCallStart)
		previousLabel = label(i)
		rest = after
	}
	prompt.WriteString(strings.ReplaceAll(rest, previousLabel, ""))
	return prompt.String(), nil
}
