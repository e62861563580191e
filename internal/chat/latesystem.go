package chat

import (
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A late system message is one that is not at the start of the conversation. Many templates refuse, drop or move
// it. Such a template gets a stand-in user message, and the real text replaces the stand-in in the rendered
// prompt. The stand-in looks like a tool result, because Qwen's templates drop all reasoning that comes before
// the last real user message. MiniMax's drop it before any user message, so their stand-in is an assistant message.
const standInClose = "</tool_response>"

// standInOpen is random and never reaches a prompt, so no client can learn it and forge a stand-in.
var standInOpen = "<tool_response>" + rand.Text()

// renderWithLateSystems is render for a conversation that may have late system messages.
func (t *Template) renderWithLateSystems(c Conversation, o Options) (string, error) {
	if !slices.ContainsFunc(c.Messages, func(m Message) bool { return m.lateSystem }) {
		return t.render(c, o)
	}
	r := t.traits()
	messages, size := c.Messages, 0
	c.Messages = slices.Clone(messages)
	for i, m := range messages {
		if m.lateSystem {
			c.Messages[i] = Message{Role: r.standInRole, Content: standInOpen + strconv.Itoa(i) + standInClose}
			size += len(m.Content)
		}
	}
	rest, err := t.render(c, o)
	if err != nil {
		return "", err
	}
	var prompt strings.Builder
	prompt.Grow(len(rest) + size)
	for i, m := range messages {
		if !m.lateSystem {
			continue
		}
		before, after, found := strings.Cut(rest, c.Messages[i].Content)
		if !found {
			return "", errLateSystemLost
		}
		before, isTurn := strings.CutSuffix(before, r.standInHeader)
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

// preferAssistantStandIn makes the stand-in an assistant message if a user message would change the turns before it,
// and an assistant message would not. The two must differ only in their headers.
func (t *Template) preferAssistantStandIn(r *traits) {
	caller := probeCaller
	caller.Reasoning = "PROBE_THOUGHT"
	render := func(more ...Message) string {
		messages := append([]Message{probeSystem, probeUser, caller, probeResult}, more...)
		prompt, _ := t.render(Conversation{Messages: messages, Tools: probeTools}, Options{Now: time.Unix(0, 0)})
		return prompt
	}
	standIn := standInOpen + standInClose
	history := render()
	asUser := render(Message{Role: "user", Content: standIn})
	turn, keepsHistory := strings.CutPrefix(render(Message{Role: "assistant", Content: standIn}), history)
	header, footer, found := strings.Cut(turn, standIn)
	if strings.HasPrefix(asUser, history) || !keepsHistory || !found || r.standInHeader == "" {
		return
	}
	// The known headers start at the role's name. What comes before that name must be the same for all roles.
	beforeRole, endsAlike := strings.CutSuffix(asUser, r.standInHeader+standIn+footer)
	shared := len(header)
	for !strings.HasSuffix(beforeRole, header[:shared]) {
		shared--
	}
	if endsAlike && shared > 0 {
		r.standInRole = "assistant"
		r.standInHeader = header[shared:]
	}
}

var errLateSystemLost = errors.New("the chat template cannot show a system message that is not first")
