package tokenizer

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/zeebo/xxh3"
)

// Hash differs between any two tokenizers that encode or decode differently. It is taken from what was parsed, so the
// layout of the files does not change it, and neither do settings that have no effect.
func (t *Tokenizer) Hash() [sha256.Size]byte {
	hash := sha256.New()
	var tokens []byte
	for id := range int32(t.vocab.size()) {
		token := t.vocab.bytes(id)
		tokens = binary.AppendUvarint(tokens, uint64(len(token)))
		tokens = append(tokens, token...)
	}
	fmt.Fprintln(hash, xxh3.Hash(tokens), t.vocab.plain, t.vocab.foreign)

	var merges uint64 // a sum, because a map has no order
	var entry [16]byte
	for p, m := range t.bpe.merges {
		for i, n := range [...]int32{p.left, p.right, m.priority, m.id} {
			binary.LittleEndian.PutUint32(entry[4*i:], uint32(n))
		}
		merges += xxh3.Hash(entry[:])
	}
	fmt.Fprintln(hash, merges, t.bpe.ignoreMerges, t.bpe.byteIDs)
	if pieces := t.bpe.pieces; pieces != nil {
		fmt.Fprintln(hash, pieces.unknown, pieces.fuse)
	}

	for _, step := range t.normalize {
		fmt.Fprintf(hash, "%q\n", fmt.Sprint(step))
	}
	fmt.Fprintln(hash, t.splitting, t.decoder, t.postProcessor, t.added.list)
	for _, id := range slices.Sorted(maps.Keys(t.added.byID)) {
		fmt.Fprintln(hash, id, t.added.byID[id])
	}
	for _, m := range []*matcher{&t.added.raw, &t.added.normalized} {
		for _, node := range slices.Sorted(maps.Keys(m.tokens)) {
			token := m.tokens[node]
			fmt.Fprintln(hash, token.id, token.SingleWord, token.LeftStrip, token.RightStrip)
		}
		fmt.Fprintln(hash)
	}
	return [sha256.Size]byte(hash.Sum(nil))
}

// SameTokens reports whether two tokenizers have the same tokens, with the same ids and merges. They may still prepare
// or split a text differently.
func (t *Tokenizer) SameTokens(other *Tokenizer) bool {
	same := t.vocab.size() == other.vocab.size() && maps.Equal(t.bpe.merges, other.bpe.merges)
	for id := int32(0); same && int(id) < t.vocab.size(); id++ {
		same = bytes.Equal(t.vocab.bytes(id), other.vocab.bytes(id))
	}
	return same
}

// describeSplitting returns the value of Tokenizer.splitting.
func describeSplitting(steps []step[splitOptions]) (description string) {
	for _, s := range steps {
		options, _ := json.Marshal(s.options) // they came from JSON
		description += s.kind + string(options)
	}
	return description
}
