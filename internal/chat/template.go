package chat

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// Template is a checkpoint's chat template. It is safe for concurrent use.
type Template struct {
	source          string
	compiled        *jinja.Template
	specialTokens   map[string]string
	orderError      string // see findOrderError
	textArguments   bool   // see findTextArguments
	wantsTypeScript bool   // see typescript.go
	leadingImage    string // see findLeadingImage
	traits          func() *traits
	showsRegular    func() bool

	// These two are set by WithControlTokens.
	spellings   *spellings
	replyFormat reply.Format
}

// NewTemplate compiles a chat template. specialTokens holds variables such as bos_token and eos_token.
func NewTemplate(source string, specialTokens map[string]string) (*Template, error) {
	compiled, err := jinja.Compile(source)
	if err != nil {
		return nil, fmt.Errorf("chat template: %w", err)
	}
	t := &Template{source: source, compiled: compiled, specialTokens: maps.Clone(specialTokens)}
	t.wantsTypeScript = strings.Contains(source, typeScriptVariable)
	t.orderError = t.findOrderError()
	t.textArguments = t.findTextArguments()
	t.leadingImage = t.findLeadingImage()
	return t.withReasoning(reply.DetectReasoning(source)), nil
}

// Source returns what NewTemplate was given. The caller must not change the map.
func (t *Template) Source() (source string, specialTokens map[string]string) {
	return t.source, t.specialTokens
}

// ReadsClock reports whether a prompt may depend on Options.Now.
func (t *Template) ReadsClock() bool { return strings.Contains(t.source, "strftime_now") }

// withReasoning returns a template whose prompts use the given reasoning format in place of the detected one.
func (t *Template) withReasoning(reasoning reply.ReasoningFormat) *Template {
	changed := *t
	changed.traits = sync.OnceValue(func() *traits { return changed.findTraits(reasoning) })
	changed.showsRegular = sync.OnceValue(changed.findShowsRegular)
	return &changed
}

// Render returns the prompt for c. If the template does not show each image exactly once, the error is an
// *ImageError. The text of an error can be shown to the client.
func (t *Template) Render(c Conversation, o Options) (Prompt, error) {
	if err := checkImages(c.Messages, func(m *Message, _ int) bool {
		return !m.lateSystem && slices.Contains(t.traits().imageRoles, m.Role)
	}); err != nil {
		return Prompt{}, err
	}
	marked, err := t.renderMarked(c, o)
	if err != nil {
		return Prompt{}, err
	}
	prompt := unmark(marked)
	t.locateLeadingImages(prompt)
	times := map[int]int{}
	for _, s := range prompt.Images {
		times[s.Image]++
	}
	if err := checkImages(c.Messages, func(_ *Message, number int) bool { return times[number] == 1 }); err != nil {
		return Prompt{}, err
	}
	return prompt, nil
}

func (t *Template) renderMarked(c Conversation, o Options) (string, error) {
	if len(c.Messages) == 0 {
		return "", errors.New("the conversation has no messages")
	}
	if !o.ContinueFinalMessage {
		return t.renderWithLateSystems(c, o)
	}
	if o.AddGenerationPrompt {
		return "", errors.New("continue_final_message and add_generation_prompt cannot both be true")
	}
	c.Messages = slices.Clone(c.Messages)
	last := &c.Messages[len(c.Messages)-1]
	var content string // the text after the message's last image
	for text := range splitAtImages(last.Content) {
		content = text
	}
	last.Content += endMarker + " "
	prompt, err := t.renderWithLateSystems(c, o)
	if err != nil {
		return "", err
	}
	return cutAtMarker(prompt, content)
}

func (t *Template) render(c Conversation, o Options) (string, error) {
	switch o.calls {
	case reply.Harmony:
		return t.renderHarmony(c, o)
	case reply.Gemma:
		return t.renderGemma(c, o)
	}
	return t.renderInput(c, o)
}

func (t *Template) renderInput(c Conversation, o Options) (string, error) {
	in, err := t.newInput(c, o)
	if err != nil {
		return "", err
	}
	var prompt string
	if len(in.loose) > 0 {
		prompt, err = t.renderLooseCalls(in)
	} else {
		prompt, err = t.compiled.Render(in.Input)
	}
	if raised, ok := errors.AsType[jinja.RaisedError](err); ok {
		err = jinja.RaisedError(strings.ReplaceAll(string(raised), literalMark, ""))
	}
	if err != nil {
		return "", fmt.Errorf("chat template: %w", err)
	}
	return prompt, nil
}

// endMarker finds the end of the final message in the prompt. It is the word that transformers
// uses, so that a template which measures or searches the message sees the same text.
const endMarker = "CONTINUE_FINAL_MESSAGE_TAG"

func cutAtMarker(prompt, content string) (string, error) {
	at := strings.LastIndex(prompt, endMarker)
	if at < 0 || !strings.Contains(prompt, strings.TrimFunc(content, jinja.IsSpace)) {
		return "", errors.New("continue_final_message is set, but the chat template drops or changes the final message")
	}
	if strings.HasPrefix(prompt[at+len(endMarker):], " ") {
		return prompt[:at], nil
	}
	// The template trimmed the space after the marker, so it would also have trimmed the end of the message.
	return strings.TrimRightFunc(prompt[:at], jinja.IsSpace), nil
}

// StablePrefixLen returns how many bytes at the start of a conversation's prompt will be unchanged after a reply
// and a new user message. Many templates then drop earlier reasoning, or the text that opened the reply.
func (t *Template) StablePrefixLen(c Conversation, o Options, prompt string) int {
	c.Messages = slices.Clip(c.Messages)
	if !o.ContinueFinalMessage {
		c.Messages = append(c.Messages, Message{Role: "assistant", Content: "\u2400"})
	}
	c.Messages = append(c.Messages, Message{Role: "user", Content: "?"})
	o.ContinueFinalMessage = false
	later, err := t.renderWithLateSystems(c, o)
	if err != nil {
		return len(prompt)
	}
	later = unmark(later).Text
	n := 0
	for n < min(len(prompt), len(later)) && prompt[n] == later[n] {
		n++
	}
	return n
}
