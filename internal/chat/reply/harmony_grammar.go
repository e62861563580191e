package reply

import "lathe/internal/grammar"

// harmonyGrammar is Grammar for Harmony. call is any allowed call, from its header on. The reply has at most one
// message of reasoning, then at most one preamble, and then the answer or a call. It has no second call, because the
// model ends each call with a stop token.
func (p *Plan) harmonyGrammar(answer, call grammar.Expr) grammar.Expr {
	text := grammar.Text
	sequence := grammar.Sequence
	if !p.parsesCalls() {
		call = grammar.Choice()
	}
	throughMessage := sequence(
		grammar.Through(harmonyEnd, harmonyStart, harmonyChannel, harmonyConstrain, harmonyMessage),
		text(HarmonyAssistant))

	var afterReasoning, inAnswer grammar.Expr
	switch {
	case p.choice == Required:
		afterReasoning = call
		inAnswer = sequence(text(harmonyEnd+HarmonyAssistant), call)
	case p.structured:
		inAnswer = answer
		final := sequence(text(finalChannel), optional(text(jsonContentType)), text(harmonyMessage), answer)
		afterReasoning = grammar.Choice(final, call)
	default:
		inAnswer = grammar.Without(harmonyMarkers...)
		preamble := sequence(text(commentaryChannel+harmonyMessage), throughMessage)
		final := sequence(text(finalChannel+harmonyMessage), inAnswer)
		afterReasoning = sequence(optional(preamble), grammar.Choice(final, call))
	}
	switch p.phase {
	case Answering:
		return inAnswer
	case Thinking:
		return sequence(throughMessage, afterReasoning)
	}
	return sequence(optional(sequence(text(p.reasoning.Open), throughMessage)), afterReasoning)
}

// harmonyCallHeader is the header of a call after its role, in each of the forms that gpt-oss writes.
func harmonyCallHeader(name string) grammar.Expr {
	text := grammar.Text
	recipient := recipientKey + functionsPrefix + name
	address := grammar.Choice(text(commentaryChannel+recipient), text(recipient+commentaryChannel))
	contentType := grammar.Choice(text(jsonContentType), text(harmonyConstrain+"json"), text(" json"))
	return grammar.Sequence(address, optional(contentType), text(harmonyMessage))
}

// ForcedClose returns the text that a thinking budget forces when it is spent. It also returns the text with which the
// model could then start reasoning again, which the caller must ban, or "" if the format has no such text.
func (p *Plan) ForcedClose() (text, reopening string) {
	if !p.isHarmony() {
		return p.reasoning.Close, ""
	}
	const next = harmonyEnd + HarmonyAssistant
	if p.parsesCalls() {
		return next + harmonyChannel, next + analysisChannel // the model chooses between an answer and a call
	}
	return next + finalChannel + harmonyMessage, next + analysisChannel
}
