package reply

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"lathe/internal/grammar"
)

// Grammar returns the grammar of the whole reply. answer is the client's grammar, and is used only if the
// request has structured output. The text of an error can be shown to the client.
func (p *Plan) Grammar(ctx context.Context, answer grammar.Expr) (grammar.Expr, error) {
	var body grammar.Expr // what follows an opener
	if p.parsesCalls() {
		var err error
		body, err = p.callBody(ctx)
		if err != nil {
			return body, err
		}
	}
	if p.isHarmony() {
		return p.harmonyGrammar(answer, body), nil
	}
	afterOpener := p.afterFirstOpener(body)

	var afterReasoning grammar.Expr
	switch {
	case p.structured && p.parsesCalls():
		afterReasoning = grammar.Choice(answer, grammar.Sequence(p.opener(), afterOpener))
	case p.structured:
		afterReasoning = answer
	case p.choice == Required:
		afterReasoning = grammar.Sequence(p.firstPadding(), p.opener(), afterOpener)
	case p.parsesCalls():
		afterReasoning = grammar.Choice(p.freeText(), grammar.Sequence(p.throughOpener(), afterOpener))
	default:
		afterReasoning = p.freeText()
	}
	if p.phase == Answering {
		return afterReasoning, nil
	}

	inReasoning := p.fromReasoning(body, afterOpener, afterReasoning)
	if p.phase == Thinking {
		return inReasoning, nil
	}
	// Text that the parser reads as reasoning must not count towards the answer.
	// GLM-4.5 writes the same newline before its reasoning as before a call.
	reasons := grammar.Sequence(p.firstPadding(), grammar.Text(p.reasoning.Open), inReasoning)
	either := grammar.Choice(reasons, afterReasoning)
	return grammar.Overridden(either, p.reasoning.Openings(), inReasoning), nil
}

// fromReasoning is the rest of a reply whose reasoning is open.
func (p *Plan) fromReasoning(body, afterOpener, afterReasoning grammar.Expr) grammar.Expr {
	if p.reasoning.padded && (p.structured || p.choice == Required) { // free text allows the padding already
		afterReasoning = grammar.Sequence(grammar.Repeat(grammar.Text("\n"), 0, len(maxPadding)), afterReasoning)
	}
	end := p.reasoning.Close
	openers := p.calls.syntax().openers
	switch {
	case p.callsInReasoning():
		return grammar.Choice(
			grammar.Sequence(grammar.Through(end, openers...), afterReasoning),
			grammar.Sequence(p.throughOpener(end), afterOpener),
			grammar.Sequence(p.reasoningWithExamples(body), afterReasoning))
	case p.choice == None && p.calls != Llama:
		return grammar.Sequence(grammar.Through(end, openers...), afterReasoning)
	}
	return grammar.Sequence(grammar.Through(end), afterReasoning)
}

// afterFirstOpener is the rest of a reply whose first call has just opened.
//
// A call in free text may be an example, which only the parser can tell. So the grammar holds every such
// call to its schema and lets the text go on, and the parser ends the reply after its only real call.
func (p *Plan) afterFirstOpener(body grammar.Expr) grammar.Expr {
	onlyCalls := p.choice == Required || p.structured
	switch {
	case onlyCalls && (p.singleCall || p.calls.isList() || p.calls.isBlock()):
		return body
	case onlyCalls:
		another := grammar.Sequence(grammar.Text(p.calls.syntax().separator), p.opener(), body)
		return grammar.Sequence(body, grammar.Repeat(another, 0, -1))
	}
	body = p.orMention(body)
	return grammar.Sequence(body, grammar.Repeat(grammar.Sequence(p.throughOpener(), body), 0, -1), p.freeText())
}

// reasoningWithExamples is reasoning, through its closing marker, that has calls somewhere after the start
// of a code fence or code span. Those calls may be examples, so they do not count as the required call.
func (p *Plan) reasoningWithExamples(body grammar.Expr) grammar.Expr {
	if p.choice != Required {
		return grammar.Choice() // free text may follow any call, and that text can hold the rest of the reasoning
	}
	end := p.reasoning.Close
	openers := p.calls.syntax().openers
	markers := append([]string{end}, openers...)
	code := grammar.Choice(
		grammar.Through("`", markers...),
		grammar.Through("~~~", slices.Concat(markers, []string{"`"})...))
	call := grammar.Sequence(p.throughOpener(end), p.orMention(body))
	return grammar.Sequence(code, grammar.Repeat(call, 1, -1), grammar.Through(end, openers...))
}

