package chat

import (
	"crypto/rand"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// This file keeps text from becoming control tokens. Before a conversation reaches the template, Fit puts
// literalMark after one character of everything that could spell a control token. The mark goes wherever
// the template moves that character, and hides the token from the template's own searches. Render then
// takes the marks out and lists the marked characters, which the tokenizer keeps out of control tokens.
// A mark that was not needed changes no id.

const literalMark = jinja.Mark

// attachmentMark is random and never reaches a prompt, so no client can learn it and forge a mark.
var attachmentMark = "ATTACHMENT" + rand.Text()

// Attachment wraps text that goes into a system message but was not written by that message's author, such as a
// document. The wrapped text cannot become a control token.
func Attachment(text string) string { return attachmentMark + text + attachmentMark }

// WithControlTokens returns a template whose prompts keep the given control tokens out of ordinary text.
// format is how the model's replies are parsed, which says what control tokens an earlier reply can hold.
func (t *Template) WithControlTokens(control []string, format reply.Format) *Template {
	guarded := *t
	if format.Reasoning != t.Format().Reasoning {
		guarded = *t.withReasoning(format.Reasoning)
	}
	guarded.spellings = newSpellings(control, t.source, t.compiled.Constants())
	guarded.replyFormat = format
	return &guarded
}

// IsMarkup reports whether token is markup that the template can write, or that Fit writes for the template. A
// plain word or whitespace is never markup, even if the template contains it.
func (t *Template) IsMarkup(token string) bool {
	if !strings.ContainsFunc(token, isPunctuation) {
		return false
	}
	return strings.Contains(t.source, token) || strings.Contains(t.traits().samples, token)
}

// literalMarker puts literal marks into one conversation.
type literalMarker struct {
	*spellings
	reasoning    reply.ReasoningFormat
	replyMarkers []string
	// shownAsText holds the control tokens that the model has so far been shown as ordinary text.
	shownAsText map[string]bool
}

// markLiterals marks the request so that control tokens can come only from system messages and from the markers
// that the model wrote in its own replies. It changes the elements of c.Messages.
func (t *Template) markLiterals(c Conversation, o Options) (Conversation, Options) {
	if t.spellings == nil {
		for i := range c.Messages {
			c.Messages[i].Content = strings.ReplaceAll(c.Messages[i].Content, attachmentMark, "")
		}
		return c, o
	}
	k := &literalMarker{spellings: t.spellings, reasoning: t.replyFormat.Reasoning,
		replyMarkers: t.replyFormat.Markers(), shownAsText: map[string]bool{}}
	if t.replyFormat.IsHarmony() {
		k.replyMarkers = nil // as tokens, they would have ended the message that holds them
	}
	c.Tools = k.objects(c.Tools)
	c.Documents = k.objects(c.Documents)
	o.Variables = maps.Clone(o.Variables)
	for name, value := range o.Variables {
		if !strings.HasSuffix(name, "_token") { // bos_token and the like are part of the template
			o.Variables[name] = json.RawMessage(k.json(string(value), k.neverToken))
		}
	}
	for i := range c.Messages {
		k.message(&c.Messages[i])
	}
	return c, o
}

// A tokenPolicy reports whether text that spells a control token should be encoded as that token.
type tokenPolicy func(token string) bool

func alwaysToken(string) bool { return true }

func (k *literalMarker) neverToken(token string) bool {
	k.shownAsText[token] = true
	return false
}

// tokenInReply infers how the model generated a marker, so that a reply which comes back hits the prefix cache.
// The model writes a marker such as <tool_call> as one token, unless it is quoting text that it was shown. The
// answer depends only on earlier messages, so a later turn does not change it.
func (k *literalMarker) tokenInReply(token string) bool {
	// As a token, Gemma's quote would have ended the string that holds it.
	return slices.Contains(k.replyMarkers, token) && !k.shownAsText[token] && token != reply.GemmaQuote
}

// tokenInReasoning is tokenInReply, except that a real closing marker would have ended the reasoning.
func (k *literalMarker) tokenInReasoning(token string) bool {
	return token != k.reasoning.Close && k.tokenInReply(token)
}

func (k *literalMarker) message(m *Message) {
	m.Name = k.mark(m.Name, k.neverToken)
	m.ToolCallID = k.mark(m.ToolCallID, k.neverToken)
	inReasoning := k.neverToken
	inArguments := k.neverToken
	switch m.Role {
	case "system", "developer":
		m.Content = k.systemContent(m.Content)
	case "assistant":
		m.Content = k.replyContent(m)
		inReasoning = k.tokenInReasoning
		inArguments = k.tokenInReply
	default:
		m.Content = k.content(m.Content, k.neverToken)
	}
	m.Reasoning = k.mark(m.Reasoning, inReasoning)
	for i := range m.ToolCalls {
		call := &m.ToolCalls[i]
		call.ID = k.mark(call.ID, k.neverToken)
		call.Name = k.mark(call.Name, k.neverToken)
		if arguments := plainArguments(call.Arguments); isObject(arguments) {
			call.Arguments = k.json(arguments, inArguments)
		} else {
			call.Arguments = k.looseJSON(arguments, inArguments)
		}
	}
}

// systemContent lets a system message spell control tokens, except in its attachments.
func (k *literalMarker) systemContent(content string) string {
	stretches := strings.Split(content, attachmentMark)
	for i, text := range stretches {
		if i%2 == 0 {
			stretches[i] = k.content(text, alwaysToken)
		} else {
			stretches[i] = k.content(text, k.neverToken)
		}
	}
	return strings.Join(stretches, "")
}

// replyContent marks an assistant's content. If the content starts with reasoning, the markers around the
// reasoning stay tokens.
func (k *literalMarker) replyContent(m *Message) string {
	rest, opens := strings.CutPrefix(m.Content, k.reasoning.Open)
	if !opens || m.Reasoning != "" || !k.reasoning.MayBeInline() {
		return k.content(m.Content, k.tokenInReply)
	}
	reasoning, answer, closes := strings.Cut(rest, k.reasoning.Close)
	marked := k.reasoning.Open + k.content(reasoning, k.tokenInReasoning)
	if closes {
		marked += k.reasoning.Close + k.content(answer, k.tokenInReply)
	}
	return marked
}

// content marks the text between images one piece at a time, because the template gets those pieces separately.
func (k *literalMarker) content(content string, isToken tokenPolicy) string {
	if !hasImage(content) {
		return k.mark(content, isToken)
	}
	var marked strings.Builder
	for text, number := range splitAtImages(content) {
		marked.WriteString(k.mark(text, isToken))
		if number != noImage {
			marked.WriteString(Image(number))
		}
	}
	return marked.String()
}

func (k *literalMarker) objects(objects []json.RawMessage) []json.RawMessage {
	marked := slices.Clone(objects)
	for i, object := range objects {
		marked[i] = json.RawMessage(k.json(string(object), k.neverToken))
	}
	return marked
}

// looseJSON marks arguments that are not a JSON object. They reach the prompt as they are, unless they were cut
// short and closeObject can complete them. The marks cover both cases.
func (k *literalMarker) looseJSON(text string, isToken tokenPolicy) string {
	if closed, ok := closeObject(text); ok {
		added := closed[len(text):]
		return strings.TrimSuffix(k.json(closed, isToken), added)
	}
	return k.mark(text, isToken)
}

// json marks every string and key in a JSON text. It looks at the decoded strings, because an escape such as
// \u003c can hide a control token that the template then writes out.
func (k *literalMarker) json(text string, isToken tokenPolicy) string {
	var marked strings.Builder
	copied := 0
	for start := 0; start < len(text); start++ {
		if text[start] != '"' {
			continue
		}
		end := stringEnd(text, start)
		value := gjson.Parse(text[start:end]).Str
		if changed := k.mark(value, isToken); changed != value {
			marked.WriteString(text[copied:start])
			marked.WriteString(jinja.Quote(changed))
			copied = end
		}
		start = end - 1
	}
	if copied == 0 {
		return text
	}
	marked.WriteString(text[copied:])
	return marked.String()
}

// stringEnd returns the offset after the JSON string that opens at start.
func stringEnd(text string, start int) int {
	for i := start + 1; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case '"':
			return i + 1
		}
	}
	return len(text)
}
