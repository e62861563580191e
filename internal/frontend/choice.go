package frontend

import (
	"slices"
	"time"
	"unicode/utf8"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/tokenizer"
)

// choice turns the engine's updates for one choice into deltas. It works token by token, so the result does not depend
// on how the engine groups tokens into updates.
type choice struct {
	request  *Request
	decoder  *tokenizer.Stream
	parser   *reply.Parser // nil in a plain completion
	filter   stopFilter
	scores   *promptScores // nil unless the request scores its prompts
	chars    int           // characters decoded so far
	delta    Delta         // the latest delta
	hasDelta bool
	text     []byte        // scratch for delta.Text
	parsed   []reply.Event // scratch for the parser's events
}

func newChoice(req *Request, index int, scores *promptScores, queued time.Time) choice {
	c := choice{
		request: req,
		scores:  scores,
		decoder: req.Frontend.Tokenizer.NewStream(req.skipSpecial, req.markerIDs...),
		filter:  newStopFilter(req.stops, req.includeStop),
		delta:   Delta{Choice: index, Queued: queued, Usage: Usage{Prompt: len(req.PromptOf(index).IDs)}},
	}
	if req.plan != nil {
		c.parser = req.plan.NewParser()
	}
	return c
}

func (c *choice) finished() bool { return c.delta.Finish != engine.Unfinished }

// noteStart records when the choice left the queue, and how much of its prompt was cached. Even the update that comes
// with an error tells that.
func (c *choice) noteStart(u engine.Update) {
	d := &c.delta
	if d.Started.IsZero() {
		d.Started = u.Started
	}
	d.Usage.Cached = max(d.Usage.Cached, u.Cached)
}

// advance returns the delta for an update, or nil if the reply has not begun. The delta is valid until the next call.
func (c *choice) advance(u engine.Update) *Delta {
	d := &c.delta
	if c.hasDelta {
		d.Experts = nil // otherwise it has those that came with earlier prompt scores
	}
	d.Experts = append(d.Experts, u.Experts...)
	if len(u.Prompt) > 0 {
		c.scores.tokens = append(c.scores.tokens, u.Prompt...)
	}
	if len(u.Tokens) == 0 && u.Finish == engine.Unfinished {
		return nil
	}
	d.First, c.hasDelta = !c.hasDelta, true
	d.PromptScores = nil
	if d.First && c.scores != nil {
		d.PromptScores = c.scores.tokens
		if c.request.isFirstChoice(d.Choice) {
			close(c.scores.complete)
		}
	}

	c.text = c.text[:0]
	d.Offsets = d.Offsets[:0]
	d.Events = d.Events[:0]
	// endText is the text of a special token that ends the reply. It bypasses the parser, which would take it for part
	// of a code fence or a tool call.
	endText := ""
	for i, t := range u.Tokens {
		d.Usage.Completion++
		d.Offsets = append(d.Offsets, c.chars)
		thinking := c.thinking()
		switch ends := u.Finish == engine.FinishStop && i == len(u.Tokens)-1; {
		case ends && !c.request.includeStop:
		case ends && c.parser != nil && c.request.Frontend.Tokenizer.Special(t.ID):
			c.parse(c.decoder.Flush())
			endText = c.decoder.Add(t.ID)
		case c.parser != nil && slices.Contains(c.request.markerIDs, t.ID):
			c.parseMarker(c.decoder.Add(t.ID))
		default:
			c.parse(c.decoder.Add(t.ID))
		}
		if thinking || c.thinking() {
			d.Usage.Reasoning++
		}
		if d.StopString != "" || c.overrun() {
			break
		}
	}
	if d.StopString == "" && u.Finish != engine.Unfinished {
		c.parse(c.decoder.Flush())
		if c.parser != nil && d.StopString == "" {
			c.handleEvents(c.parser.Finish(c.parsed[:0], c.isTruncated(u)))
			c.addUnparsed(endText)
		}
		c.appendText(c.filter.flush())
	}
	d.Text = string(c.text)
	d.Tokens = u.Tokens[:len(d.Offsets)]
	d.Finish = u.Finish
	if d.StopString != "" || c.overrun() {
		d.Finish = engine.FinishStop
	}
	return d
}

// isTruncated reports whether an update ends the reply before the model chose to end it.
func (c *choice) isTruncated(u engine.Update) bool {
	if u.Finish != engine.FinishStop || len(u.Tokens) == 0 {
		return u.Finish == engine.FinishLength || u.Finish == engine.FinishAbort
	}
	last := u.Tokens[len(u.Tokens)-1].ID
	return slices.Contains(c.request.stopTokens, last) && !c.request.Frontend.Tokenizer.Special(last)
}

func (c *choice) thinking() bool { return c.parser != nil && c.parser.Thinking() }

// overrun reports whether the model has kept writing after the only tool call that it may make.
func (c *choice) overrun() bool { return c.parser != nil && c.parser.Overrun() }

func (c *choice) parse(text string) {
	c.chars += utf8.RuneCountInString(text)
	if c.parser != nil {
		c.handleEvents(c.parser.Add(c.parsed[:0], text))
	} else {
		c.filterText(text)
	}
}

func (c *choice) parseMarker(text string) {
	c.chars += utf8.RuneCountInString(text)
	c.handleEvents(c.parser.AddMarker(c.parsed[:0], text))
}

// handleEvents adds the parser's events to the delta, until a stop string in the answer ends the choice.
func (c *choice) handleEvents(events []reply.Event) {
	d := &c.delta
	for c.parsed = events; len(events) > 0 && d.StopString == ""; events = events[1:] {
		switch e := events[0]; e.Kind {
		case reply.Text:
			c.filterText(e.Text)
		case reply.CallStart:
			c.appendText(c.filter.flush())
			d.calls++
			fallthrough
		default:
			d.inCall = e.Kind == reply.CallStart || e.Kind == reply.Arguments
			d.Events = append(d.Events, e)
		}
	}
}

// addUnparsed appends text to the reasoning if the reply ended inside it, and otherwise to the answer.
func (c *choice) addUnparsed(text string) {
	if text == "" {
		return
	}
	kind := reply.Text
	if c.thinking() {
		kind = reply.Reasoning
	}
	c.chars += utf8.RuneCountInString(text)
	c.handleEvents(append(c.parsed[:0], reply.Event{Kind: kind, Text: text}))
}

func (c *choice) filterText(text string) {
	text, c.delta.StopString = c.filter.add(text, c.delta.Usage.Completion > c.request.minTokens())
	c.appendText(text)
}

func (c *choice) appendText(text string) {
	c.text = append(c.text, text...)
	if c.parser != nil && text != "" {
		c.delta.Events = append(c.delta.Events, reply.Event{Kind: reply.Text, Text: text})
	}
}
