package frontend

import (
	"lathe/internal/engine"
	"lathe/internal/frontend/membudget"
)

// These estimate live memory. The server's memory tests compare them with the heap.
const (
	// choiceBytes covers a choice's goroutine, its detokenizer and its sequence in the engine.
	choiceBytes = 12 << 10
	// IDBytes is the size of a token id.
	IDBytes = 4
	// deltaTokenBytes covers what a Collector keeps with each engine.Token: its offset, its event, and spare slice
	// capacity.
	deltaTokenBytes = 56

	// shortReply is how many tokens of each reply a request reserves memory for at admission.
	shortReply = 512
)

// Admit reserves the memory that the request will hold while it is queued and for a short reply. optionBytes is
// wire.SizeOfOptions of the request's body.
func (req *Request) Admit(memory *membudget.Reservation, optionBytes int) error {
	req.memory = memory
	return memory.Admit(req.footprint(optionBytes)...)
}

// PromptIDBytes returns the memory that the token ids of the request's prompts take.
func (req *Request) PromptIDBytes() int {
	size := 0
	for _, p := range req.Prompts {
		size += IDBytes * cap(p.IDs)
	}
	return size
}

// footprint returns the memory that the request reserves at admission.
func (req *Request) footprint(optionBytes int) []membudget.Share {
	options := membudget.Share{Bytes: membudget.RequestBytes + optionBytes + req.toolBytes,
		What: "its tools and options; send fewer or smaller ones"}
	prompts := membudget.Share{Bytes: req.PromptIDBytes() + req.RetainedBytes,
		What: "its prompts and their echoes; shorten them"}
	images := membudget.Share{Bytes: req.imageBytes, What: "its images; send fewer or smaller ones"}
	eachChoice := choiceBytes + engine.BufferBytes(req.EngineRequest.TopLogprobs)
	choices := membudget.Share{Bytes: req.NumChoices() * eachChoice, Param: "n",
		What: "its choices; lower n, or send fewer prompts"}
	scores := membudget.Share{
		Param: "prompt_logprobs", FillsLater: true,
		What: "the prompt's log-probabilities; shorten the prompt, or ask for fewer alternatives",
	}
	replies := membudget.Share{Param: "n", FillsLater: true,
		What: "its replies; lower n, max_tokens or the number of logprobs"}
	experts := membudget.Share{Param: "routed_experts_prompt_start", FillsLater: true,
		What: "its routed experts; raise routed_experts_prompt_start, or lower n"}
	for _, p := range req.Prompts {
		experts.Bytes += req.N * req.expertBytes(len(p.IDs)-req.EngineRequest.ExpertsStart+min(p.maxTokens, shortReply))
		replies.Bytes += req.N * min(p.maxTokens, shortReply) * req.replyTokenBytes()
		if req.EngineRequest.ScorePrompt {
			scored := len(p.IDs) - req.EngineRequest.ScoreStart
			scores.Bytes += scored * engine.TokenBytes(req.EngineRequest.TopLogprobs)
		}
	}
	if len(req.EngineRequest.Images) > 0 {
		// The scheduler copies the prompt for each choice, to mark its images.
		choices.Bytes += req.PromptTokens * IDBytes
	}
	if req.EngineRequest.Logprobs || req.EngineRequest.ScorePrompt {
		replies.Bytes += membudget.EncoderBytes
	}
	if len(req.EngineRequest.Allowed) > 0 || req.grammarSource != nil || req.constraints.Budget != nil ||
		len(req.constraints.BadWords) > 0 {
		// Each choice has a logit mask, with one bit for each token of the vocabulary.
		choices.Bytes += req.NumChoices() * req.Frontend.Vocab / 8
	}
	return []membudget.Share{options, prompts, images, choices, scores, replies, experts}
}

// replyTokenBytes returns what a Collector keeps for each token of a reply, apart from the token's text.
func (req *Request) replyTokenBytes() int {
	return engine.TokenBytes(req.EngineRequest.TopLogprobs) + deltaTokenBytes
}

// textBytes returns the memory needed to keep the delta's text, which is held both in events and as one joined string.
func (d *Delta) textBytes() int {
	size := len(d.Text)
	for _, e := range d.Events {
		size += len(e.Text)
	}
	return 2 * size
}
