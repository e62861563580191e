// Package reply knows how models write reasoning and tool calls. It parses a reply into events while the
// reply is generated, and it builds the grammar that enforces a request's tool choice.
//
// These always hold:
//   - The joined events do not depend on how the text was split into pieces, so streaming changes nothing.
//   - Parsing time is linear in the text.
//   - Text that turns out not to be a tool call, such as an example in a code fence, is delivered as text.
package reply

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Format is how one model writes its replies.
type Format struct {
	Reasoning ReasoningFormat
	Calls     CallFormat
}

// CallFormat is a way to write tool calls.
type CallFormat uint8

// The call formats that are parsed.
const (
	NoCalls     CallFormat = iota
	Hermes                 // <tool_call>{"name": "f", "arguments": {"k": 1}}</tool_call>
	QwenXML                // <tool_call><function=f><parameter=k>1</parameter></function></tool_call>
	GLM                    // <tool_call>f<arg_key>k</arg_key><arg_value>1</arg_value></tool_call>
	Llama                  // {"name": "f", "parameters": {"k": 1}}
	Granite                // <|tool_call|>[{"name": "f", "arguments": {"k": 1}}]
	Mistral                // [TOOL_CALLS]f[ARGS]{"k": 1}
	MistralList            // [TOOL_CALLS][{"name": "f", "arguments": {"k": 1}}]
	GLM45                  // GLM, with the name and each key and value on a line of its own
	MiniMax                // <minimax:tool_call><invoke name="f"><parameter name="k">1</parameter></invoke>…
	DeepSeekV3             // <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f, and JSON in a fence
	DeepSeekV31            // <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"k": 1}…
	DeepSeekV32            // <｜DSML｜function_calls><｜DSML｜invoke name="f">…
	DeepSeekV4             // <｜DSML｜tool_calls><｜DSML｜invoke name="f">…
	Kimi                   // <|tool_calls_section_begin|><|tool_call_begin|>functions.f:0…
	Harmony                // <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": 1}
	Gemma                  // <|tool_call>call:f{k:1}<tool_call|>
)

const (
	callOpen      = "<tool_call>"
	callClose     = "</tool_call>"
	functionOpen  = "<function="
	functionClose = "</function>"
	pythonTag     = "<|python_tag|>"
	graniteOpen   = "<|tool_call|>"
	mistralOpen   = "[TOOL_CALLS]"
	mistralID     = "[CALL_ID]"
	mistralArgs   = "[ARGS]"

	whitespace = " \t\r\n"
)

// callSyntax is the fixed text of a call format.
type callSyntax struct {
	parser  string   // the format's usual name for --tool-call-parser
	openers []string // each of these markers starts a call
	markers []string // the format's other markers
	// separator stands between two calls that each have an opener.
	separator string
	// padding is the number of newlines that chat templates put between text and a call.
	padding int
	// padsFirstCall says that chat templates write the padding even if no text comes before the call.
	padsFirstCall bool
	// tightReasoning says that chat templates put no newlines just inside the reasoning markers.
	tightReasoning bool

	tags  *tags  // nil if the arguments are JSON
	block *block // nil unless all calls stand between one pair of markers
}

var glmMarkers = []string{callClose, glmTags.keyOpen, glmTags.keyClose, glmTags.valueOpen, glmTags.valueClose}

var callSyntaxes = [...]callSyntax{
	NoCalls: {parser: "none", padding: 1},
	Hermes: {
		parser: "hermes", openers: []string{callOpen}, markers: []string{callClose}, separator: "\n", padding: 1,
	},
	QwenXML: {
		parser: "qwen3_xml", openers: []string{callOpen}, separator: "\n", padding: 2, tags: &qwenTags,
		markers: []string{callClose, functionOpen, functionClose, qwenTags.keyOpen, qwenTags.valueClose},
	},
	GLM: {
		parser: "glm47", openers: []string{callOpen}, markers: glmMarkers, padding: 1, tightReasoning: true,
		tags: &glmTags,
	},
	GLM45: {
		parser: "glm45", openers: []string{callOpen}, markers: glmMarkers, padding: 1, tightReasoning: true,
		tags: glmTags.onLines(), separator: "\n", padsFirstCall: true,
	},
	Llama: {parser: "llama3_json", openers: []string{pythonTag}, separator: "; ", padding: 1},
	// Granite 3.1 writes callOpen as ordinary text, although its template asks for the special token.
	Granite:     {parser: "granite", openers: []string{graniteOpen, callOpen}},
	Mistral:     {parser: "mistral", openers: []string{mistralOpen}, markers: []string{mistralID, mistralArgs}},
	MistralList: {parser: "mistral", openers: []string{mistralOpen}, markers: []string{mistralID, mistralArgs}},
	MiniMax:     miniMaxSyntax,
	DeepSeekV3:  deepSeekV3Syntax,
	DeepSeekV31: deepSeekV31Syntax,
	DeepSeekV32: dsmlSyntax("deepseek_v32", "function_calls"),
	DeepSeekV4:  dsmlSyntax("deepseek_v4", "tool_calls"),
	Kimi:        kimiSyntax,
	Harmony:     {parser: "openai"}, // its markers are those of HarmonyChannels
	Gemma:       gemmaSyntax,
}

