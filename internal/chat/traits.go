package chat

import (
	"encoding/json"
	"regexp"
	"strings"
	"time"

	"lathe/internal/chat/reply"
)

// traits describes how a chat template treats conversations. It is found by probing, which means rendering small
// conversations and reading the prompts. In the comments on its fields, "it" is the template.
type traits struct {
	format  reply.Format
	efforts efforts

	withTools, withoutTools omissions

	hidesTools         bool // it does not show the tools, so Fit describes them in the system message
	toolsNeedSystem    bool // it shows the tools only in a system message
	showsTextWithCalls bool // it shows the text and the calls of one message
	splitsText         bool // it shows the text beside a call only as a message of its own
	oneCall            bool // it shows at most one call of a message
	needsUser          bool // it refuses a conversation without a user's message
	refusesEmptyReply  bool // it refuses an assistant message with no content and no calls
	takesReasoning     bool // it shows reasoning_content, and does not look for reasoning in the content
	inlinesReasoning   bool // it expects reasoning at the start of the content

	printsIDs        bool           // it shows the id of a call or of a result
	pairsByID        bool           // it shows both, so the model need not pair them by position
	nineCharacterIDs bool           // it demands ids of nine letters and digits
	numberedIDs      bool           // its model expects ids that hold the tool's name and the call's number
	needsResultName  bool           // it fails or makes a name up if a result does not name its tool
	argumentFrame    *argumentFrame // nil if none was found

	samples string   // rendered probes, which hold even the markup that it builds from pieces
	cuts    []string // the strings that it replaces or splits on

	imageRoles []string // the roles of the messages in which it shows images

	systemInPlace  bool   // it shows a later system message in its place
	leadingSystems bool   // it shows a second leading system message as a system message
	standInRole    string // the role of the message that stands in for a late system message
	standInHeader  string // the end of that message's header, if systemHeader can replace it
	systemHeader   string
}

// omissions lists what a template leaves out, which Fit then writes into messages that the template shows. Some
// templates behave differently when they are given tools, so traits holds two of these.
type omissions struct {
	hidesSystem, hidesCalls, hidesResults bool
	// systemNeedsLastUser says that the system message is shown only if the last message is a user's, as in
	// Mistral Nemo's template.
	systemNeedsLastUser bool
}

func probeTool(name string) json.RawMessage {
	return json.RawMessage(`{"type": "function", "function": {"name": "` + name + `", "description": "Probes.",
		"parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}},
		"required": ["key"]}}}`)
}

var (
	probeTools = []json.RawMessage{probeTool("probe_tool")}

	probeSystem     = Message{Role: "system", Content: "PROBE_SYSTEM"}
	probeLateSystem = Message{Role: "system", Content: "PROBE_ASIDE"}
	probeUser       = Message{Role: "user", Content: "PROBE_USER"}
	probeAnswer     = Message{Role: "assistant", Content: "PROBE_ANSWER"}
	probeResult     = Message{Role: "tool", Content: "PROBE_RESULT", ToolCallID: "probe0001"}
	probeCaller     = Message{Role: "assistant", ToolCalls: probeCalls[:1]}
	probeCalls      = []ToolCall{
		{ID: "probe0001", Name: "first_call", Arguments: `{"key": "first_value"}`},
		{ID: "probe0002", Name: "second_call", Arguments: `{"key": "second_value"}`},
	}
)

