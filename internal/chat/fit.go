package chat

import (
	"encoding/json"
	"slices"
	"strings"

	"lathe/internal/chat/reply"
)

// Fit adapts a request to what the template can show. The result holds internal marks, so it must be passed only
// to Render, CheckShown and StablePrefixLen. effort is empty or one of EffortNames. Fit does not modify its
// arguments.
func (t *Template) Fit(c Conversation, o Options, effort string) (Conversation, Options) {
	r := t.traits()
	o.Variables = r.efforts.apply(o.Variables, effort)
	o.ignoredError = t.orderError
	o.calls = r.format.Calls
	if len(c.Messages) == 0 {
		return c, o
	}
	c.Messages = slices.Clone(c.Messages)
	for i := range c.Messages {
		c.Messages[i].ToolCalls = slices.Clone(c.Messages[i].ToolCalls)
	}
	dropAddedNulls(c.Messages, r.format.Calls, c.Tools)
	// Marking comes first, because the steps below join a client's text with markup of their own.
	c, o = t.markLiterals(c, o)
	c.Messages = r.normalize(c.Messages, o.ContinueFinalMessage)
	c.Messages = t.showOmitted(c.Messages, c.Tools)
	c.Messages = r.arrange(c.Messages)
	return c, o
}

// normalize removes the differences between clients: in the name of the system role, in where they put
// reasoning, and in the order and the ids of tool results.
func (r *traits) normalize(messages []Message, continueFinal bool) []Message {
	complete := len(messages) // the number of messages that the reply does not continue
	if continueFinal {
		complete--
	}
	for i := range messages {
		m := &messages[i]
		if m.Role == "developer" {
			m.Role = "system"
		}
		if r.takesReasoning && i < complete {
			m.liftReasoning(r.format.Reasoning)
		}
		if r.inlinesReasoning {
			m.inlineReasoning(r.format.Reasoning)
		}
	}
	history := messages[:complete:complete]
	continued := messages[complete:]
	if r.refusesEmptyReply && slices.ContainsFunc(history, func(m Message) bool { return m.Role != "assistant" }) {
		history = slices.DeleteFunc(history, func(m Message) bool {
			return m.Role == "assistant" && m.Content == "" && m.Reasoning == "" && len(m.ToolCalls) == 0
		})
	}
	if r.format.Calls == reply.Harmony || r.format.Calls == reply.Gemma {
		history = joinTextToCalls(history)
	}
	messages = append(r.pairResults(history), continued...)
	if r.nineCharacterIDs {
		shortenCallIDs(messages)
	}
	if r.numberedIDs {
		numberCallIDs(messages)
	}
	return messages
}

// showOmitted moves whatever the template would leave out into messages that the template shows.
func (t *Template) showOmitted(messages []Message, tools []json.RawMessage) []Message {
	r := t.traits()
	omits := r.withoutTools
	if len(tools) > 0 {
		omits = r.withTools
	}
	hidesSystem := omits.hidesSystem || omits.systemNeedsLastUser && messages[len(messages)-1].Role != "user"
	if !r.leadingSystems || hidesSystem {
		messages = joinLeadingSystems(messages)
	}
	if len(tools) > 0 {
		if (r.hidesTools || r.toolsNeedSystem) && messages[0].Role != "system" {
			messages = slices.Insert(messages, 0, Message{Role: "system"})
		}
		if r.hidesTools || t.switchHidesTools(messages[0]) {
			messages = r.describeTools(messages, tools)
		}
	}
	// Granite has a format of its own for calls, and a role for results. Other templates that hide calls get
	// both in the Hermes format.
	isGranite := r.format.Calls == reply.Granite
	switch {
	case omits.hidesCalls && isGranite:
		messages = writeCalls(messages, graniteCalls)
	case omits.hidesCalls:
		messages = writeCalls(messages, hermesCalls)
	}
	if r.oneCall {
		messages = splitCalls(messages)
	}
	if omits.hidesResults || omits.hidesCalls && !isGranite {
		messages = writeResults(messages)
	}
	if r.splitsText {
		messages = splitTextFromCalls(messages)
	}
	if hidesSystem {
		messages = foldSystems(messages)
	}
	return messages
}

// switchHidesTools reports whether a word in the first message makes the template leave out the tools, as
// "/system_override" in a system message does with SmolLM3's.
func (t *Template) switchHidesTools(first Message) bool {
	if first.Role != "system" {
		return false
	}
	var switches []string
	for _, cut := range t.traits().cuts {
		if strings.Contains(first.Content, cut) {
			switches = append(switches, cut)
		}
	}
	if len(switches) == 0 {
		return false
	}
	prompt := t.probe(probeTools, nil, Message{Role: "system", Content: strings.Join(switches, " ")}, probeUser)
	return prompt != "" && !strings.Contains(prompt, "probe_tool")
}

