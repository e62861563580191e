package graph

// Attention rounds K and V into Cache, then attends causally over the cache, with grouped queries.
// The context is cut at multiples of SpanTokens; each span has its own softmax, and spans merge in
// order. So spans may be computed anywhere, and prefill and decode agree.
//
// With Chosen, a row's context is the tokens that it lists, and spans cut that list. V may then be
// nil: a token's value is the first columns of its key, as in a latent cache.
type Attention struct {
	Q, K, V *Value
	Chosen  *Index
	Cache   *State
	Scale   float32
	Out     *Value
}

// SpanTokens is the length of an attention span. Changing it changes the bits.
const SpanTokens = 16 * PageTokens

// Dim returns the width of a query or key head.
func (op *Attention) Dim() int { return op.K.Width / op.Cache.Heads }

// ValueDim returns the width of a value head.
func (op *Attention) ValueDim() int { return op.Out.Width / (op.Q.Width / op.Dim()) }

// Group returns the number of query heads that share a key head.
func (op *Attention) Group() int { return op.Q.Width / op.K.Width }

// Index chooses the tokens that a row attends to. They come in pools of Cache.Every, and the row that
// completes a pool rounds its K into Cache. A pool's score is the sum, over Q's heads in order, of the
// head's weight times the positive part of its product with that key. Nil Weights are ones.
//
// Out lists, in ascending order, the tokens of the Top complete pools, the earlier winning a tie, and
// then those of the unfinished one. Its numbers are whole, and those past Count are undefined.
type Index struct {
	Q, K, Weights *Value
	Top           int
	Cache         *State
	Out           *Value
}

// Count returns how many tokens are chosen for the row with an index in its sequence.
func (op *Index) Count(index int) int {
	pool := op.Cache.Every
	return min((index+1)/pool, op.Top)*pool + (index+1)%pool
}