var callPatterns = []struct {
	calls   reply.CallFormat
	pattern *regexp.Regexp
}{
	{reply.QwenXML, regexp.MustCompile(`<tool_call>\s*<function=first_call>\s*<parameter=key>`)},
	{reply.MiniMax, regexp.MustCompile(`<minimax:tool_call>\s*<invoke name="first_call">`)},
	{reply.DeepSeekV3, regexp.MustCompile(`<｜tool▁call▁begin｜>function<｜tool▁sep｜>first_call`)},
	{reply.DeepSeekV31, regexp.MustCompile(`<｜tool▁call▁begin｜>first_call<｜tool▁sep｜>`)},
	{reply.DeepSeekV32, regexp.MustCompile(`<｜DSML｜function_calls>\s*<｜DSML｜invoke name="first_call">`)},
	{reply.DeepSeekV4, regexp.MustCompile(`<｜DSML｜tool_calls>\s*<｜DSML｜invoke name="first_call">`)},
	{reply.Kimi, regexp.MustCompile(`<\|tool_call_begin\|>[^<]*<\|tool_call_argument_begin\|>`)},
	{reply.Harmony, regexp.MustCompile(`to=functions\.first_call`)},
	{reply.Gemma, regexp.MustCompile(`<\|tool_call>call:first_call\{`)},
	{reply.GLM45, regexp.MustCompile(`<tool_call>first_call\n<arg_key>key</arg_key>\n`)},
	{reply.GLM, regexp.MustCompile(`<tool_call>first_call\s*<arg_key>key</arg_key>`)},
	{reply.Mistral, regexp.MustCompile(`\[TOOL_CALLS\]\s*first_call`)},
	{reply.MistralList, regexp.MustCompile(`\[TOOL_CALLS\]\s*\[`)},
	// Granite's own template drops calls, but its default system message tells the model how to write them.
	{reply.Granite, regexp.MustCompile(`(?s)<\|start_of_role\|>.*<\|tool_call\|>`)},
	{reply.Hermes, regexp.MustCompile(`<tool_call>\s*\{\s*"(name|arguments)"`)},
	{reply.Llama, regexp.MustCompile(`\{"name": "first_call", "parameters": \{`)},
}

// Format returns how the template's model writes reasoning and calls.
func (t *Template) Format() reply.Format { return t.traits().format }

// probe renders a small conversation. It returns "" if the template refuses the conversation.
func (t *Template) probe(tools []json.RawMessage, variables map[string]json.RawMessage, messages ...Message) string {
	o := Options{AddGenerationPrompt: true, Variables: variables, Now: time.Unix(0, 0), ignoredError: t.orderError}
	prompt, _ := t.render(Conversation{Messages: messages, Tools: tools}, o)
	return prompt
}

func (t *Template) findTraits(reasoning reply.ReasoningFormat) *traits {
	source := t.source
	r := &traits{efforts: t.findEfforts(source), imageRoles: t.findImageRoles(), cuts: findCuts(source)}
	r.format.Reasoning = reasoning
	r.needsUser = t.probe(probeTools, nil, probeSystem) == "" && t.probe(probeTools, nil, probeSystem, probeUser) != ""
	r.refusesEmptyReply = t.probe(nil, nil, probeUser, Message{Role: "assistant"}, probeUser) == "" &&
		t.probe(nil, nil, probeUser, probeAnswer, probeUser) != ""

	thinking := map[string]json.RawMessage{ThinkingVariable: json.RawMessage("true")}
	apart := t.probe(nil, thinking, probeUser, Message{Role: "assistant", Reasoning: "PROBE_THOUGHT", Content: "."})
	inline := t.probe(nil, thinking, probeUser,
		Message{Role: "assistant", Content: reasoning.Open + "PROBE_THOUGHT" + reasoning.Close + "."})
	r.takesReasoning = reasoning.MayBeInline() && strings.Contains(apart, "PROBE_THOUGHT") && inline != apart
	// Mistral's templates ignore reasoning_content. They take reasoning as a part of the content.
	r.inlinesReasoning = reasoning == reply.MistralThink && !strings.Contains(apart, "PROBE_THOUGHT")

	r.withTools = t.findOmissions(probeTools)
	r.withoutTools = t.findOmissions(nil)
	t.findCallTraits(r)
	t.findSystemTraits(r)
	if r.format.Calls == reply.Harmony {
		r.oneCall = true // the model ends its reply at a call
		r.splitsText = false
		r.systemHeader = strings.Replace(r.systemHeader, "system", "developer", 1)
	}

	r.samples = apart + t.probe(nil, nil, probeSystem, probeUser, probeAnswer, probeUser) +
		t.probe(probeTools, nil, probeUser, probeCaller, probeResult)
	if r.hidesTools || r.withTools != (omissions{}) || r.withoutTools != (omissions{}) {
		r.samples += toolsIntroduction + toolsInstructions
	}
	return r
}