// arrange meets the template's demands on where images, user messages and system messages may appear.
func (r *traits) arrange(messages []Message) []Message {
	if slices.Contains(r.imageRoles, "user") && !slices.Contains(r.imageRoles, "tool") {
		messages = moveResultImages(messages)
	}
	if r.needsUser && !slices.ContainsFunc(messages, func(m Message) bool { return m.Role == "user" }) {
		messages = slices.Insert(messages, leadingSystems(messages), Message{Role: "user"})
	}
	if !r.systemInPlace {
		for i := 1; i < len(messages); i++ {
			messages[i].lateSystem = messages[i].Role == "system"
		}
	}
	return messages
}

// liftReasoning moves reasoning from the start of the content to the Reasoning field. Clients such as Open WebUI
// leave it in the content.
func (m *Message) liftReasoning(format reply.ReasoningFormat) {
	if rest, ok := strings.CutPrefix(m.Content, format.Open); ok && m.Role == "assistant" && m.Reasoning == "" {
		if reasoning, answer, ok := strings.Cut(rest, format.Close); ok && !hasImage(reasoning) {
			m.Reasoning = reasoning
			m.Content = strings.TrimLeft(answer, "\n")
		}
	}
}

// inlineReasoning moves an assistant's reasoning to the start of its content, between the markers.
func (m *Message) inlineReasoning(format reply.ReasoningFormat) {
	if m.Role == "assistant" && m.Reasoning != "" {
		m.Content = format.Open + m.Reasoning + format.Close + m.Content
		m.Reasoning = ""
	}
}

func leadingSystems(messages []Message) int {
	n := 0
	for n < len(messages) && messages[n].Role == "system" {
		n++
	}
	return n
}

func joinLeadingSystems(messages []Message) []Message {
	n := leadingSystems(messages)
	if n < 2 {
		return messages
	}
	texts := make([]string, n)
	for i := range texts {
		texts[i] = messages[i].Content
	}
	messages[n-1].Content = strings.Join(texts, "\n\n")
	return messages[n-1:]
}

// foldSystems turns system messages into user messages, for a template that shows no system message. Adjacent
// user messages are joined with them, because such templates often demand that roles alternate.
func foldSystems(messages []Message) []Message {
	var folded []Message
	for len(messages) > 0 {
		n := 0
		var texts []string
		hasSystem := false
		for ; n < len(messages) && (messages[n].Role == "system" || messages[n].Role == "user"); n++ {
			hasSystem = hasSystem || messages[n].Role == "system"
			if messages[n].Content != "" {
				texts = append(texts, messages[n].Content)
			}
		}
		n = max(n, 1)
		if hasSystem {
			folded = append(folded, Message{Role: "user", Content: strings.Join(texts, "\n\n")})
		} else {
			folded = append(folded, messages[:n]...)
		}
		messages = messages[n:]
	}
	return folded
}

// splitTextFromCalls moves the text of a message that has calls into a separate message before the calls.
func splitTextFromCalls(messages []Message) []Message {
	var split []Message
	for _, m := range messages {
		if len(m.ToolCalls) > 0 && strings.TrimSpace(m.Content) != "" {
			split = append(split, Message{Role: m.Role, Content: m.Content, Reasoning: m.Reasoning, Name: m.Name})
			m.Content, m.Reasoning = "", ""
		}
		split = append(split, m)
	}
	return split
}

// splitCalls gives each call a message of its own, followed by its result.
func splitCalls(messages []Message) []Message {
	var split []Message
	for len(messages) > 0 {
		m := messages[0]
		messages = messages[1:]
		if len(m.ToolCalls) < 2 {
			split = append(split, m)
			continue
		}
		var results []Message
		for ; len(messages) > 0 && messages[0].Role == "tool"; messages = messages[1:] {
			results = append(results, messages[0])
		}
		// Results without ids, or with the same one, pair up in order.
		waiting := map[string][]int{}
		for i, result := range results {
			waiting[result.ToolCallID] = append(waiting[result.ToolCallID], i)
		}
		placed := make([]bool, len(results))
		for call := range slices.Chunk(m.ToolCalls, 1) {
			m.ToolCalls = call
			split = append(split, m)
			m.Content, m.Reasoning = "", ""
			if queue := waiting[call[0].ID]; len(queue) > 0 {
				split = append(split, results[queue[0]])
				placed[queue[0]] = true
				waiting[call[0].ID] = queue[1:]
			}
		}
		for i, result := range results {
			if !placed[i] {
				split = append(split, result)
			}
		}
	}
	return split
}
