package reply

import "strings"

// ReasoningFormat is how a model marks its reasoning. The zero value is for a model that does not reason.
type ReasoningFormat struct {
	Open, Close string
	// label is the ordinary text at the end of Open, if Open is more than its marker.
	label string
	// padded says that chat templates put newlines between the reasoning and the answer. The parser drops
	// those newlines, because the template writes them again when the reply comes back.
	padded bool
	// inContent says that the reasoning is delivered as text between its markers, for clients that send back only
	// a reply's content.
	inContent bool
}

// The reasoning formats that are parsed.
var (
	ThinkTags    = ReasoningFormat{Open: "<think>", Close: "</think>", padded: true}
	MistralThink = ReasoningFormat{Open: "[THINK]", Close: "[/THINK]"}
	GemmaThought = ReasoningFormat{Open: "<|channel>thought", Close: "<channel|>", label: "thought", padded: true}
	// HarmonyChannels has a parser and a grammar of its own. See harmony.go.
	HarmonyChannels = ReasoningFormat{Open: analysisChannel + harmonyMessage, Close: harmonyEnd}
)

// reasoningParsers holds the names of vLLM's --reasoning-parser.
var reasoningParsers = map[string]ReasoningFormat{
	"deepseek_r1": ThinkTags,
	"deepseek_v3": ThinkTags,
	"deepseek_v4": ThinkTags,
	"gemma4":      GemmaThought,
	"glm45":       ThinkTags,
	"glm47":       ThinkTags,
	"qwen3":       ThinkTags,
	"mistral":     MistralThink,
	"kimi_k2":     ThinkTags,
	"minimax_m2":  ThinkTags,

	"openai_gptoss":           HarmonyChannels,
	"minimax_m2_append_think": {Open: ThinkTags.Open, Close: ThinkTags.Close, padded: true, inContent: true},
}

// DetectReasoning returns the format whose markers appear in a text, such as a chat template's source. If there is no
// such format, it returns the zero value.
func DetectReasoning(text string) ReasoningFormat {
	if strings.Contains(text, HarmonyChannels.Open) { // Phi's templates have its closing marker too
		return HarmonyChannels
	}
	for _, r := range []ReasoningFormat{GemmaThought, ThinkTags, MistralThink} {
		if strings.Contains(text, r.Open) || strings.Contains(text, r.Close) {
			return r
		}
	}
	return ReasoningFormat{}
}

// Enabled reports whether the model marks reasoning at all.
func (r ReasoningFormat) Enabled() bool { return r.Open != "" }

// MayBeInline reports whether an assistant's content may start with reasoning between these markers. Harmony's markers
// separate messages, so in content they are only text.
func (r ReasoningFormat) MayBeInline() bool { return r.Enabled() && r != HarmonyChannels }

// maxPadding is the longest run of newlines that a chat template puts beside a marker.
const maxPadding = "\n\n"

// Openings returns the texts with which a reply can start its reasoning.
func (r ReasoningFormat) Openings() []string {
	return []string{r.Open, "\n" + r.Open, maxPadding + r.Open}
}

// marker returns Open without its label.
func (r ReasoningFormat) marker() string { return strings.TrimSuffix(r.Open, r.label) }

// endsInLabel reports whether text is the opening marker and no more than the start of its label.
func (r ReasoningFormat) endsInLabel(text string) bool {
	return strings.HasPrefix(text, r.marker()) && strings.HasPrefix(r.Open, text)
}

// LeftOpen reports whether text ends inside reasoning that it has opened.
func (r ReasoningFormat) LeftOpen(text string) bool {
	return r.MayBeInline() && strings.LastIndex(text, r.Open) > strings.LastIndex(text, r.Close)
}

// JustClosed reports whether text ends with the closing marker, apart from whitespace.
func (r ReasoningFormat) JustClosed(text string) bool {
	return r.MayBeInline() && strings.HasSuffix(strings.TrimRight(text, whitespace), r.Close)
}

// lastSection returns the part of text that follows its last reasoning marker.
func (r ReasoningFormat) lastSection(text string) string {
	if !r.Enabled() {
		return text
	}
	for _, marker := range []string{r.Open, r.Close} {
		if at := strings.LastIndex(text, marker); at >= 0 {
			text = text[at+len(marker):]
		}
	}
	return text
}

// Phase says whether a reply starts inside its reasoning.
type Phase uint8

// The phases.
const (
	Undecided Phase = iota // the reply may open reasoning
	Thinking               // the prompt left the reasoning open
	Answering              // the reply has no reasoning
)

// Phase returns the phase in which the reply to a rendered prompt starts. It reads only the end of the
// prompt, because markers further back may be a user's text.
func (f Format) Phase(prompt string) Phase {
	switch r := f.Reasoning; {
	case !r.Enabled(), r.JustClosed(prompt), f.IsHarmony() && strings.HasSuffix(prompt, finalChannel+harmonyMessage):
		return Answering
	case strings.HasSuffix(strings.TrimRight(prompt, whitespace), r.Open):
		return Thinking
	}
	return Undecided
}
