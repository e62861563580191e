package tokenizer

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// randomBPE has three letters, so that merges collide often. Its merges have random priorities, which unlike trained
// ones let a byte change the tokens far before it.
func randomBPE(rng *rand.Rand) *bpe {
	const size = 40
	vocab := newVocabulary(size)
	for id := range int32(3) {
		vocab.add(id, []byte{byte(id)})
	}
	merges := map[pair]merge{}
	for _, rank := range rng.Perm(size - vocab.count) {
		p := pair{rng.Int32N(int32(vocab.count)), rng.Int32N(int32(min(vocab.count, 6)))}
		if rng.IntN(2) == 0 {
			p = pair{p.right, p.left}
		}
		joined := slices.Concat(vocab.bytes(p.left), vocab.bytes(p.right))
		id, ok := vocab.find(string(joined))
		if !ok {
			id = int32(vocab.count)
			vocab.add(id, joined)
		}
		merges[p] = merge{int32(rank), id}
	}
	return newBPE(vocab, merges, false)
}

// mergeByDefinition looks through the whole word for each merge.
func mergeByDefinition(b *bpe, word []byte) []int32 {
	var ids []int32
	for _, c := range word {
		ids = append(ids, b.byteIDs[c])
	}
	for {
		at, best := -1, merge{}
		for i := range len(ids) - 1 {
			if m, ok := b.merges[pair{ids[i], ids[i+1]}]; ok && (at < 0 || m.priority < best.priority) {
				at, best = i, m
			}
		}
		if at < 0 {
			return ids
		}
		ids = slices.Replace(ids, at, at+2, best.id)
	}
}

func TestWindowsDoNotChangeIDs(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 2))
	for range 3000 {
		m := merger{bpe: randomBPE(rng)}
		var word []byte
		for range rng.IntN(30) {
			word = append(word, m.vocab.bytes(rng.Int32N(int32(m.vocab.count)))...)
		}
		earlier := []int32{0, 1, 2} // another word's tokens, which no window may reopen
		want := slices.Concat(earlier, mergeByDefinition(m.bpe, word))
		for _, size := range []int{1, 2, 5, window} {
			got := m.appendInWindows(slices.Clone(earlier), m.appendBytes(nil, string(word)), size)
			if !slices.Equal(got, want) {
				t.Fatalf("%v in windows of %d: %s", word, size, difference(got, want))
			}
		}
	}
}
