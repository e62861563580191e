package spec

import "lathe/internal/graph"

// The LM head is a large part of a drafter's cost, so the drafter skips the bands of the vocabulary that a sequence is
// unlikely to use. Vocabularies are ordered by frequency or by script, so those bands hold rare words and other
// languages.

// These are about how many recent tokens count, for one sequence and for all replies together.
const (
	sequenceVocabMemory = 512
	sharedVocabMemory   = 16 * sequenceVocabMemory
)

// A vocabUsage counts recent tokens by their band of the vocabulary.
type vocabUsage struct {
	counts [64]float32
	total  float32
}

// add counts tokens, and halves all the counts when their total passes twice memory.
func (u *vocabUsage) add(tokens []int32, bandTokens int, memory float32) {
	for _, token := range tokens {
		u.counts[int(token)/bandTokens%len(u.counts)]++
	}
	u.total += float32(len(tokens))
	if u.total > 2*memory {
		for band := range u.counts {
			u.counts[band] /= 2
		}
		u.total /= 2
	}
}

// A vocabTrimmer chooses the part of the vocabulary that the device's drafters score.
type vocabTrimmer struct {
	bandTokens int        // the size of a band
	usage      vocabUsage // of all replies
}

func newVocabTrimmer(vocab int) *vocabTrimmer {
	t := &vocabTrimmer{bandTokens: graph.BandTokens(vocab)}
	// Every band starts with one use, so that none is rare before there is evidence.
	for band := range t.usage.counts {
		t.usage.counts[band] = 1
		t.usage.total++
	}
	return t
}

// learn counts the tokens that a sequence has just generated.
func (t *vocabTrimmer) learn(s *Sequence, tokens []int32) {
	s.vocabUsage.add(tokens, t.bandTokens, sequenceVocabMemory)
	t.usage.add(tokens, t.bandTokens, sharedVocabMemory)
}

// rareBands returns the bands that a sequence uses so seldom that scoring them would cost more than the drafts that are
// lost without them. One use by the sequence itself is enough to bring a band back.
func (t *vocabTrimmer) rareBands(s *Sequence) (rare graph.VocabMask) {
	const (
		minFrequency = 1. / 2048
		// The usage of all replies counts as this many of the sequence's own tokens.
		sharedWeight = sequenceVocabMemory
	)
	for band, own := range s.vocabUsage.counts {
		shared := sharedWeight * t.usage.counts[band] / t.usage.total
		if own+shared < minFrequency*(s.vocabUsage.total+sharedWeight) {
			rare |= 1 << band
		}
	}
	return rare
}
