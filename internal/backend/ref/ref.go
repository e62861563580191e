// Package ref is the reference back end: each operation in plain Go, with no regard for speed. It is the specification
// of every bit, and the other back ends are tested against it. An operation that is a graph.RowOp defines its own
// arithmetic, and this package only gives it plain loops.
package ref

import (
	"fmt"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/sample"
)

type executor struct {
	host.Queue
	program *graph.Program
	limits  backend.Limits
	weights map[*graph.Weight][]float32
	scales  map[*graph.Weight][]quant.RowScales // of quantized weights
	logs    map[logKey][]float32
	// A page holds FP32 numbers: either the entries of each state of one page table in turn, or cells of recurrent
	// state.
	pages, hostPages [][]byte
	pageBytes        int
	stateAt          []int // the offset of each PerToken state in a page
	tableOf          []int // the page table of each PerToken state
	cells            graph.Cells
	slots            *host.Slots
	link             *host.Link
	sampler          *sample.Sampler
	savedHidden      [][]float32   // what patches keep between a tower's segments
	values           [][][]float32 // [value][row][column]
}

// Compile reads the program's weights and returns an executor for it.
func Compile(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
	return CompileRank(p, limits, nil)
}

// CompileRank is Compile for one tensor-parallel rank.
func CompileRank(p *graph.Program, limits backend.Limits, link *host.Link) (backend.Executor, error) {
	e := &executor{
		program: p,
		link:    link,
		limits:  limits,
		weights: map[*graph.Weight][]float32{},
		scales:  map[*graph.Weight][]quant.RowScales{},
		logs:    map[logKey][]float32{},
		cells:   p.Cells(),
		slots:   host.NewSlots(limits, p.Drafters),
		sampler: sample.New(p.Vocab(), arith.Vector{}),
		values:  make([][][]float32, len(p.Values)),
	}
	for _, w := range p.Weights {
		var err error
		e.weights[w], err = w.Floats()
		if err == nil && w.Scheme.Quantized() {
			groups, outputs, _ := w.Matrices()
			e.scales[w], err = w.ReadScales(0, groups*outputs)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, op := range p.AllOps() {
		if in := graph.CollectiveInput(op); in != nil {
			link.Reserve(max(limits.Rows, limits.Outputs), in)
		}
	}
	groups, tableOf := p.CacheGroups()
	e.tableOf = tableOf
	e.slots.UseCacheGroups(groups)
	e.slots.UseRouting(p.Routing())
	used := make([]int, 1+groups.WindowTables) // the bytes in a page of each table
	for _, s := range p.States {
		e.stateAt = append(e.stateAt, used[tableOf[s.ID]])
		if s.Kind == graph.PerToken {
			used[tableOf[s.ID]] += 4 * s.PerPage()
		}
	}
	e.pageBytes = max(slices.Max(used), e.cells.Bytes())
	for range limits.Pages + limits.HostPages {
		e.pages = append(e.pages, make([]byte, e.pageBytes))
	}
	e.hostPages = e.pages[limits.Pages:]
	return e, nil
}

func (e *executor) Close() {}

func (e *executor) StatePages() int { return e.cells.Pages(e.pageBytes / e.cells.Bytes()) }

func (e *executor) HostPage(n int32) [][]byte { return e.hostPages[n : n+1] }

func (e *executor) Wait(result *graph.BatchResult) error {
	job := e.Next()
	b := job.Batch
	move := func(copies []graph.Copy, to, from [][]byte) {
		for _, c := range copies {
			copy(to[c.To], from[c.From])
		}
	}
	move(b.Evictions, e.hostPages, e.pages)
	move(b.Copies, e.pages, e.pages)
	move(b.Saves, e.hostPages, e.pages)
	move(b.Loads, e.pages, e.hostPages)
	e.slots.Step(job, result, e)
	return nil
}

// Compute implements host.Computer.
func (e *executor) Compute(pass graph.Pass) {
	for _, op := range e.program.Pass(pass) {
		e.run(op)
	}
}

// run computes one operation. It takes the rows in order, so each row finds the state that the previous row left.
func (e *executor) run(op graph.Op) {
	switch op := op.(type) {
	case *graph.Sample:
		for o := range e.slots.Outputs {
			e.slots.Sample(o, e.sampler, e.in(op.Logits, o))
		}
		return
	case *graph.DraftSample:
		for o := range e.slots.Outputs {
			e.slots.DraftSample(o, e.sampler, e.in(op.Logits, o), e.in(op.Hidden, o))
		}
		return
	case *graph.BlockSample:
		sampler := host.BlockSampler{BlockSample: op, Env: rowEnv{e}, Sampler: e.sampler,
			Scratch: make([]float32, 2*op.Rank())}
		for run := range e.slots.Runs {
			e.slots.SampleBlock(run, sampler)
		}
		return
	case *graph.WriteKV:
		e.storeAll(op.Cache, op.K, op.V)
		return
	case *graph.Attention:
		if op.Bidirectional {
			e.storeAll(op.Cache, op.K, op.V) // a row attends to later rows too
		}
	case *graph.UpdateConvState:
		for r, row := range e.slots.Rows {
			if row.Log >= 0 {
				e.logs[logKey{op.Past, row.Log}] = e.in(op.In, r)
			} else {
				e.storeConvRow(op, row, e.in(op.In, r))
			}
		}
		return
	}

	_, out := op.Operands()
	rows := len(e.slots.Rows)
	if out.OutputRowsOnly {
		rows = len(e.slots.Outputs)
	}
	if in := graph.CollectiveInput(op); in != nil && rows > 0 {
		for r := range rows {
			e.link.Post(r, e.in(in, r))
		}
		e.link.Meet()
	}
	e.values[out.ID] = make([][]float32, rows)
	for r := range rows {
		if op, ok := op.(graph.RowOp); ok {
			e.values[out.ID][r] = make([]float32, out.Width)
			op.RowFunc(rowEnv{e})(r)
			continue
		}
		e.values[out.ID][r] = e.row(op, r)
	}
}

// in returns row r of a value, or nil if the value is nil.
func (e *executor) in(v *graph.Value, r int) []float32 {
	if v == nil {
		return nil
	}
	return e.values[v.ID][r]
}

// row returns row r of an operation's output.
func (e *executor) row(op graph.Op, r int) []float32 {
	in := func(v *graph.Value) []float32 { return e.in(v, r) }
	out := make([]float32, graph.Rows(op).Width)
	switch op := op.(type) {
	case *graph.Embed:
		row := e.slots.Rows[r]
		if op.TokensOnly {
			row.Embedding = nil
		}
		if row.Index > 0 || !op.ZeroFirstToken {
			embed(op, out, e.weights[op.Table], row)
		}
	case *graph.LoadDraftHidden:
		copy(out, e.slots.Hidden(r)[op.First:])
	case *graph.NGram:
		for head, part := range slices.Collect(slices.Chunk(out, op.Table.Shape[1])) {
			if entry := op.Entry(head, func(back int) int32 { return e.slots.Token(r, back) }); entry >= 0 {
				copy(part, e.weights[op.Table][len(part)*entry:])
			}
		}
		for i := 0; op.Table.Scheme.Quantized() && i < len(out); i++ {
			out[i] *= e.scales[op.Table][0].Blocks[0]
		}
	case *graph.Norm:
		return norm(op, in(op.In), e.weights[op.Weight], e.weights[op.Bias])
	case *graph.Linear:
		out = e.multiply(in(op.In), op.Matrix, 0)
		if op.Bias != nil {
			return zip(out, e.weights[op.Bias], add)
		}
	case *graph.GroupedLinear:
		return e.groupedLinear(op, r)
	case *graph.SwiGLU:
		return swiGLU(op, in(op.Gate), in(op.Up))
	case *graph.WeightedSum:
		return weightedSum(op, in(op.In), in(op.Weights), in(op.Addend))
	case *graph.Rotary:
		return rotary(in(op.In), op.Rope, e.slots.Rows[r])
	case *graph.Conv:
		return conv(op, e.convRows(op.ConvState, r), e.weights[op.Taps])
	case *graph.KeyPool:
		if (e.slots.Rows[r].Index+1)%op.Size() == 0 {
			rows := e.convRows(op.ConvState, r)
			for c := range out {
				out[c] = op.Column(rows, e.weights[op.Bias], c)
			}
		}
	case *graph.DeltaGate:
		for c, x := range zip(in(op.In), e.weights[op.Bias], add) {
			out[c] = op.Decay(x, arith.Exp(e.weights[op.LogRate][c/(len(out)/op.LogRate.Len())]))
		}
	case *graph.GatedDeltaRule:
		return e.gatedDeltaRule(op, r)
	case *graph.SparseIndexer:
		return e.selectTokens(op, r)
	case *graph.Attention:
		return e.attention(op, r)
	case *graph.AllReduce:
		copy(out, e.link.Posted(0, r, len(out)))
		for rank := 1; rank < op.Ranks; rank++ {
			out = zip(out, e.link.Posted(rank, r, len(out)), add)
		}
	case *graph.AllGather:
		e.link.AllGather(op, out, r)
	case *graph.AllToAll:
		e.link.AllToAll(op, out, r)
	case *graph.PatchInput:
		copy(out, e.slots.Rows[r].Embedding)
	case *graph.LoadHidden:
		copy(out, e.savedHidden[op.Slot][e.slots.Rows[r].Index*len(out):])
	case *graph.GELU:
		gelu(op, out, in(op.In))
	case *graph.GatherOutputRows:
		return e.in(op.In, e.slots.Outputs[r])
	default:
		panic(fmt.Sprintf("ref: unknown operation %T", op))
	}
	return out
}
