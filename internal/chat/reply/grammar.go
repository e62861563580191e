package reply

import (
	"encoding/json"
	"errors"
	"fmt"

	"lathe/internal/grammar"
)

// Grammar returns the grammar of the whole reply. answer is used only if the request is structured.
// An error's text is fit to show to the client.
func (p *Plan) Grammar(answer grammar.Expr) (grammar.Expr, error) {
	var body grammar.Expr // of a call, after its opener
	if p.parsesCalls() {
		var err error
		if body, err = p.callBody(); err != nil {
			return body, err
		}
	}
	opened := p.fromCallBody(body)
	gap := grammar.Repeat(grammar.Text("\n"), 0, len(widestGap))

	var rest grammar.Expr // what follows the reasoning
	switch {
	case p.structured && p.parsesCalls():
		rest = grammar.Choice(answer, grammar.Sequence(p.opener(), opened))
	case p.structured:
		rest = answer
	case p.choice == Required:
		rest = grammar.Sequence(p.opener(), opened)
	case p.parsesCalls():
		rest = grammar.Choice(p.freeText(), grammar.Sequence(p.throughOpener(), opened))
	default:
		rest = p.freeText()
	}
	if p.phase == Answering {
		return rest, nil
	}

	after := rest
	if p.structured || p.choice == Required { // free text has room for the gap already
		after = grammar.Sequence(gap, rest)
	}
	var thought grammar.Expr
	switch {
	case p.callsInReasoning():
		thought = grammar.Choice(
			grammar.Sequence(grammar.Through(ThinkClose, callOpen), after),
			grammar.Sequence(grammar.Through(callOpen, ThinkClose), opened))
	case p.choice == None && p.calls != NoCalls && p.calls != Llama:
		thought = grammar.Sequence(grammar.Through(ThinkClose, callOpen), after)
	default:
		thought = grammar.Sequence(grammar.Through(ThinkClose), after)
	}
	if p.phase == Thinking {
		return thought, nil
	}
	return grammar.Choice(grammar.Sequence(grammar.Text(ThinkOpen), thought), rest), nil
}

// fromCallBody is the rest of a reply whose first call has just opened.
func (p *Plan) fromCallBody(body grammar.Expr) grammar.Expr {
	switch {
	case p.single:
		return body
	case p.choice == Required || p.structured:
		separator := map[Calls]string{Hermes: "\n", QwenXML: "\n", Llama: "; "}[p.calls]
		return grammar.Sequence(body, grammar.Repeat(grammar.Sequence(grammar.Text(separator), p.opener(), body), 0, -1))
	}
	return grammar.Sequence(body, grammar.Repeat(grammar.Sequence(p.throughOpener(), body), 0, -1), p.freeText())
}

func (p *Plan) opener() grammar.Expr {
	if p.calls == Llama {
		return grammar.Repeat(grammar.Text(pythonTag), 0, 1)
	}
	return grammar.Text(callOpen)
}

// throughOpener is free text and then the opener of a call.
func (p *Plan) throughOpener() grammar.Expr {
	if p.calls == Llama {
		return grammar.Sequence(p.freeText(), p.opener())
	}
	return grammar.Through(callOpen)
}

// freeText is text in which no call opens.
func (p *Plan) freeText() grammar.Expr {
	switch {
	case p.calls == NoCalls:
		return grammar.Without()
	case p.calls != Llama:
		return grammar.Without(callOpen)
	case p.choice == None:
		return grammar.Without(pythonTag, `{"name"`)
	}
	markers := []string{pythonTag}
	for _, t := range p.tools {
		markers = append(markers, nameHead+t.name+`"`)
	}
	return grammar.Without(markers...)
}

// callBody is a call of any allowed tool, spelled as the format's templates spell it.
func (p *Plan) callBody() (grammar.Expr, error) {
	var calls []grammar.Expr
	for _, t := range p.tools {
		if !t.allowed {
			continue
		}
		schema, err := t.schema()
		if err != nil {
			return grammar.Expr{}, fmt.Errorf("the parameters of tool %q: %w", t.name, err)
		}
		var head, tail string
		var arguments grammar.Expr
		switch p.calls {
		case Hermes:
			head, arguments, tail = "\n"+nameHead+t.name+hermesMiddle, schema.JSON(), "}\n"+callClose
		case QwenXML:
			head, arguments, tail = "\n"+functionOpen+t.name+">\n", qwenTags.members(schema), functionClose+"\n"+callClose
		case GLM:
			head, arguments, tail = t.name, glmTags.members(schema), callClose
		default:
			head, arguments, tail = nameHead+t.name+llamaMiddle, schema.JSON(), "}"
		}
		calls = append(calls, grammar.Sequence(grammar.Text(head), arguments, grammar.Text(tail)))
	}
	return grammar.Choice(calls...), nil
}

func (t *tags) members(schema *grammar.Schema) grammar.Expr {
	member := func(key grammar.Expr, value *grammar.Schema) grammar.Expr {
		return grammar.Sequence(grammar.Text(t.keyOpen), key, grammar.Text(t.keyClose+t.valueOpen+t.wrap),
			value.Bare(t.wrap+t.valueClose), grammar.Text(t.wrap))
	}
	return schema.Members(func(key string, value *grammar.Schema) grammar.Expr { return member(grammar.Text(key), value) }, member)
}

// schema describes the tool's arguments, which are an object whether or not its parameters say so.
func (t *tool) schema() (*grammar.Schema, error) {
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
		text, _ = json.Marshal(keywords) // it was just decoded
	}
	if t.strict {
		return grammar.ParseSchema(text)
	}
	if schema, err := grammar.ParseLoosely(text); err == nil {
		return schema, nil
	}
	// Nothing was promised about this tool's arguments, so a faulty schema does not fail the request.
	return grammar.ParseLoosely([]byte(`{"type": "object"}`))
}
