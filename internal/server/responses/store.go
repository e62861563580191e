package responses

import (
	"crypto/sha256"
	"encoding/json"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"lathe/internal/frontend/membudget"
	"lathe/internal/server/httpcall"
)

const (
	// storeBudgetDivisor sizes the store as a fraction of the requests' memory budget. That budget is a quarter of the
	// memory that the model leaves free. The budget and the store, plus as much again in garbage, therefore take five
	// eighths of the free memory.
	storeBudgetDivisor = 4
	// storeAge is how long a response is kept after its last use.
	storeAge = 24 * time.Hour

	// These estimate the memory of the structs, ids and map entries. A test compares them with the heap.
	nodeBytes           = 448
	storedResponseBytes = 320
)

// An itemNode is one item of a conversation, linked to the items before it. The last node therefore identifies the
// whole conversation. A node never changes, so it may be read without the store's lock, even after its eviction.
type itemNode struct {
	parent *itemNode
	id     string          // random, so that no other client can predict it
	json   json.RawMessage // as the client or the server wrote it
	// digest is a hash of the owner's API key and of every item up to and including this one.
	digest [sha256.Size]byte
	// chainBytes is the memory of every node up to and including this one.
	chainBytes int
}

// appendItem returns the conversation that ends in parent, with one more item. parent may be nil.
func appendItem(owner httpcall.KeyID, parent *itemNode, id string, item json.RawMessage) *itemNode {
	n := &itemNode{parent: parent, id: id, json: item}
	n.chainBytes = parent.totalBytes() + n.bytes()
	hash := sha256.New()
	if parent == nil {
		hash.Write(owner[:])
	} else {
		hash.Write(parent.digest[:])
	}
	hash.Write(item)
	hash.Sum(n.digest[:0])
	return n
}

func (n *itemNode) bytes() int { return nodeBytes + cap(n.json) }

func (n *itemNode) totalBytes() int {
	if n == nil {
		return 0
	}
	return n.chainBytes
}

// since returns the nodes after ancestor and up to n, oldest first. A nil ancestor gives them all.
func (n *itemNode) since(ancestor *itemNode) []*itemNode {
	var nodes []*itemNode
	for ; n != nil && (ancestor == nil || n.digest != ancestor.digest); n = n.parent {
		nodes = append(nodes, n)
	}
	slices.Reverse(nodes)
	return nodes
}

// A storedResponse never changes once it is in the store.
type storedResponse struct {
	owner httpcall.KeyID
	id    string
	// settings holds the fields that a client repeats in every turn, such as tools. fields holds the others, except
	// output.
	settings *itemNode
	fields   json.RawMessage
	// lastInput is the last item that the model was given. last is the last item after the output was appended.
	lastInput, last *itemNode
}

func (r *storedResponse) bytes() int { return storedResponseBytes + cap(r.fields) }

// A Store keeps responses in memory, and evicts the least recently used. It is safe for concurrent use.
//
// Like the prefix cache, it is a tree in which conversations share their common prefix. A conversation therefore takes
// memory in proportion to its length, whether the client chains its turns by id or sends the whole history in each
// request. A node stays for as long as any stored response's conversation includes it.
type Store struct {
	// Forgets drops each response as soon as it has been added. It must be set before the store is used.
	Forgets bool
	limit   int

	mu        sync.Mutex
	bytes     int
	responses *simplelru.LRU[string, *responseEntry]
	byDigest  map[[sha256.Size]byte]*nodeEntry
	byID      map[string]*nodeEntry
	sweeping  bool // a timer will call sweep
}

type responseEntry struct {
	*storedResponse
	usedAt time.Time
}

type nodeEntry struct {
	*itemNode
	owner      httpcall.KeyID
	responseID string // the response that first stored the node
	references int    // from child nodes and from responses
}

// NewStore returns an empty store, whose size is a fraction of the requests' memory budget.
func NewStore(budget *membudget.Budget) *Store {
	return newStore(budget.Limit() / storeBudgetDivisor)
}

