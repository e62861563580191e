package tokenizer

import (
	"slices"
	"strings"
	"sync"
)

// Memo caches the ids of the text between added tokens, which do not depend on the text around them. In a
// conversation those pieces are the messages. So when a history grows by one turn, only that turn is encoded,
// and the rest is just scanned. A Memo is safe for concurrent use.
type Memo struct {
	tokenizer *Tokenizer
	limit     int

	mu sync.Mutex
	// When recent reaches half of the limit, it replaces older. A piece in older that is used again is copied
	// back to recent.
	recent, older map[memoKey]memoEntry
	bytes         int
}

type memoKey struct {
	salt       string // keeps a tenant from learning, by timing, what another has sent
	piece      string
	first      bool           // the piece starts the text, and that changes its ids
	unprefixed bool           // the piece gets no space from a Prepend normalizer
	encoder    *PromptEncoder // nil for Memo.Encode, which may give the same piece other ids
}

type memoEntry struct {
	key memoKey // a copy, which does not keep the whole prompt alive
	ids []int32
}

const (
	// Pieces shorter than shortestPiece bytes are not cached, because encoding them costs no more than caching
	// them.
	shortestPiece = 64
	entryBytes    = 150
)

// NewMemo returns a memo whose size is limited to about the given number of bytes.
func (t *Tokenizer) NewMemo(bytes int) *Memo {
	return &Memo{tokenizer: t, limit: bytes, recent: map[memoKey]memoEntry{}}
}

// Encode gives the same ids as Tokenizer.Encode.
func (m *Memo) Encode(text, salt string, addSpecial bool) []int32 {
	return m.tokenizer.encode(text, addSpecial, m, salt)
}

func (m *Memo) get(key memoKey) ([]int32, bool) {
	if m == nil || len(key.piece) < shortestPiece {
		return nil, false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	entry, ok := m.recent[key]
	if !ok {
		entry, ok = m.older[key]
		if ok {
			m.keep(entry)
		}
	}
	return entry.ids, ok
}

func (m *Memo) put(key memoKey, ids []int32) {
	if m == nil || len(key.piece) < shortestPiece || len(key.piece)+4*len(ids) > m.limit/8 {
		return
	}
	key.salt = strings.Clone(key.salt)
	key.piece = strings.Clone(key.piece)
	entry := memoEntry{key, slices.Clone(ids)}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.keep(entry)
}

func (m *Memo) keep(e memoEntry) {
	size := len(e.key.salt) + len(e.key.piece) + 4*len(e.ids) + entryBytes
	m.bytes += size
	if m.bytes > m.limit/2 {
		m.older = m.recent
		m.recent = map[memoKey]memoEntry{}
		m.bytes = size
	}
	m.recent[e.key] = e
}
