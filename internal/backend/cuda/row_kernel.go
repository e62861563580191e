package cuda

import (
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file generates the source of a rowsStage's kernel. Sizes and constants are in the source. Addresses, and the
// numbers that differ between layers or ranks, are parameters, so all layers of a kind share one compiled kernel.

// These types of a rowCall's arguments have no other use.
type (
	// verbatim is C++.
	verbatim string
	// scratch is shared memory for that many floats.
	scratch int
	// early is a call that runs before await_inputs.
	early rowCall
	// A parameter of the kernel has a C++ type, and gets its value at each launch.
	parameter struct {
		cType string
		value func(q *queue, rows int) any
	}
)

const (
	workArg  verbatim = "work"
	blockArg verbatim = "shared.block"
)

func fixed(cType string, value any) parameter {
	return parameter{cType, func(*queue, int) any { return value }}
}

func table(element string, b *buffer) parameter { return fixed(element+"*", b) }

// maxKeptBytes bounds the values that a block keeps in shared memory. It allows four residual streams of 4,096 columns,
// and still lets three blocks share an H100's SM.
const maxKeptBytes = 72 << 10

// maxSplitRows is the largest bucket that cuts its rows into many small blocks, which keeps their latency low. An H100
// starts only about 800 blocks in a microsecond, so a larger bucket gets a kernel with fewer and wider blocks.
const maxSplitRows = 32

// A blockPolicy says how finely a kernel divides a row. A block has at least minColumns, and about `each` for a thread.
type blockPolicy struct{ minColumns, each int }

var (
	narrowBlocks = blockPolicy{minColumns: 128, each: 4}
	wideBlocks   = blockPolicy{minColumns: 2048, each: 8}
)

// rowOperands is what the kernels of one stage share.
type rowOperands struct {
	plan    *plan
	stage   rowsStage
	calls   map[graph.Op]rowCall
	weights map[*graph.Weight]*buffer
	sorts   map[*graph.TopKRouter]rowCall
	// inGlobal has the values that the kernel with the widest blocks cannot keep in shared memory.
	inGlobal map[*graph.Value]bool
}

// A rowKernel is a kernel that is being generated.
type rowKernel struct {
	*rowOperands
	parameters []parameter
	rowBytes   int // of global memory that a row reads and writes
	spec       kernel.Spec
	parts      int
}

// A rowGroup is operations that pass values to one another. It has blocks of its own.
type rowGroup struct {
	*rowKernel
	ops    []graph.Op
	parts  int
	widest int
	// minThreads is the most threads that any of its operations divides a reduction among.
	minThreads int
	// routers are those whose assignments the group must sort.
	routers []*graph.TopKRouter

	names map[*graph.Value]string
	// The prologue runs before await_inputs. fields are the group's shared memory.
	prologue, body, fields []string
	sharedBytes            int
}

// rowsTask plans a stage's values, and returns its launch.
func (p *plan) rowsTask(stage rowsStage) *task {
	o := &rowOperands{plan: p, stage: stage, calls: map[graph.Op]rowCall{}, weights: map[*graph.Weight]*buffer{},
		sorts: map[*graph.TopKRouter]rowCall{}, inGlobal: map[*graph.Value]bool{}}
	var functions []string
	for _, op := range stage {
		o.calls[op] = p.rowCall(op)
		if name := o.calls[op].function; name != "" && !slices.Contains(functions, name) {
			functions = append(functions, name)
		}
	}
	if functions == nil {
		functions = []string{"copy"}
	}

	like := graph.Rows(stage[0])
	wide := o.newKernel(wideBlocks)
	narrow := o.newKernel(narrowBlocks)
	if wide.parts == narrow.parts || p.maxRows(like) <= maxSplitRows {
		wide = narrow
	}
	p.need(narrow.spec)
	p.need(wide.spec)
	t := &task{name: strings.Join(functions, ", "), cost: bytesPerRow(narrow.rowBytes)}
	t.issue = func(q *queue, rows int) {
		k := narrow
		if rows > maxSplitRows {
			k = wide
		}
		args := []any{p.step, p.live(like)}
		for _, parameter := range k.parameters {
			args = append(args, parameter.value(q, rows))
		}
		q.launch(k.spec, driver.Grid{rows, k.parts}, args...)
	}
	return t
}

// newKernel generates the stage's kernel for one size of block. The size changes no bit.
func (o *rowOperands) newKernel(policy blockPolicy) *rowKernel {
	k := &rowKernel{rowOperands: o}
	groups := k.groups()
	threads := policy.chooseBlocks(groups)
	for _, g := range groups {
		g.generate()
		k.parts += g.parts
	}
	k.spec = kernel.Spec{Name: "rows", Macros: fmt.Sprintf("THREADS=%d EXACT=%t", threads, !o.plan.rounds()),
		Generated: k.source(groups, graph.Rows(o.stage[0]).OutputRowsOnly)}
	return k
}

// groups divides the stage, and gives each group the most parts that its operations allow.
func (k *rowKernel) groups() (groups []*rowGroup) {
	for _, op := range k.stage {
		in, _ := op.Operands()
		joined := &rowGroup{rowKernel: k, parts: 32, names: map[*graph.Value]string{}}
		groups = slices.DeleteFunc(groups, func(g *rowGroup) bool {
			feedsOp := slices.ContainsFunc(in, func(v *graph.Value) bool { return writes(g.ops, v) })
			if feedsOp {
				joined.ops = append(joined.ops, g.ops...)
				joined.routers = append(joined.routers, g.routers...)
				joined.parts = min(joined.parts, g.parts)
				joined.widest = max(joined.widest, g.widest)
				joined.minThreads = max(joined.minThreads, g.minThreads)
			}
			return feedsOp
		})
		c := k.calls[op]
		if c.readsAnyColumn && len(joined.ops) > 0 {
			c.maxParts = 1
		}
		joined.ops = append(joined.ops, op)
		joined.parts = min(joined.parts, 1<<bits.TrailingZeros(uint(c.maxParts)))
		joined.widest = max(joined.widest, graph.Rows(op).Width)
		joined.minThreads = max(joined.minThreads, c.minThreads)
		if squares, ok := op.(*graph.MeanSquares); ok { // its work is in its inputs
			joined.widest = max(joined.widest, squares.A.Width, squares.B.Width)
		}
		if router, ok := op.(*graph.TopKRouter); ok && k.plan.needsSort(router) {
			joined.routers = append(joined.routers, router)
			joined.minThreads = max(joined.minThreads, min(blockSize(router.In.Width, 1), 256))
		}
		groups = append(groups, joined)
	}
	return groups
}

// chooseBlocks returns the threads of a block, and lowers each group's parts until a part keeps them busy.
func (b blockPolicy) chooseBlocks(groups []*rowGroup) (threads int) {
	for _, g := range groups {
		columns := max(g.widest/g.parts, b.minColumns)
		threads = max(threads, min(blockSize(columns, b.each), 512), g.minThreads)
	}
	for _, g := range groups {
		for g.parts > 1 && g.widest/g.parts < max(b.minColumns, 2*threads) {
			g.parts /= 2
		}
	}
	return threads
}

// blockSize returns a number of threads, which is a power of two, such that each thread takes about `each` of n items.
func blockSize(n, each int) int { return min(max(1<<bits.Len(uint((n-1)/each)), 32), 1024) }

func (g *rowGroup) generate() {
	for _, op := range g.ops {
		expression := g.expression(g.calls[op])
		if _, out := op.Operands(); out != nil {
			g.define(op, out, expression)
		} else {
			g.body = append(g.body, expression+";")
		}
	}
	for _, router := range g.routers {
		if _, planned := g.sorts[router]; !planned {
			g.sorts[router] = g.plan.moe.addSort(g.plan, router)
		}
		g.body = append(g.body, g.expression(g.sorts[router])+";")
	}
}

// define makes an operation's output available to its readers. It stays in registers if its only reader is in the group
// and reads each column once. Otherwise it is computed into shared memory, global memory or both.
func (g *rowGroup) define(op graph.Op, v *graph.Value, expression string) {
	var inside, outside []graph.Op
	for _, reader := range g.plan.stages.readers[v] {
		if slices.Contains(g.ops, reader) {
			inside = append(inside, reader)
		} else {
			outside = append(outside, reader)
		}
	}
	matrix := func(readers []graph.Op) string {
		_, planned := g.plan.views[v]
		if _, isRouter := op.(*graph.TopKRouter); isRouter && !planned {
			g.plan.indices(v)
		} else if !planned {
			g.plan.valueFor(v, readers)
		}
		g.rowBytes += g.plan.views[v].rowBytes()
		return g.argument(g.plan.views[v])
	}
	partWidth := v.Width / g.parts
	switch {
	case len(inside) == 0:
		g.body = append(g.body, fmt.Sprintf("store_row(work, %s, %s);", expression, matrix(outside)))
		return
	case len(inside) == 1 && len(outside) == 0 && !g.calls[inside[0]].rereads:
	case g.inGlobal[v] || g.sharedBytes+4*partWidth > maxKeptBytes:
		g.inGlobal[v] = true
		expression = fmt.Sprintf("keep_in_global(work, %s, %s)", expression, matrix(inside))
	case len(outside) == 0:
		expression = fmt.Sprintf("keep_in_shared(work, %s, %s)", expression, g.argument(scratch(partWidth)))
	default:
		expression = fmt.Sprintf("keep_in_shared(work, %s, %s, %s)",
			expression, g.argument(scratch(partWidth)), matrix(outside))
	}
	g.names[v] = fmt.Sprint("v", len(g.names))
	g.body = append(g.body, fmt.Sprintf("const auto %s = %s;", g.names[v], expression))
}

func (g *rowGroup) expression(c rowCall) string {
	var constants, args []string
	for _, constant := range c.constants {
		constants = append(constants, fmt.Sprint(constant))
	}
	for _, arg := range c.args {
		args = append(args, g.argument(arg))
	}
	if constants != nil {
		c.function += "<" + strings.Join(constants, ", ") + ">"
	}
	return c.function + "(" + strings.Join(args, ", ") + ")"
}

// argument returns the C++ for an argument of a rowCall. A value or a weight becomes a Value, or Absent if it is nil.
// A view becomes Rows, a float32 a literal, and an int a parameter.
func (g *rowGroup) argument(arg any) string {
	switch arg := arg.(type) {
	case *graph.Value:
		if arg == nil {
			return "Absent()"
		}
		if name, computed := g.names[arg]; computed {
			return name
		}
		g.rowBytes += arg.Width * arith.F32.Size()
		return g.expression(call("load_row", g.plan.views[arg]).with(arg.Width))
	case *graph.Weight:
		if arg == nil {
			return "Absent()"
		}
		if g.weights[arg] == nil {
			g.weights[arg] = g.plan.vector(arg)
		}
		return g.argument(early(call("load_weight", workArg, table("float", g.weights[arg])).with(arg.Len())))
	case early:
		expression := g.expression(rowCall(arg))
		name := fmt.Sprint("early", len(g.prologue))
		g.prologue = append(g.prologue, fmt.Sprintf("const auto %s = %s;", name, expression))
		return name
	case view:
		return g.argument(fixed("Rows<"+arg.cached()+">", arg))
	case int:
		return g.argument(fixed("int", arg))
	case parameter:
		g.parameters = append(g.parameters, arg)
		return fmt.Sprint("p", len(g.parameters)-1)
	case scratch:
		g.sharedBytes += 4 * int(arg)
		g.fields = append(g.fields, fmt.Sprintf("alignas(8) float s%d[%d];", len(g.fields), arg))
		return fmt.Sprint("own.s", len(g.fields)-1)
	case float32:
		return strconv.FormatFloat(float64(arg), 'e', -1, 32) + "f"
	case rowCall:
		return g.expression(arg)
	case verbatim:
		return string(arg)
	}
	panic(fmt.Sprintf("cuda: a row kernel cannot take a %T", arg))
}

func (k *rowKernel) source(groups []*rowGroup, outputRows bool) string {
	var text strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&text, format+"\n", args...) }
	line("struct Shared {\n  Block<THREADS> block;\n  union {")
	for i, g := range groups {
		line("    struct { %s } group%d;", strings.Join(g.fields, " "), i)
	}
	line("  };\n};")

	declarations := []string{"const Step* step", "const int* live_rows"}
	for i, parameter := range k.parameters {
		declarations = append(declarations, fmt.Sprintf("%s p%d", parameter.cType, i))
	}
	line("KERNEL(rows, THREADS, Shared)(%s) {", strings.Join(declarations, ", "))
	line("  release_next();\n  if (blockIdx.x >= *live_rows) return;")
	line("  [[maybe_unused]] Shared& shared = shared_memory<Shared>();")
	firstPart := 0
	for i, g := range groups {
		line("  if (blockIdx.y < %d) {", firstPart+g.parts)
		if len(g.fields) > 0 {
			line("    auto& own = shared.group%d;", i)
		}
		if outputRows {
			line("    const auto work = on_output_rows<%d>(blockIdx.y - %d);", g.parts, firstPart)
		} else {
			line("    const auto work = on_every_row<%d>(blockIdx.y - %d, step);", g.parts, firstPart)
		}
		for _, statement := range slices.Concat(g.prologue, []string{"await_inputs();"}, g.body, []string{"return;"}) {
			line("    %s", statement)
		}
		line("  }")
		firstPart += g.parts
	}
	line("}")
	return text.String()
}