func newStore(limit int) *Store {
	responses, _ := simplelru.NewLRU[string, *responseEntry](math.MaxInt, nil) // fails only for a count below 1
	return &Store{limit: limit, responses: responses, byDigest: map[[sha256.Size]byte]*nodeEntry{},
		byID: map[string]*nodeEntry{}}
}

// add stores r and reports true, unless r would not fit even in an empty store.
func (s *Store) add(r storedResponse) bool {
	if r.bytes()+r.settings.totalBytes()+r.last.totalBytes() > s.limit {
		return false
	}
	if s.Forgets {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.settings = s.retain(&r, r.settings)
	r.last = s.retain(&r, r.last)
	r.lastInput = s.byDigest[r.lastInput.digest].itemNode
	s.responses.Add(r.id, &responseEntry{&r, time.Now()})
	s.bytes += r.bytes()
	for s.bytes > s.limit {
		_, oldest, _ := s.responses.GetOldest()
		s.evict(oldest)
	}
	s.scheduleSweep()
	return s.responses.Contains(r.id)
}

// retain adds a reference to the conversation that ends in last, and returns the store's own copy of last.
func (s *Store) retain(r *storedResponse, last *itemNode) *itemNode {
	var missing []*itemNode
	for ; last != nil && s.byDigest[last.digest] == nil; last = last.parent {
		missing = append(missing, last)
	}
	var parent *itemNode
	if last != nil {
		known := s.byDigest[last.digest]
		known.references++
		parent = known.itemNode
	}
	for _, n := range slices.Backward(missing) {
		own := *n
		own.parent = parent
		own.chainBytes = parent.totalBytes() + own.bytes()
		entry := &nodeEntry{itemNode: &own, owner: r.owner, responseID: r.id, references: 1}
		s.byDigest[own.digest] = entry
		s.byID[own.id] = entry
		s.bytes += own.bytes()
		parent = &own
	}
	return parent
}

// release undoes retain.
func (s *Store) release(last *itemNode) {
	for n := last; n != nil; n = n.parent {
		entry := s.byDigest[n.digest]
		entry.references--
		if entry.references > 0 {
			return
		}
		delete(s.byDigest, n.digest)
		delete(s.byID, n.id)
		s.bytes -= n.bytes()
	}
}

func (s *Store) evict(r *responseEntry) {
	s.responses.Remove(r.id)
	s.bytes -= r.bytes()
	s.release(r.settings)
	s.release(r.last)
}

// use returns a response and marks it as recently used. It returns nil if the response is missing or belongs to another
// key.
func (s *Store) use(owner httpcall.KeyID, id string) *responseEntry {
	entry, ok := s.responses.Peek(id)
	if !ok || entry.owner != owner {
		return nil
	}
	s.responses.Get(id)
	entry.usedAt = time.Now()
	return entry
}

// response returns a stored response, or nil.
func (s *Store) response(owner httpcall.KeyID, id string) *storedResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	if entry := s.use(owner, id); entry != nil {
		return entry.storedResponse
	}
	return nil
}

// item returns a stored item, or nil. This counts as a use of the item's response.
func (s *Store) item(owner httpcall.KeyID, id string) json.RawMessage {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry := s.byID[id]
	if entry == nil || entry.owner != owner {
		return nil
	}
	s.use(owner, entry.responseID)
	return entry.json
}

// remove deletes a response, and reports whether it was there.
func (s *Store) remove(owner httpcall.KeyID, id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry := s.use(owner, id)
	if entry != nil {
		s.evict(entry)
	}
	return entry != nil
}

// scheduleSweep sets a timer for the next expiry, so that responses expire on an idle server too.
func (s *Store) scheduleSweep() {
	if _, oldest, ok := s.responses.GetOldest(); ok && !s.sweeping {
		s.sweeping = true
		time.AfterFunc(storeAge-time.Since(oldest.usedAt), s.sweep)
	}
}

func (s *Store) sweep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		_, oldest, ok := s.responses.GetOldest()
		if !ok || time.Since(oldest.usedAt) < storeAge {
			break
		}
		s.evict(oldest)
	}
	s.sweeping = false
	s.scheduleSweep()
}

// Bytes returns the memory that the stored responses take.
func (s *Store) Bytes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.bytes
}
