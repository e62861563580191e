package parallel

import "lathe/internal/graph"

// A builder records one rank's program. It implements graph.Rank.
type builder struct {
	*plan
	rank int
	own  *graph.Program
	ops  []graph.Op // of the pass being recorded

	// These lead from the whole program's parts to the rank's.
	values  map[*graph.Value]*graph.Value
	states  map[*graph.State]*graph.State
	weights map[share]*graph.Weight
	clones  map[graph.Op]graph.Op

	once map[graph.Op]*graph.Value
}

// rankProgram returns the program of one rank.
func (p *plan) rankProgram(whole *graph.Program, rank int) *graph.Program {
	b := &builder{
		plan:    p,
		rank:    rank,
		own:     &graph.Program{},
		values:  map[*graph.Value]*graph.Value{},
		states:  map[*graph.State]*graph.State{},
		weights: map[share]*graph.Weight{},
		clones:  map[graph.Op]graph.Op{},
		once:    map[graph.Op]*graph.Value{},
	}
	for _, s := range whole.States {
		b.states[s] = new(*s)
		b.own.States = append(b.own.States, b.states[s])
	}
	b.own.Ops = b.pass(whole.Ops)
	for _, d := range whole.Drafters {
		own := *d
		own.Extend = b.pass(d.Extend)
		own.Ops = b.pass(d.Ops)
		b.own.Drafters = append(b.own.Drafters, &own)
	}
	return b.own
}

func (b *builder) pass(ops []graph.Op) []graph.Op {
	b.ops = nil
	for _, op := range ops {
		b.add(op)
	}
	return b.ops
}

// add records the rank's part of an operation, followed by an all-reduce if the plan has one there.
func (b *builder) add(op graph.Op) {
	_, out := op.Operands()
	if out != nil {
		parts, _ := b.Parts(out)
		b.values[out] = b.NewValue(out.Width/parts, out)
	}
	var result *graph.Value
	if sharded, ok := op.(graph.ShardOp); ok {
		result = sharded.Shard(b)
	} else {
		result = b.Record(b.Clone(op))
	}
	if b.allReduced[out] {
		result = b.Record(&graph.AllReduce{In: result, Ranks: b.Ranks(), Out: b.NewValue(result.Width, result)})
	}
	b.values[out] = result
}

func (b *builder) Index() int { return b.rank }

func (b *builder) Clone(op graph.Op) graph.Op {
	clone := graph.CloneOp(op, func(v *graph.Value) *graph.Value { return b.values[v] }, b.clones)
	graph.Rewire(clone, func(s *graph.State) *graph.State { return b.states[s] })
	return clone
}

func (b *builder) Slice(w *graph.Weight, axis graph.Axis, parts int) *graph.Weight {
	return b.slice(w, int(axis), part{b.rank * parts / b.Ranks(), parts})
}

func (b *builder) SliceStart(n int) int { return part{b.rank, b.Ranks()}.start(n) }

func (b *builder) NewValue(width int, rowsOf *graph.Value) *graph.Value {
	v := &graph.Value{ID: len(b.own.Values), Width: width, OutputRowsOnly: rowsOf.OutputRowsOnly}
	b.own.Values = append(b.own.Values, v)
	return v
}

func (b *builder) Record(op graph.Op) *graph.Value {
	graph.Rewire(op, b.replicate)
	b.ops = append(b.ops, op)
	_, out := op.Operands()
	return out
}

// replicate gives the rank a whole copy of a weight, unless the weight is already the rank's own.
func (b *builder) replicate(w *graph.Weight) *graph.Weight {
	if b.weights[share{Weight: w, own: true}] != nil {
		return w
	}
	return b.Slice(w, graph.OutputAxis, 1)
}

func (b *builder) Once(key graph.Op, record func() *graph.Value) *graph.Value {
	if b.once[key] == nil {
		b.once[key] = record()
	}
	return b.once[key]
}
