package tokenizer

import (
	"slices"
	"sync/atomic"
)

// window is how many bytes of a long word are merged at once. It keeps the work in the L1 cache,
// and is several times the longest token of real vocabularies (128 bytes in Qwen's and Llama's).
const window = 1024

// bpe is the merge table.
type bpe struct {
	vocab        *vocabulary
	merges       map[pair]merge
	byteIDs      [256]int32  // noToken for a byte that the vocabulary lacks; SmolLM2's lacks 21
	pieces       *pieceModel // nil in byte-level BPE
	ignoreMerges bool        // a word that is in the vocabulary becomes that token without merging

	// reachable records, by id, that merging a token's bytes is known to give that token. Most words are one
	// token, so this acts as a word cache that needs no lock, size limit or eviction.
	reachable []atomic.Bool
}

type pair struct{ left, right int32 }

// merge says which token a pair becomes. The merge with the lowest priority number (BPE's "rank") is applied
// first, and among equals the leftmost.
type merge struct{ priority, id int32 }

func newBPE(vocab *vocabulary, merges map[pair]merge, ignoreMerges bool) *bpe {
	b := &bpe{vocab: vocab, merges: merges, ignoreMerges: ignoreMerges}
	if !ignoreMerges {
		b.reachable = make([]atomic.Bool, vocab.size())
	}
	for i := range b.byteIDs {
		b.byteIDs[i], _ = vocab.find(string([]byte{byte(i)}))
	}
	return b
}

// merger holds the buffers of one Encode call.
type merger struct {
	*bpe
	symbols []symbol
	queue   mergeQueue
	initial []int32 // the word's tokens before any merge
	widths  []int32 // how many of those each of the word's merged tokens covers
}

// symbol is a token of the word being merged, stored at the index of its first initial token.
type symbol struct {
	id         int32
	prev, next int32
	merge      merge // with the next symbol; its priority is noMerge if there is none
}

const noMerge = -1

// appendWord appends the ids of one word.
func (m *merger) appendWord(ids []int32, word string) []int32 {
	for word != "" {
		cut := m.nextCut(word)
		ids = m.appendPart(ids, word[:cut])
		word = word[cut:]
	}
	return ids
}

// appendPart appends the ids of a word, or of a part of one that merges independently of the rest.
func (m *merger) appendPart(ids []int32, word string) []int32 {
	id, isToken := m.vocab.find(word)
	if isToken && (m.ignoreMerges || m.reachable[id].Load()) {
		return append(ids, id)
	}
	m.initial = slices.Grow(m.initial[:0], len(word))
	if m.pieces != nil {
		m.initial = m.appendCharacters(m.initial, word)
	} else {
		m.initial = m.appendBytes(m.initial, word)
	}
	first := len(ids)
	ids = m.appendInWindows(ids, m.initial, window)
	if isToken && len(ids) == first+1 && ids[first] == id {
		m.reachable[id].Store(true)
	}
	return ids
}

// appendBytes appends the token of each byte. The library drops a byte that has no token, and lets its neighbours
// merge.
func (b *bpe) appendBytes(ids []int32, text string) []int32 {
	for i := range len(text) {
		if id := b.byteIDs[text[i]]; id != noToken {
			ids = append(ids, id)
		}
	}
	return ids
}

// appendInWindows gives the same ids as appendMerged, in linear time and with small buffers.
//
// A list of tokens is the correct merge of its bytes exactly when each pair of neighbours is the correct merge
// of that pair's bytes. The reason is that the first merge to cross a boundary would also cross it with only
// those two tokens present. So each window starts a few tokens before the end of the previous one. If the
// window's first token equals the token that was there before, every pair of neighbours comes from one of the
// two merges, and the whole list is correct. If not, the window starts twice as far back. It also reaches
// equally far forward, which keeps the total time linear.
func (m *merger) appendInWindows(ids, word []int32, size int) []int32 {
	const overlap = 2 // in tokens; a window often cuts its last token short, but seldom two
	first := len(ids)
	m.widths = m.widths[:0]
	for done, back := 0, overlap; done < len(word); {
		end := len(ids)
		keep, from := max(first, end-back), done
		for _, width := range m.widths[keep-first:] {
			from -= int(width)
		}
		to := min(len(word), done+max(size, done-from))
		ids = m.appendMerged(ids, word[from:to])
		if keep == first || ids[end] == ids[keep] && m.widths[end-first] == m.widths[keep-first] {
			ids = slices.Delete(ids, keep, end)
			m.widths = slices.Delete(m.widths, keep-first, end-first)
			done = to
			back = overlap
		} else {
			ids, back = ids[:end], 2*back
			m.widths = m.widths[:end-first]
		}
	}
	return ids
}

// appendMerged starts with one symbol for each initial token, and applies the best merge until none is left.
func (m *merger) appendMerged(ids, word []int32) []int32 {
	n := int32(len(word))
	m.symbols = slices.Grow(m.symbols[:0], len(word))[:n]
	symbols := m.symbols
	for i := range n {
		symbols[i] = symbol{id: word[i], prev: i - 1, next: i + 1}
	}
	for i := range n {
		m.offer(i)
	}
	for len(m.queue) > 0 {
		priority, i := m.queue.pop()
		s := &symbols[i]
		if s.merge.priority != priority { // One of the pair has merged since it was queued.
			continue
		}
		absorbed := &symbols[s.next]
		absorbed.merge.priority = noMerge
		s.id, s.next = s.merge.id, absorbed.next
		if s.next < n {
			symbols[s.next].prev = i
		}
		m.offer(i)
		if s.prev >= 0 {
			m.offer(s.prev)
		}
	}
	for i := int32(0); i < n; i = symbols[i].next {
		ids = append(ids, symbols[i].id)
		m.widths = append(m.widths, symbols[i].next-i)
	}
	return ids
}

// offer queues the merge of symbol i with the next, if the table has one.
func (m *merger) offer(i int32) {
	s := &m.symbols[i]
	s.merge.priority = noMerge
	if int(s.next) == len(m.symbols) {
		return
	}
	if found, ok := m.merges[pair{s.id, m.symbols[s.next].id}]; ok {
		s.merge = found
		m.queue.push(found.priority, i)
	}
}