// orMention also lets a backtick follow the opener, so that naming the opener in a code span forces no call.
func (p *Plan) orMention(body grammar.Expr) grammar.Expr {
	looksLikeMention := func(t *tool) bool { return t.name[0] == '`' }
	if p.calls == Llama || slices.ContainsFunc(p.tools, looksLikeMention) {
		return body
	}
	return grammar.Choice(body, grammar.Text("`"))
}

func optional(e grammar.Expr) grammar.Expr { return grammar.Repeat(e, 0, 1) }

// firstPadding is the newlines that the model may write before a call that starts its answer.
func (p *Plan) firstPadding() grammar.Expr {
	if syntax := p.calls.syntax(); syntax.padsFirstCall {
		return grammar.Repeat(grammar.Text("\n"), 0, syntax.padding)
	}
	return grammar.Text("")
}

// opener is the text that opens a call.
func (p *Plan) opener() grammar.Expr {
	if p.calls == Llama {
		return optional(grammar.Text(pythonTag))
	}
	var options []grammar.Expr
	for _, opener := range p.calls.syntax().openers {
		options = append(options, grammar.Text(opener))
	}
	return grammar.Choice(options...)
}

// throughOpener is free text and then the opener of a call. The text holds none of the barred markers.
// Llama's calls never open in reasoning, so its callers bar nothing.
func (p *Plan) throughOpener(barred ...string) grammar.Expr {
	if p.calls == Llama {
		return grammar.Sequence(p.freeText(), p.opener())
	}
	openers := p.calls.syntax().openers
	var options []grammar.Expr
	for i, opener := range openers {
		options = append(options, grammar.Through(opener, slices.Concat(barred, openers[:i], openers[i+1:])...))
	}
	return grammar.Choice(options...)
}

// freeText is text in which no call opens.
func (p *Plan) freeText() grammar.Expr {
	switch {
	case p.calls != Llama:
		return grammar.Without(p.calls.syntax().openers...)
	case p.choice == None:
		return grammar.Without(pythonTag, `{"name"`)
	}
	markers := []string{pythonTag}
	for _, t := range p.tools {
		markers = append(markers, nameHead+t.name+`"`)
	}
	return grammar.Without(markers...)
}

// callBody is what follows an opener: one call, or the calls of a list or a block.
func (p *Plan) callBody(ctx context.Context) (grammar.Expr, error) {
	calls, err := p.anyCall(ctx)
	if err == nil && p.calls.isBlock() {
		return p.calls.syntax().block.body(calls, p.singleCall), nil
	}
	if err != nil || !p.calls.isList() {
		return calls, err
	}
	if !p.singleCall {
		calls = grammar.Sequence(calls, grammar.Repeat(grammar.Sequence(grammar.Text(", "), calls), 0, -1))
	}
	// Some models write a space before the list.
	return grammar.Sequence(optional(grammar.Text(" ")), grammar.Text("["), calls, grammar.Text("]")), nil
}

// anyCall is a call of any allowed tool, spelled as the format's chat templates spell it.
func (p *Plan) anyCall(ctx context.Context) (grammar.Expr, error) {
	var reader grammar.Reader
	if p.calls == Gemma {
		reader.Delimiter = GemmaQuote
	}
	// This schema has a Reader of its own, because it is needed even after the tools have used up their limit.
	anyObject, err := (&grammar.Reader{Delimiter: reader.Delimiter}).Parse([]byte(`{"type": "object"}`), false)
	if err != nil {
		return grammar.Expr{}, err
	}
	var calls []grammar.Expr
	for _, t := range p.tools {
		if !t.allowed {
			continue
		}
		var call grammar.Expr
		schema, err := t.schema(&reader)
		if err == nil {
			call = p.call(t, schema)
			err = grammar.Check(ctx, call)
		}
		switch {
		case ctx.Err() != nil:
			return call, ctx.Err()
		case err != nil && t.strict:
			return call, fmt.Errorf("the parameters of tool %q: %w", t.name, err)
		case err != nil:
			// The tool is not strict, so a schema that cannot be enforced does not fail the request.
			call = p.call(t, anyObject)
		}
		calls = append(calls, call)
	}
	return grammar.Choice(calls...), nil
}

