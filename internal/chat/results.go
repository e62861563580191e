package chat

import (
	"fmt"
	"slices"
	"strings"
)

// A round is a run of assistant messages, together with the messages that follow it up to the next assistant
// message.
type round struct {
	replies []Message
	results []Message
	others  []Message
}

// pairResults puts each round's results right after their calls, in the order of the calls. Most templates
// show no ids, so the model pairs the first result with the first call.
func (r *traits) pairResults(messages []Message) []Message {
	if !slices.ContainsFunc(messages, func(m Message) bool { return m.Role == "tool" }) {
		return messages
	}
	paired := make([]Message, 0, len(messages))
	knownIDs := map[string]bool{}
	for len(messages) > 0 {
		var next round
		n := 0
		for ; n < len(messages) && messages[n].Role == "assistant"; n++ {
			next.replies = append(next.replies, messages[n])
		}
		for ; n < len(messages) && messages[n].Role != "assistant"; n++ {
			if messages[n].Role == "tool" {
				next.results = append(next.results, messages[n])
			} else {
				next.others = append(next.others, messages[n])
			}
		}
		if calls := next.calls(knownIDs); len(calls) == 0 || len(next.results) == 0 {
			paired = append(paired, messages[:n]...)
		} else {
			answers, extra := r.matchResults(calls, next.results, knownIDs)
			r.labelResults(calls, answers, len(paired))
			paired = next.appendTo(paired, answers, extra)
		}
		messages = messages[n:]
	}
	return paired
}

// joinTextToCalls moves the assistant messages that stand between calls and their results into the message with the
// calls. It is for templates that show a result only if it directly follows its call.
func joinTextToCalls(messages []Message) []Message {
	var joined []Message
	caller := -1 // the index in joined of a message with calls, if only the assistant's text has followed it
	for _, m := range messages {
		if m.Role == "tool" && caller >= 0 {
			joined[caller].Content = joinParts(joined[caller:], func(m Message) string { return m.Content })
			joined[caller].Reasoning = joinParts(joined[caller:], func(m Message) string { return m.Reasoning })
			joined = joined[:caller+1]
		}
		switch {
		case m.Role != "assistant":
			caller = -1
		case len(m.ToolCalls) > 0:
			caller = len(joined)
		}
		joined = append(joined, m)
	}
	return joined
}

// joinParts joins one part of each message with newlines, and leaves out the parts that are empty.
func joinParts(messages []Message, part func(Message) string) string {
	var texts []string
	for _, m := range messages {
		if text := part(m); text != "" {
			texts = append(texts, text)
		}
	}
	return strings.Join(texts, "\n")
}

// calls returns the round's calls, which the caller may change, and adds their ids to knownIDs.
func (d *round) calls(knownIDs map[string]bool) (calls []*ToolCall) {
	for i := range d.replies {
		m := &d.replies[i]
		for j := range m.ToolCalls {
			calls = append(calls, &m.ToolCalls[j])
			if id := m.ToolCalls[j].ID; id != "" {
				knownIDs[id] = true
			}
		}
	}
	return calls
}

// matchResults returns each call's result or nil, and the results that belong to none of the calls.
func (r *traits) matchResults(calls []*ToolCall, results []Message, knownIDs map[string]bool) (answers []*Message,
	extra []Message) {
	// Calls that share an id are answered in order. An id that all of them share counts as none.
	waiting := map[string][]int{}
	for i, call := range calls {
		waiting[call.ID] = append(waiting[call.ID], i)
	}
	answers = make([]*Message, len(calls))
	answered := map[string]int{}
	repeats := map[int][]string{}
	var anonymous []*Message
	for i := range results {
		result := &results[i]
		id := result.ToolCallID
		call, isRepeat := answered[id]
		switch queue := waiting[id]; {
		case !knownIDs[id], len(queue) > 1 && len(queue) == len(calls):
			anonymous = append(anonymous, result)
		case len(queue) > 0:
			answers[queue[0]] = result
			answered[id] = queue[0]
			waiting[id] = queue[1:]
		case isRepeat && len(calls) > 1 && !r.pairsByID:
			// As a separate message, a second result for one call would look like the result of the next call.
			repeats[call] = append(repeats[call], result.Content)
		default:
			extra = append(extra, *result)
		}
	}
	for call, texts := range repeats {
		answers[call].Content += "\n" + strings.Join(texts, "\n")
	}
	anonymous = matchByName(calls, answers, anonymous)
	for i := range answers {
		if answers[i] == nil && len(anonymous) > 0 {
			answers[i] = anonymous[0]
			anonymous = anonymous[1:]
		}
	}
	for _, result := range anonymous {
		extra = append(extra, *result)
	}

	// An empty result takes the place of a missing one, so that the later results still line up with their
	// calls.
	followed := len(extra) > 0
	for i := len(answers) - 1; i >= 0 && !r.pairsByID; i-- {
		if answers[i] == nil && followed {
			answers[i] = &Message{Role: "tool"}
		}
		followed = answers[i] != nil
	}
	return answers, extra
}

// matchByName gives each result that names its tool to the first call of that tool without an answer.
// It returns the other results.
func matchByName(calls []*ToolCall, answers, results []*Message) (others []*Message) {
	waiting := map[string][]int{}
	for i, call := range calls {
		if answers[i] == nil && call.Name != "" {
			waiting[call.Name] = append(waiting[call.Name], i)
		}
	}
	for _, result := range results {
		queue := waiting[result.Name]
		if len(queue) == 0 {
			others = append(others, result)
			continue
		}
		answers[queue[0]] = result
		waiting[result.Name] = queue[1:]
	}
	return others
}

// labelResults gives results the id and the name that the template needs to pair them with their calls. position
// is the round's index among the messages, and makes new ids unique.
func (r *traits) labelResults(calls []*ToolCall, answers []*Message, position int) {
	mayReplaceIDs := !r.printsIDs || r.nineCharacterIDs || r.numberedIDs
	used := map[string]bool{"": true}
	for i, call := range calls {
		if used[call.ID] && mayReplaceIDs {
			call.ID = fmt.Sprintf("call-%d-%d", position, i)
		}
		used[call.ID] = true
		result := answers[i]
		if result == nil {
			continue
		}
		if result.ToolCallID == "" || mayReplaceIDs {
			result.ToolCallID = call.ID
		}
		if result.Name == "" && r.needsResultName {
			result.Name = call.Name
		}
	}
}

// appendTo appends the round to messages. If a client split the calls over several messages, each message is
// followed by its own results, unless the round would then end with an assistant message.
func (d *round) appendTo(messages []Message, answers []*Message, extra []Message) []Message {
	interleave := len(d.replies[len(d.replies)-1].ToolCalls) > 0 && answers[len(answers)-1] != nil
	appendAnswers := func(n int) {
		for _, result := range answers[:n] {
			if result != nil {
				messages = append(messages, *result)
			}
		}
		answers = answers[n:]
	}
	for _, m := range d.replies {
		messages = append(messages, m)
		if interleave {
			appendAnswers(len(m.ToolCalls))
		}
	}
	appendAnswers(len(answers))
	messages = append(messages, extra...)
	return append(messages, d.others...)
}
