package cache

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// A world is a cache and a device that records, for each token of each page, whose state it holds.
type world struct {
	*testing.T
	*Cache
	memory [][pageTokens]string
	users  []*user
}

type user struct {
	Lease
	salt     string
	tokens   []int32
	computed int
}

func (u *user) state(i int) string { return fmt.Sprint(u.salt, u.tokens[:i+1]) }

func (w *world) cell(u *user, i int) *string { return &w.memory[u.Pages[i/pageTokens]][i%pageTokens] }

// start returns how many tokens were reused, or -1 if there was no room.
func (w *world) start(u *user) int {
	m, held := w.Match(u.salt, u.tokens[:len(u.tokens)-1]), w.Held()
	if m.Cost(len(u.tokens)) > w.Size()-held {
		return -1
	}
	for _, c := range w.Acquire(&u.Lease, m, len(u.tokens), nil) {
		w.memory[c.To] = w.memory[c.From]
	}
	if w.Held()-held != m.Cost(len(u.tokens)) {
		w.Fatalf("acquiring took %d pages, not the %d foretold", w.Held()-held, m.Cost(len(u.tokens)))
	}
	u.computed, w.users = m.Tokens, append(w.users, u)
	return m.Tokens
}

func (w *world) compute(u *user, n int) {
	for range min(n, len(u.tokens)-u.computed) {
		*w.cell(u, u.computed) = u.state(u.computed)
		u.computed++
	}
	w.Publish(&u.Lease, u.tokens[:u.computed])
}

func (w *world) release(u *user) {
	w.Release(&u.Lease, u.tokens[:u.computed])
	w.users = slices.DeleteFunc(w.users, func(other *user) bool { return other == u })
}

func (w *world) check() {
	held := map[int32]bool{}
	for _, u := range w.users {
		for _, page := range u.Pages {
			held[page] = true
		}
		for i := range u.computed {
			if got := *w.cell(u, i); got != u.state(i) {
				w.Fatalf("token %d of %v has the state of %v", i, u.tokens, got)
			}
		}
	}
	idle := 0
	for n := w.idle.next; n != &w.idle; n = n.next {
		idle++
	}
	if len(held) != w.Held() || len(w.free)+idle+len(held) != w.Size() {
		w.Fatalf("%d free, %d idle and %d held (counted as %d) are not the pool of %d", len(w.free), idle, len(held), w.Held(), w.Size())
	}
	if len(w.roots) > w.Size()-len(w.free) {
		w.Fatalf("%d salts outlive their pages", len(w.roots))
	}
}

func TestRandomUse(t *testing.T) {
	for seed := range uint64(40) {
		rng := rand.New(rand.NewPCG(seed, 0))
		roomy, pages := seed%4 == 0, 2+rng.IntN(20)
		if roomy {
			pages = 2000
		}
		w := &world{T: t, Cache: New(pages, true), memory: make([][pageTokens]string, pages)}
		past := []*user{{}}
		for range 200 {
			switch action := rng.IntN(4); {
			case action == 0 || len(w.users) == 0:
				base := past[rng.IntN(len(past))]
				u := &user{salt: fmt.Sprint(rng.IntN(5) / 4 * rng.IntN(50)), tokens: slices.Clone(base.tokens[:rng.IntN(min(len(base.tokens), 70)+1)])}
				for range 1 + rng.IntN(30) {
					u.tokens = append(u.tokens, rng.Int32N(2))
				}
				want := longestComputed(past, u)
				if got := w.start(u); roomy && got != want {
					t.Fatalf("seed %d: reused %d tokens, want %d", seed, got, want)
				}
				past = append(past, u)
			case action == 1:
				w.release(w.users[rng.IntN(len(w.users))])
			default:
				w.compute(w.users[rng.IntN(len(w.users))], rng.IntN(60))
			}
			w.check()
		}
	}
}

// longestComputed is what a cache that never evicts can offer u.
func longestComputed(past []*user, u *user) (longest int) {
	for _, other := range past {
		computed := other.computed
		if len(other.Pages) > 0 {
			computed -= computed % pageTokens // a running sequence shares whole pages only
		}
		if other.salt == u.salt {
			longest = max(longest, commonPrefix(other.tokens[:computed], u.tokens[:len(u.tokens)-1]))
		}
	}
	return longest
}

func TestEvictionTakesTheTailOfTheOldest(t *testing.T) {
	w := &world{T: t, Cache: New(6, true), memory: make([][pageTokens]string, 6)}
	run := func(token int32, pages int) {
		u := &user{tokens: slices.Repeat([]int32{token}, pages*pageTokens)}
		w.start(u)
		w.compute(u, len(u.tokens))
		w.release(u)
	}
	run(1, 3)
	run(2, 3)
	run(3, 1)
	for token, want := range map[int32]int{1: 2 * pageTokens, 2: 3 * pageTokens} {
		if got := w.Match("", slices.Repeat([]int32{token}, 100)).Tokens; got != want {
			t.Errorf("sequence %d keeps %d tokens, want %d", token, got, want)
		}
	}
}
