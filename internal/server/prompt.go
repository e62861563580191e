package server

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"lathe/internal/chat"
)

// checkName accepts a served name, or none.
func (m *served) checkName(name string) error {
	if name == "" || slices.Contains(m.Names, name) {
		return nil
	}
	return &failure{
		status: http.StatusNotFound, param: "model", code: "model_not_found",
		message: fmt.Sprintf("the model %s does not exist; this server has %q", quote(name), m.Names[0]),
	}
}

func (m *served) checkIDs(param string, ids []int32) error {
	for _, id := range ids {
		if id < 0 || int(id) >= m.Vocab {
			return invalid(param, "holds the token id %d, but ids run from 0 to %d", id, m.Vocab-1)
		}
	}
	return nil
}

// render applies the chat template.
func (m *served) render(c chat.Conversation, o chat.Options) (string, error) {
	if m.Template == nil {
		return "", invalid("messages", "cannot be used: the model has no chat template; send a prompt to /v1/completions instead")
	}
	text, err := m.Template.Render(c, o)
	if err != nil {
		return "", invalid("messages", "could not be rendered by the chat template: %.1000s", err)
	}
	return text, nil
}

// encode tokenizes a prompt, unless its size alone shows that it cannot fit.
func (m *served) encode(param, text, salt string, addSpecial bool) ([]int32, error) {
	if len(text) > m.MaxLen*m.Tokenizer.MaxTokenBytes() {
		return nil, m.overflow(param, "the prompt has more than "+strconv.Itoa(m.MaxLen))
	}
	return m.pieces.Encode(text, salt, addSpecial), nil
}

// rewrite returns how many of a rendered conversation's ids its later turns will start with, where the
// engine needs to know.
func (m *served) rewrite(c chat.Conversation, o chat.Options, text string, ids []int32) int {
	if !m.Recurrent {
		return 0
	}
	n := len(ids)
	for lost := len(text) - m.Template.Kept(c, o, text); lost > 0 && n > 0; lost -= len(m.Tokenizer.Bytes(ids[n])) {
		n--
	}
	return n
}

// textBytes returns the size of the text that ids stand for, which can be a hundred times theirs.
func (m *served) textBytes(ids []int32) int {
	n := 0
	for _, id := range ids {
		n += len(m.Tokenizer.Bytes(id))
	}
	return n
}

// overflow has OpenAI's code and opening words, by which clients know to shorten a conversation.
func (m *served) overflow(param, detail string) error {
	return &failure{
		status: http.StatusBadRequest, param: param, code: "context_length_exceeded",
		message: fmt.Sprintf("This model's maximum context length is %d tokens, but %s.", m.MaxLen, detail),
	}
}

// replyLimit bounds the length of a reply.
type replyLimit struct {
	tokens int
	// param is the field that asked for it. A limit that nobody asked for shrinks to fit the context.
	param string
}

// prompt is a checked prompt, with room for its reply.
type prompt struct {
	ids       []int32
	maxTokens int
}

// fit checks ids, which came from the field param, and settles the length of their reply.
func (m *served) fit(param string, ids []int32, limit replyLimit) (prompt, error) {
	room := m.MaxLen - len(ids)
	switch {
	case len(ids) == 0:
		return prompt{}, invalid(param, "must hold at least one token")
	case room < min(limit.tokens, 1):
		return prompt{}, m.overflow(param, fmt.Sprintf("the prompt has %d, which leaves no room for a reply", len(ids)))
	case room < limit.tokens && limit.param != "":
		return prompt{}, m.overflow(limit.param, fmt.Sprintf("the prompt has %d and %s asks for %d more", len(ids), limit.param, limit.tokens))
	}
	return prompt{ids, min(limit.tokens, room)}, m.checkIDs(param, ids)
}
