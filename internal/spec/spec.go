// Package spec is the policy for speculative decoding: it decides which draft tokens each step verifies.
//
// There are two kinds of drafts. Host drafts are tokens that are known when a step is planned. They come from suffix
// decoding (n-gram matching, or prompt lookup) and from text that a grammar forces. Device drafts are made during the
// step by one of the program's drafters, such as an MTP head or a draft model, so only the drafter and the number are
// chosen here. In a sequence, the host drafts come first and the device drafts continue from them.
//
// Each Drafter proposes drafts with an estimated acceptance rate. The Chooser takes the drafts that give the most
// expected tokens for the measured cost of a step.
//
// Draft acceptance itself is in the back ends; see graph.Seq.HostDrafts. A draft is accepted only if it is the token
// that the target model samples at that position, so there is no rejection sampling, and nothing decided here can
// change a reply.
//
// The package works on token ids and seconds alone. One goroutine uses a Chooser, except where a method says otherwise.
package spec

import "lathe/internal/graph"

// A Drafter is a source of drafts, like a proposer in vLLM.
type Drafter interface {
	// Propose appends up to n drafts that continue a sequence's tokens.
	Propose(to []Draft, s *Sequence, n int) []Draft
	// Learn updates the drafter's acceptance rates after a step. seq and result are the sequence's part of that step,
	// and s.Tokens already ends with the accepted tokens.
	Learn(s *Sequence, seq *graph.Seq, result *graph.SeqResult)
}

// Draft is one proposed token.
type Draft struct {
	// Token is unset for a device draft, which has yet to be made.
	Token int32
	// AcceptRate is the chance that the draft is accepted, given that the earlier drafts were.
	AcceptRate float32
}

// Sequence is one running request's state for speculative decoding.
type Sequence struct {
	// Tokens is the prompt and the reply so far. The scheduler keeps it up to date.
	Tokens []int32

	promptLen int
	maxLen    int
	salt      string

	// These are the suffix drafter's.
	ngrams       ngramIndex // indexes Tokens; allocated by the first search
	match        match
	suffixRecord missRecord

	// These are the device drafters'.
	deviceRecords [graph.MaxDrafters]missRecord
	vocabUsage    vocabUsage
}

// NewSequence returns the state for a request. maxLen bounds the prompt plus the reply, and salt is the request's cache
// salt. Any goroutine may call NewSequence.
func (c *Chooser) NewSequence(prompt []int32, maxLen int, salt string) *Sequence {
	s := &Sequence{Tokens: prompt, promptLen: len(prompt), maxLen: maxLen, salt: salt}
	if c.vocab != nil {
		recent := prompt[max(0, len(prompt)-sequenceVocabMemory):]
		s.vocabUsage.add(recent, c.vocab.bandTokens, sequenceVocabMemory)
	}
	return s
}