// call is a call of one tool, after its opener.
func (p *Plan) call(t *tool, schema *grammar.Schema) grammar.Expr {
	text := grammar.Text
	sequence := grammar.Sequence
	syntax := p.calls.syntax()
	switch {
	case syntax.block != nil && syntax.tags != nil && syntax.tags.typed:
		// DeepSeek's encoders write an empty line in a call that has no arguments.
		return syntax.block.call(t.name, sequence(syntax.tags.members(t, schema), optional(text("\n"))))
	case syntax.block != nil && syntax.tags != nil:
		return syntax.block.call(t.name, syntax.tags.members(t, schema))
	case syntax.block != nil:
		return syntax.block.call(t.name, schema.JSON())
	}
	switch p.calls {
	case Hermes:
		return sequence(text("\n"+nameHead+t.name+argumentsKey), schema.JSON(), text("}\n"+callClose))
	case QwenXML:
		header := "\n" + functionOpen + t.name + ">\n"
		tail := functionClose + "\n" + callClose
		return sequence(text(header), qwenTags.members(t, schema), text(tail))
	case GLM, GLM45:
		return sequence(text(t.name+syntax.tags.afterKey), syntax.tags.members(t, schema), text(callClose))
	case Gemma:
		return sequence(text(gemmaHead+t.name), schema.JSON(), text(gemmaClose))
	case Harmony:
		return sequence(harmonyCallHeader(t.name), schema.JSON())
	case Granite:
		return sequence(text(nameHead+t.name+argumentsKey), schema.JSON(), text("}"))
	case Mistral:
		id := optional(sequence(text(mistralID), mistralCallID()))
		return sequence(text(t.name), id, text(mistralArgs), schema.JSON())
	case MistralList:
		id := optional(sequence(text(`, "id": "`), mistralCallID(), text(`"`)))
		return sequence(text(nameHead+t.name+argumentsKey), schema.JSON(), id, text("}"))
	}
	return sequence(text(nameHead+t.name+parametersKey), schema.JSON(), text("}"))
}

// mistralCallID is the id that some of Mistral's chat templates show in a call, and their models may write.
var mistralCallID = sync.OnceValue(func() grammar.Expr { return mustRegex("[0-9A-Za-z]{9}") })

func mustRegex(pattern string) grammar.Expr {
	e, err := grammar.Regex(pattern)
	if err != nil {
		panic(err) // the pattern is a constant
	}
	return e
}

func (t *tags) members(of *tool, schema *grammar.Schema) grammar.Expr {
	member := func(key grammar.Expr, value *grammar.Schema, read valueTypes) grammar.Expr {
		end := t.wrap + t.valueClose
		if t.typed {
			typed := grammar.Choice(
				grammar.Sequence(grammar.Text(stringAttribute+t.keyClose), value.BareString(end)),
				grammar.Sequence(grammar.Text(otherAttribute+t.keyClose), value.NonString()))
			return grammar.Sequence(grammar.Text(t.keyOpen), key, typed, grammar.Text(end+t.afterValue))
		}
		written := value.Bare(end, read.kinds.names()...)
		if t.pythonWords {
			written = grammar.Choice(written, grammar.Sequence(value.PythonWords(), grammar.Text(end)))
		}
		return grammar.Sequence(grammar.Text(t.keyOpen), key, grammar.Text(t.keyClose+t.afterKey+t.valueOpen+t.wrap),
			written, grammar.Text(t.afterValue))
	}
	return schema.Members(func(key string, value *grammar.Schema) grammar.Expr {
		if strings.Contains(key, t.keyClose) {
			return grammar.Choice() // the format cannot spell it
		}
		return member(grammar.Text(key), value, of.typesOf(key))
	}, func(key grammar.Expr, value *grammar.Schema) grammar.Expr { return member(key, value, of.undeclared()) })
}

// schema returns the schema of the tool's arguments. The arguments are an object even if the tool's parameters
// do not say so.
func (t *tool) schema(reader *grammar.Reader) (*grammar.Schema, error) {
	text := []byte(`{"type": "object", "properties": {}, "additionalProperties": false}`)
	var keywords map[string]json.RawMessage
	if err := json.Unmarshal(t.parameters, &keywords); err != nil && len(t.parameters) > 0 && t.strict {
		return nil, errors.New("not a JSON object")
	}
	switch {
	case len(keywords) == 0:
	case string(keywords["type"]) == `"object"`:
		text = t.parameters
	case t.strict && keywords["type"] != nil:
		return nil, errors.New(`type must be "object"`)
	default:
		keywords["type"] = json.RawMessage(`"object"`)
		text, _ = json.Marshal(keywords) // cannot fail, since the value was just decoded
	}
	return reader.Parse(text, !t.strict)
}
