package server

import (
	"strings"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
)

// A block is a stretch of reasoning or of text, or one call.
type block struct {
	index int
	kind  reply.Kind // Reasoning, Text or CallStart
	name  string     // of a call's tool
	text  strings.Builder
	cut   bool // the limit on tokens ended it
}

// A blockWriter is a dialect whose reply is a list of blocks, of which one is open at a time.
type blockWriter interface {
	begin(u usage)
	open(b *block)
	grow(b *block, text string)
	close(b *block)
}

// writeBlocks runs a job of one choice, and returns its last delta. It sends whatever events w queues.
func (x *exchange) writeBlocks(j *job, w blockWriter) (last delta, err error) {
	var current *block
	blocks := 0
	end := func(cut bool) {
		if current != nil {
			current.cut = cut
			w.close(current)
			current = nil
		}
	}
	_, err = x.generate(j, func(d *delta) error {
		if err := j.memory.use(d.textBytes()); err != nil {
			return err
		}
		if last = *d; d.first {
			w.begin(d.usage)
		}
		for _, e := range d.events {
			switch {
			case e.Kind == reply.CallEnd:
				end(false)
				continue
			case e.Kind == reply.CallStart:
				end(false)
				current, blocks = &block{index: blocks, kind: e.Kind, name: e.Text}, blocks+1
				w.open(current)
				continue
			case e.Kind != reply.Arguments && (current == nil || current.kind != e.Kind):
				end(false)
				current, blocks = &block{index: blocks, kind: e.Kind}, blocks+1
				w.open(current)
			}
			current.text.WriteString(e.Text)
			w.grow(current, e.Text)
		}
		if d.finish != engine.Unfinished {
			end(d.finish == engine.FinishLength)
		}
		if x.out.Len() == 0 {
			return nil
		}
		return x.flush()
	})
	return last, err
}
