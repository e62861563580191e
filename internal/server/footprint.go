package server

import (
	"cmp"
	"slices"

	"lathe/internal/engine"
)

// These estimate live memory. The tests in memory_test.go compare them with the heap.
const (
	// requestBytes covers a connection's buffers and its goroutines' stacks.
	requestBytes = 48 << 10
	// choiceBytes covers a choice's goroutine, its decoder and its sequence in the engine.
	choiceBytes = 12 << 10
	// encoderBytes covers the buffers in which a reply with log-probabilities is encoded.
	encoderBytes = 4 * flushBytes
	// idBytes is the size of a token id.
	idBytes = 4
	// deltaTokenBytes covers what collect keeps beside an engine.Token: its offset, its event, and the slices' spare room.
	deltaTokenBytes = 56

	// shortReply is how many tokens of each reply are reserved at admission.
	shortReply = 512
)

// A footprint is the memory that a job reserves at admission.
type footprint struct {
	// A queued job holds these.
	body, prompts, images, choices share
	// These fill as the job runs.
	scores, replies share
}

// A share is one part of a footprint, and how to name it in an error.
type share struct {
	bytes int
	param string // the field that sets its size, if one does
	what  string
}

func (f footprint) queued() int {
	return f.body.bytes + f.prompts.bytes + f.images.bytes + f.choices.bytes
}

func (f footprint) total() int { return f.queued() + f.scores.bytes + f.replies.bytes }

func (f footprint) largest() share {
	all := []share{f.body, f.prompts, f.images, f.choices, f.scores, f.replies}
	return slices.MaxFunc(all, func(a, b share) int { return cmp.Compare(a.bytes, b.bytes) })
}

// reserve admits the job to the memory budget. bodyBytes is the size of its request's body.
func (j *job) reserve(bodyBytes int) (*reservation, error) {
	var err error
	j.memory, err = j.model.memory.admit(j.footprint(bodyBytes))
	return j.memory, err
}

func (j *job) footprint(bodyBytes int) footprint {
	f := footprint{
		// The body itself has been freed, but its size bounds the stop strings, schemas and tools that came from it.
		// Images count separately.
		body:    share{requestBytes + max(0, bodyBytes-j.imageBytes), "", "its body; send less"},
		prompts: share{j.echoBytes, "", "its prompts and their echoes; shorten them"},
		images:  share{j.imageBytes, "", "its images; send fewer or smaller ones"},
		choices: share{j.choices() * choiceBytes, "n", "its choices; lower n, or send fewer prompts"},
		scores:  share{0, "prompt_logprobs", "the prompt's log-probabilities; shorten the prompt, or ask for fewer alternatives"},
		replies: share{0, "n", "its replies; lower n, max_tokens or the number of logprobs"},
	}
	for _, p := range j.prompts {
		f.prompts.bytes += idBytes * cap(p.ids)
		f.replies.bytes += j.n * min(p.maxTokens, shortReply) * j.replyTokenBytes()
		if j.request.ScorePrompt {
			f.scores.bytes += len(p.ids) * engine.TokenBytes(j.request.Top)
		}
	}
	if j.request.Logprobs || j.request.ScorePrompt {
		f.replies.bytes += encoderBytes
	}
	if len(j.request.Allowed) > 0 || j.language != nil || j.rules.Budget != nil || len(j.rules.BadWords) > 0 {
		f.choices.bytes += j.choices() * j.model.Vocab / 8 // each has a mask, of one bit for each token
	}
	return f
}

// replyTokenBytes is what collect keeps for each token of a reply, apart from its text.
func (j *job) replyTokenBytes() int { return engine.TokenBytes(j.request.Top) + deltaTokenBytes }

// textBytes is the memory that keeping the delta's text takes: once in its events, and once joined.
func (d *delta) textBytes() int {
	size := len(d.text)
	for _, e := range d.events {
		size += len(e.Text)
	}
	return 2 * size
}