// toolCallParsers holds the names of vLLM's --tool-call-parser.
var toolCallParsers = map[string]CallFormat{
	"hermes":       Hermes,
	"qwen3_json":   Hermes,
	"qwen3_xml":    QwenXML,
	"qwen3_coder":  QwenXML,
	"glm45":        GLM45,
	"glm47":        GLM,
	"llama3_json":  Llama,
	"llama4_json":  Llama,
	"granite":      Granite,
	"mistral":      Mistral,
	"minimax_m2":   MiniMax,
	"deepseek_v3":  DeepSeekV3,
	"deepseek_v31": DeepSeekV31,
	"deepseek_v32": DeepSeekV32,
	"deepseek_v4":  DeepSeekV4,
	"kimi_k2":      Kimi,
	"gemma4":       Gemma,
	"openai":       Harmony,
}

func (c CallFormat) syntax() *callSyntax { return &callSyntaxes[c] }

// String returns the format's usual name for --tool-call-parser.
func (c CallFormat) String() string { return c.syntax().parser }

// IsMistral reports whether c is one of Mistral's two forms. The parser reads both under either, so they
// differ only in what a grammar makes the model write.
func (c CallFormat) IsMistral() bool { return c == Mistral || c == MistralList }

// isGLM reports whether c is one of GLM's two forms, which likewise differ only under a grammar.
func (c CallFormat) isGLM() bool { return c == GLM || c == GLM45 }

// isBlock reports whether all calls stand between one pair of markers.
func (c CallFormat) isBlock() bool { return c.syntax().block != nil }

// isList reports whether one opener is followed by a JSON list of calls.
func (c CallFormat) isList() bool { return c == Granite || c == MistralList }

// isTagged reports whether each argument stands between tags, with strings unquoted.
func (c CallFormat) isTagged() bool { return c.syntax().tags != nil }

// WithReasoningParser returns f with the reasoning format that vLLM's --reasoning-parser knows by name.
func (f Format) WithReasoningParser(name string) (Format, error) {
	reasoning, known := reasoningParsers[name]
	if !known {
		return f, fmt.Errorf("unknown reasoning parser %q; use one of %s", name, sortedNames(reasoningParsers))
	}
	f.Reasoning = reasoning
	return f, nil
}

// WithToolCallParser returns f with the call format that vLLM's --tool-call-parser knows by name. Mistral and
// GLM each have two forms, and their names keep the form that f already has.
func (f Format) WithToolCallParser(name string) (Format, error) {
	calls, known := toolCallParsers[name]
	if !known {
		return f, fmt.Errorf("unknown tool-call parser %q; use one of %s", name, sortedNames(toolCallParsers))
	}
	sameFamily := f.Calls.IsMistral() && calls.IsMistral() || f.Calls.isGLM() && calls.isGLM()
	if !sameFamily {
		f.Calls = calls
	}
	return f, nil
}

func sortedNames[T any](byName map[string]T) string {
	return strings.Join(slices.Sorted(maps.Keys(byName)), ", ")
}

// Completed returns f after its parsers have been chosen. Either of Harmony's parsers implies the other, and neither
// can be combined with another format's.
func (f Format) Completed() (Format, error) {
	if !f.IsHarmony() && f.Calls != Harmony {
		return f, nil
	}
	if f.Reasoning.Enabled() && !f.IsHarmony() || f.Calls != NoCalls && f.Calls != Harmony {
		return f, errors.New("gpt-oss's Harmony format cannot be combined with another format; " +
			"use --reasoning-parser openai_gptoss with --tool-call-parser openai")
	}
	return Format{Reasoning: HarmonyChannels, Calls: Harmony}, nil
}

// StopTokens lists the tokens with which the format ends a reply, and which a checkpoint's generation_config.json may
// lack.
func (f Format) StopTokens() []string {
	if f.IsHarmony() {
		return []string{"<|return|>", "<|call|>"}
	}
	if f.Calls == Gemma {
		return []string{"<turn|>", "<|tool_response>"}
	}
	return nil
}

// Markers lists the text that the parser must see even if the tokenizer makes it a special token.
func (f Format) Markers() []string {
	if f.IsHarmony() {
		return slices.Clone(harmonyMarkers)
	}
	var reasoning []string
	if f.Reasoning.Enabled() {
		reasoning = []string{f.Reasoning.marker(), f.Reasoning.Close}
	}
	return slices.Concat(reasoning, f.Calls.syntax().openers, f.Calls.syntax().markers)
}
