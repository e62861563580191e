package chat

import (
	"slices"
	"strings"

	"lathe/internal/chat/reply"
)

// Fit adapts a request to what the template can show, for Render and Kept. effort is empty or one of
// EffortNames. It does not change its arguments' memory.
func (t *Template) Fit(c Conversation, o Options, effort string) (Conversation, Options) {
	r := t.traits()
	o.Variables = r.efforts.apply(o.Variables, effort)
	if len(c.Messages) == 0 {
		return c, o
	}
	messages := slices.Clone(c.Messages)
	for i := range messages {
		m := &messages[i]
		if m.Role == "developer" {
			m.Role = "system"
		}
		if continued := o.ContinueFinalMessage && i == len(messages)-1; r.takesReasoning && !continued {
			m.liftReasoning()
		}
	}
	if !r.leadingSystems {
		messages = joinLeadingSystems(messages)
	}
	if r.hidesCalls && len(c.Tools) > 0 {
		messages = writeCalls(messages)
		if r.hidesTools {
			messages = describeTools(messages, c.Tools)
		}
	}
	if r.oneCall {
		messages = splitCalls(messages)
	}
	if slices.Contains(r.imageRoles, "user") && !slices.Contains(r.imageRoles, "tool") {
		messages = moveResultImages(messages)
	}
	if r.needsUser && !slices.ContainsFunc(messages, func(m Message) bool { return m.Role == "user" }) {
		messages = slices.Insert(messages, leadingSystems(messages), Message{Role: "user"})
	}
	if !r.systemInPlace {
		for i := 1; i < len(messages); i++ {
			messages[i].aside = messages[i].Role == "system"
		}
	}
	c.Messages = messages
	return c, o
}

// liftReasoning takes out of the content the reasoning that clients such as Open WebUI leave there.
func (m *Message) liftReasoning() {
	if rest, ok := strings.CutPrefix(m.Content, reply.ThinkOpen); ok && m.Role == "assistant" && m.Reasoning == "" {
		if reasoning, answer, ok := strings.Cut(rest, reply.ThinkClose); ok && !hasImage(reasoning) {
			m.Reasoning, m.Content = reasoning, strings.TrimLeft(answer, "\n")
		}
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

// splitCalls gives each call a message of its own, followed by its result.
func splitCalls(messages []Message) []Message {
	var split []Message
	for len(messages) > 0 {
		m := messages[0]
		if messages = messages[1:]; len(m.ToolCalls) < 2 {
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
				split, placed[queue[0]], waiting[call[0].ID] = append(split, results[queue[0]]), true, queue[1:]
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
