package frontend

import (
	"strings"
)

// A Collector joins the deltas of each choice into one, for a reply that is not streamed.
type Collector struct {
	// Choices holds the joined delta of each choice, by index.
	Choices []Delta

	request *Request
	texts   []strings.Builder
}

// NewCollector returns a collector for an admitted request.
func (req *Request) NewCollector() *Collector {
	return &Collector{Choices: make([]Delta, req.NumChoices()), request: req,
		texts: make([]strings.Builder, req.NumChoices())}
}

// Add keeps a delta, and charges the memory budget for it. Pass it to Generation.Stream.
func (c *Collector) Add(d *Delta) error {
	size := len(d.Tokens)*c.request.replyTokenBytes() + d.textBytes() + expertCopies*len(d.Experts)
	if err := c.request.memory.Use(size); err != nil {
		return err
	}
	joined := &c.Choices[d.Choice]
	if d.First {
		*joined = Delta{Choice: d.Choice, First: true, PromptScores: d.PromptScores, Queued: d.Queued,
			Started: d.Started}
	}
	c.texts[d.Choice].WriteString(d.Text)
	joined.Text = c.texts[d.Choice].String()
	joined.Tokens = append(joined.Tokens, d.Tokens...)
	joined.Experts = append(joined.Experts, d.Experts...)
	joined.Offsets = append(joined.Offsets, d.Offsets...)
	joined.Events = append(joined.Events, d.Events...)
	joined.Finish = d.Finish
	joined.StopString = d.StopString
	joined.Usage = d.Usage
	joined.calls = d.calls
	joined.inCall = d.inCall
	return nil
}