func (t *Template) findOmissions(tools []json.RawMessage) (o omissions) {
	round := t.probe(tools, nil, probeUser, probeCaller, probeResult)
	o.hidesCalls = !showsFirstCall(round)
	o.hidesResults = !strings.Contains(round, probeResult.Content)
	o.hidesSystem = !strings.Contains(t.probe(tools, nil, probeSystem, probeUser), probeSystem.Content)
	o.systemNeedsLastUser = !o.hidesCalls && !o.hidesResults &&
		!strings.Contains(t.probe(tools, nil, probeSystem, probeUser, probeCaller, probeResult), probeSystem.Content)
	return o
}

// showsFirstCall also looks for the argument, because Kimi's template shows a call's id in place of its name.
func showsFirstCall(prompt string) bool {
	return strings.Contains(prompt, "first_call") || strings.Contains(prompt, "first_value")
}

var madeUpName = regexp.MustCompile(`None|null|unknown`)

func (t *Template) findCallTraits(r *traits) {
	r.argumentFrame = t.findArgumentFrame()
	one := t.probe(probeTools, nil, probeUser, probeCaller, probeResult)
	for _, p := range callPatterns {
		if p.pattern.MatchString(one) {
			r.format.Calls = p.calls
			break
		}
	}
	alone := strings.Contains(t.probe(probeTools, nil, probeUser), "probe_tool")
	r.toolsNeedSystem = !alone &&
		strings.Contains(t.probe(probeTools, nil, Message{Role: "system"}, probeUser), "probe_tool")
	r.hidesTools = !alone && !r.toolsNeedSystem
	// Fit teaches the template's own format if it can. Otherwise it teaches Hermes, and past calls must match.
	if r.hidesTools && nativeExample(r.format.Calls) == "" {
		r.withTools.hidesCalls = r.withTools.hidesCalls || r.format.Calls != reply.Hermes
		r.format.Calls = reply.Hermes
	}

	ids := strings.Count(one, probeResult.ToolCallID)
	r.printsIDs = ids > 0
	r.nineCharacterIDs = r.printsIDs && r.format.Calls.IsMistral()
	r.numberedIDs = r.format.Calls == reply.Kimi
	r.pairsByID = ids > 1 && !r.withTools.hidesCalls
	named := probeResult
	named.Name = probeCalls[0].Name
	withName := t.probe(probeTools, nil, probeUser, probeCaller, named)
	r.needsResultName = len(madeUpName.FindAllString(one, -1)) > len(madeUpName.FindAllString(withName, -1))
	if !showsFirstCall(one) {
		return
	}

	two := t.probe(probeTools, nil, probeUser, Message{Role: "assistant", ToolCalls: probeCalls}, probeResult)
	r.oneCall = !strings.Contains(two, "second_call") && !strings.Contains(two, "second_value")

	talking := probeCaller
	talking.Content = probeAnswer.Content
	together := t.probe(probeTools, nil, probeUser, talking, probeResult)
	apart := t.probe(probeTools, nil, probeUser, probeAnswer, probeCaller, probeResult,
		Message{Role: "assistant", Content: "."}, probeUser)
	showsBoth := func(prompt string) bool {
		return strings.Contains(prompt, probeAnswer.Content) && showsFirstCall(prompt)
	}
	r.showsTextWithCalls = showsBoth(together)
	r.splitsText = !r.showsTextWithCalls && showsBoth(apart)
}

func (t *Template) findSystemTraits(r *traits) {
	later := t.probe(nil, nil, probeSystem, probeUser, probeAnswer, probeLateSystem, probeUser)
	r.systemInPlace = strings.Index(later, probeLateSystem.Content) > strings.Index(later, probeAnswer.Content)

	// Llama's template takes the message after the first for the user's, whatever its role.
	second := t.probe(probeTools, nil, probeSystem, probeLateSystem, probeUser)
	r.leadingSystems = r.systemInPlace && strings.Contains(second, probeLateSystem.Content) &&
		second != t.probe(probeTools, nil, probeSystem,
			Message{Role: "user", Content: probeLateSystem.Content}, probeUser)

	before, _, _ := strings.Cut(t.probe(nil, nil, probeSystem, probeUser), probeUser.Content)
	if at := strings.LastIndex(before, "user"); at >= 0 && at > strings.Index(before, probeSystem.Content) {
		if header := "system" + before[at+len("user"):]; strings.Contains(before, header) {
			r.standInHeader = before[at:]
			r.systemHeader = header
		}
	}
	r.standInRole = "user"
	t.preferAssistantStandIn(r)
}
