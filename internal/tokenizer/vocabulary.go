package tokenizer

import (
	"hash/maphash"
	"math/bits"
)

const noToken = -1

// vocabulary holds the BPE model's tokens as raw bytes. Flat arrays take under half the memory of
// a map of strings, and give the garbage collector nothing to scan.
type vocabulary struct {
	text    []byte      // every token's bytes, end to end
	ranges  []byteRange // by id; empty where an id has no token
	table   []int32
	seed    maphash.Seed
	foreign map[string]int32 // tokens outside the byte-level alphabet, which encoding never gives
	plain   bool             // tokens are spelled as plain text, not in the byte-level alphabet
	count   int
	longest int
}

// byteRange is the range [start, end) of vocabulary.text.
type byteRange struct{ start, end uint32 }

// newVocabulary makes room for n tokens; no more may be added.
func newVocabulary(n int) *vocabulary {
	v := &vocabulary{
		ranges:  make([]byteRange, 0, n),
		table:   make([]int32, 1<<bits.Len(uint(2*n))), // at most half full, so probes are short
		seed:    maphash.MakeSeed(),
		foreign: map[string]int32{},
	}
	for i := range v.table {
		v.table[i] = noToken
	}
	return v
}

// add records a token that encoding can give.
func (v *vocabulary) add(id int32, bytes []byte) {
	v.store(id, bytes)
	*v.entry(string(bytes)) = id
}

// addForeign records a token that is not spelled in the alphabet.
func (v *vocabulary) addForeign(id int32, bytes []byte) {
	v.store(id, bytes)
	v.foreign[string(bytes)] = id
}

func (v *vocabulary) store(id int32, bytes []byte) {
	for len(v.ranges) <= int(id) {
		v.ranges = append(v.ranges, byteRange{})
	}
	v.ranges[id] = byteRange{uint32(len(v.text)), uint32(len(v.text) + len(bytes))}
	v.text = append(v.text, bytes...)
	v.count++
	v.longest = max(v.longest, len(bytes))
}

// entry returns the hash table entry that holds the word's id, or the empty entry where the id would go.
func (v *vocabulary) entry(word string) *int32 {
	mask := uint64(len(v.table) - 1)
	for i := maphash.String(v.seed, word); ; i++ {
		entry := &v.table[i&mask]
		if *entry == noToken || string(v.bytes(*entry)) == word {
			return entry
		}
	}
}

// find returns the token whose raw bytes are word.
func (v *vocabulary) find(word string) (int32, bool) {
	id := *v.entry(word)
	return id, id != noToken
}

// findSpelled finds a token by its spelling in tokenizer.json.
func (v *vocabulary) findSpelled(token string) (int32, bool) {
	if v.plain {
		return v.find(token)
	}
	var buf [32]byte
	if bytes, spelled := unspell(buf[:0], token); spelled {
		return v.find(string(bytes))
	}
	id, ok := v.foreign[token]
	return id, ok
}

func (v *vocabulary) bytes(id int32) []byte {
	if id < 0 || int(id) >= len(v.ranges) {
		return nil
	}
	s := v.ranges[id]
	if s.start == s.end {
		return nil
	}
	return v.text[s.start:s.end:s.end]
}

func (v *vocabulary) size() int { return len(v.ranges) }
