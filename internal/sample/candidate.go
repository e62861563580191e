package sample

import (
	"math"
	"slices"

	"lathe/internal/arith"
)

// A candidate is a token and its logit, packed into one sort key. A likelier token has a smaller key. Among equal
// logits the lower token id has the smaller key, so no two candidates tie.
type candidate uint64

const noCandidate candidate = math.MaxUint64

func newCandidate(token int, logit float32) candidate {
	bits := math.Float32bits(logit + 0) // adding 0 turns -0 into 0
	// Inverting all but the sign bit of a positive float makes larger floats compare as smaller integers.
	bits ^= uint32(int32(^bits)>>31) >> 1
	return candidate(bits)<<32 | candidate(token)
}

func (c candidate) token() int32 { return int32(uint32(c)) }

// topK returns the k likeliest tokens, best first, leaving out logits of NaN and -Inf. It reuses buf's memory.
func topK(buf []candidate, logits []float32, k int) []candidate {
	buf = buf[:0]
	floor := arith.NegInf // the k-th best logit at the last sort
	for token, logit := range logits {
		if logit > floor {
			buf = append(buf, newCandidate(token, logit))
			if len(buf) == 2*k {
				slices.Sort(buf)
				buf = buf[:k]
				floor = logits[buf[k-1].token()]
			}
		}
	}
	slices.Sort(buf)
	return buf[:min(k, len(buf))]
}

// Rerank adds a bias to the logit of each of the k likeliest tokens, and sets all other logits to minus infinity.
func (s *Sampler) Rerank(logits []float32, k int, bias func(token int32) float32) {
	kept := topK(s.candidates, logits, k)
	for i, c := range kept {
		s.adjusted[i] = logits[c.token()] + bias(c.token())
	}
	for token := range logits {
		logits[token] = arith.NegInf
	}
	for i, c := range kept {
		logits[c.token()] = s.adjusted[i]
	}
}
