package chat

import (
	"encoding/json"
	"regexp"
	"strings"
	"time"

	"lathe/internal/chat/reply"
)

// traits is what a template does with conversations, found by rendering small ones.
type traits struct {
	format  reply.Format
	efforts efforts

	hidesTools     bool // it does not show the tools
	hidesCalls     bool // it does not show past calls, so Fit writes them
	oneCall        bool // it shows at most one call of a message
	needsUser      bool // it refuses a conversation without a user's message
	takesReasoning bool // it shows reasoning_content, and does not look for reasoning in the content

	imageRoles []string // of the messages in which it shows images

	systemInPlace  bool   // it shows a later system message where it stands
	leadingSystems bool   // it shows a second leading system message as one
	userHeader     string // the end of what opens a user's turn, if systemHeader can take its place
	systemHeader   string
}

var (
	probeTools = []json.RawMessage{json.RawMessage(`{"type": "function", "function": {"name": "probe_tool", "description": "Probes.",
		"parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}}}`)}

	probeSystem = Message{Role: "system", Content: "PROBE_SYSTEM"}
	probeAside  = Message{Role: "system", Content: "PROBE_ASIDE"}
	probeUser   = Message{Role: "user", Content: "PROBE_USER"}
	probeAnswer = Message{Role: "assistant", Content: "PROBE_ANSWER"}
	probeResult = Message{Role: "tool", Content: "PROBE_RESULT", ToolCallID: "probe0001"}
	probeCalls  = []ToolCall{
		{ID: "probe0001", Name: "first_call", Arguments: `{"key": "value"}`},
		{ID: "probe0002", Name: "second_call", Arguments: `{"key": "value"}`},
	}
)

var callPatterns = []struct {
	calls   reply.Calls
	pattern *regexp.Regexp
}{
	{reply.QwenXML, regexp.MustCompile(`<tool_call>\s*<function=first_call>\s*<parameter=key>`)},
	{reply.GLM, regexp.MustCompile(`<tool_call>first_call\s*<arg_key>key</arg_key>`)},
	{reply.Hermes, regexp.MustCompile(`<tool_call>\s*\{\s*"(name|arguments)"`)},
	{reply.Llama, regexp.MustCompile(`\{"name": "first_call", "parameters": \{`)},
}

// Format returns how the template's model writes reasoning and calls.
func (t *Template) Format() reply.Format { return t.traits().format }

// probe returns the prompt, or nothing if the template refuses the conversation.
func (t *Template) probe(tools []json.RawMessage, variables map[string]json.RawMessage, messages ...Message) string {
	prompt, _ := t.render(Conversation{Messages: messages, Tools: tools},
		Options{AddGenerationPrompt: true, Variables: variables, Now: time.Unix(0, 0)})
	return prompt
}

func (t *Template) findTraits(source string) *traits {
	r := &traits{efforts: t.findEfforts(source), imageRoles: t.findImageRoles()}
	r.format.Reasoning = strings.Contains(source, reply.ThinkClose) || strings.Contains(source, reply.ThinkOpen)
	r.needsUser = t.probe(probeTools, nil, probeSystem) == "" && t.probe(probeTools, nil, probeSystem, probeUser) != ""

	thinking := map[string]json.RawMessage{ThinkingVariable: json.RawMessage("true")}
	apart := t.probe(nil, thinking, probeUser, Message{Role: "assistant", Reasoning: "PROBE_THOUGHT", Content: "."})
	inline := t.probe(nil, thinking, probeUser, Message{Role: "assistant", Content: reply.ThinkOpen + "PROBE_THOUGHT" + reply.ThinkClose + "."})
	r.takesReasoning = r.format.Reasoning && strings.Contains(apart, "PROBE_THOUGHT") && inline != apart

	t.findCallTraits(r)
	t.findSystemTraits(r)
	return r
}

func (t *Template) findCallTraits(r *traits) {
	one := t.probe(probeTools, nil, probeUser, Message{Role: "assistant", ToolCalls: probeCalls[:1]}, probeResult)
	for _, p := range callPatterns {
		if p.pattern.MatchString(one) {
			r.format.Calls = p.calls
			break
		}
	}
	if strings.Contains(one, "first_call") {
		two := t.probe(probeTools, nil, probeUser, Message{Role: "assistant", ToolCalls: probeCalls}, probeResult)
		r.oneCall = !strings.Contains(two, "second_call")
		return
	}
	r.hidesTools = !strings.Contains(t.probe(probeTools, nil, probeUser), "probe_tool")
	if r.hidesTools || r.format.Calls == reply.Hermes {
		r.hidesCalls, r.format.Calls = true, reply.Hermes
	}
}

func (t *Template) findSystemTraits(r *traits) {
	later := t.probe(nil, nil, probeSystem, probeUser, probeAnswer, probeAside, probeUser)
	r.systemInPlace = strings.Index(later, probeAside.Content) > strings.Index(later, probeAnswer.Content)

	// Llama's template takes the message after the first for the user's, whatever its role.
	second := t.probe(probeTools, nil, probeSystem, probeAside, probeUser)
	r.leadingSystems = r.systemInPlace && strings.Contains(second, probeAside.Content) &&
		second != t.probe(probeTools, nil, probeSystem, Message{Role: "user", Content: probeAside.Content}, probeUser)

	before, _, _ := strings.Cut(t.probe(nil, nil, probeSystem, probeUser), probeUser.Content)
	if at := strings.LastIndex(before, "user"); at >= 0 && at > strings.Index(before, probeSystem.Content) {
		if header := "system" + before[at+len("user"):]; strings.Contains(before, header) {
			r.userHeader, r.systemHeader = before[at:], header
		}
	}
}
