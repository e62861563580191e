package cuda

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"unsafe"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// A groupedGEMM is one launch of several independent GEMMs. With a router, a GEMM multiplies each row by the matrices
// of the MoE experts that the router assigned to it. Without one, each row meets every matrix. That form serves MLA's
// per-head matrices and, with a single matrix, a shared expert and every quantized Linear.
type groupedGEMM struct {
	groupedGEMMShape
	gemms []plannedGEMM
	live  func() driver.Address // returns the address of the step's row count
	args  *buffer               // a kernel.GroupedGEMM for each of gemms
	// sort is nil without a router. previous is the last launch before this one that uses the same sort, if any.
	sort     *moeSort
	previous *groupedGEMM
	// expertSum is a kernel.ExpertSum, or nil.
	expertSum *buffer
	choice    *groupedGEMMChoice
	// permute is nil unless cuBLASLt's grouped GEMM may run the launch.
	permute *moePermute
}

// A plannedGEMM is a gemm with its activations.
type plannedGEMM struct {
	*gemm
	x, out view
	// weights are the gate's matrices, or the only ones.
	weights view
}

// gemmTypes must be equal for all the GEMMs of a launch.
type gemmTypes struct {
	weightFormat
	operands arith.DType
	gated    bool
	// expertBiases says that each matrix has a bias of its own. alpha is the SwiGLU's.
	expertBiases bool
	alpha        float32
	gelu         bool
}

// macros returns those that every kernel of the grouped GEMM takes.
func (t gemmTypes) macros() string {
	return fmt.Sprintf("%s EXPERT_BIASES=%t ALPHA=%xf GELU=%t",
		t.weightFormat.macros(), t.expertBiases, t.alpha, t.gelu)
}

// usualEpilogue reports whether the launch needs nothing from gemm_epilogue.cuh that cuBLASLt's and Triton's kernels
// lack.
func (t gemmTypes) usualEpilogue() bool { return !t.expertBiases && t.alpha == 0 && !t.gelu }

func (p *plan) gemmTypes(g *gemm) gemmTypes {
	t := gemmTypes{operands: p.operandType(g.Matrix), gated: g.swiGLU != nil, gelu: g.gelu}
	t.expertBiases = !g.linear && g.biases[0] != nil
	if t.gated {
		t.alpha = g.swiGLU.Alpha
	}
	if g.In.Width%16 != 0 { // only matmul.cu takes such a width
		t.operands = arith.F32
	}
	t.weightFormat = formatOf(g.Matrix, t.operands)
	return t
}

// A groupedGEMMShape is everything that the choice of a kernel depends on.
type groupedGEMMShape struct {
	gemmTypes
	sizes string // of every GEMM
	// In the first GEMM, a row has assignments among experts, of which this rank may hold only some.
	experts, assignments int
	// rowInputs and result are the width of the first GEMM's input, and the type of its output. An algorithm of
	// cuBLASLt's is bound to them.
	rowInputs int
	result    arith.DType
	// ragged says that the inputs of some GEMM are not a multiple of strideUnit.
	maxInputs, maxRows, sharedBytes int
	// inputUnit is the largest power of two that divides the inputs of every GEMM.
	inputUnit      int
	routed, ragged bool
}

func (s groupedGEMMShape) String() string {
	return fmt.Sprintf("%s grouped GEMM %s", strings.ToUpper(s.weights), s.sizes)
}

// weightRows counts the rows of one of a GEMM's matrices, or of both a gate and an up matrix.
func (g *gemm) weightRows() int {
	_, outputs, _ := g.Matrix.Matrices()
	return len(g.matrices()) * outputs
}

// maxTiles bounds a GEMM's tiles in a step.
func (g *gemm) maxTiles(rows, height int) int {
	matrices, _, _ := g.Matrix.Matrices()
	if g.Router != nil {
		return maxRoutedTiles(rows*g.Assignments(), matrices, height)
	}
	return matrices * ceilDiv(rows, height)
}

type groupedGEMMChoice = choice[*groupedGEMM, groupedGEMMKernel]

// A moePlanner plans the grouped GEMMs.
type moePlanner struct {
	choices map[groupedGEMMShape]*groupedGEMMChoice
	sorts   map[*graph.TopKRouter]*moeSort
	// placed has the weights that are already planned, since several passes may share them.
	placed map[*graph.Weight]placedExperts
	// permuted is the scratch memory that every moePermute uses.
	permuted *buffer
}

func newMoEPlanner() moePlanner {
	return moePlanner{choices: map[groupedGEMMShape]*groupedGEMMChoice{},
		sorts: map[*graph.TopKRouter]*moeSort{}, placed: map[*graph.Weight]placedExperts{}}
}

// maxExpertSumRows is the largest bucket in which a GEMM adds up its own experts. One block does that for all the rows,
// so a larger bucket is faster with a launch of its own. Both give the same bits.
const maxExpertSumRows = 32

func (mp *moePlanner) addStage(p *plan, s groupedGEMMStage) {
	first := s.gemms[0]
	g := newGroupedGEMM(p, s.gemms)
	t := &task{name: g.String(), kind: backend.KernelKindOf(first.GroupedLinear), cost: g.cost}
	p.add(first.In, t)
	if g.operands == arith.F32 {
		p.plain = true
		t.issue = g.plain(p)
	} else {
		mp.addChoice(p, g)
		t.servedBy = func(rows int) string { return g.choice.at(rows).String() }
		t.issue = func(q *queue, rows int) { g.run(q, g.choice.at(rows), rows) }
	}
	mp.planArgs(p, g)
	if s.sum != nil {
		addExpertSum(p, g, s.sum)
	}
}

// newGroupedGEMM plans a launch's activations.
func newGroupedGEMM(p *plan, gemms []*gemm) *groupedGEMM {
	first := gemms[0]
	g := &groupedGEMM{live: func() driver.Address { return p.live(first.In) }}
	g.groupedGEMMShape = groupedGEMMShape{gemmTypes: p.gemmTypes(first), experts: first.Assignments(),
		assignments: first.Assignments(), maxRows: p.maxRows(first.In), sharedBytes: p.card.SharedBytes,
		routed: first.Router != nil}
	if g.routed {
		g.experts = first.Router.In.Width
	}
	operands := map[*graph.Value]view{}
	var sizes []string
	for _, op := range gemms {
		if _, planned := operands[op.In]; !planned {
			operands[op.In] = p.as(op.In, g.operands)
		}
		_, out := op.Operands()
		g.gemms = append(g.gemms, plannedGEMM{gemm: op, x: operands[op.In], out: p.value(out)})
		matrices, _, inputs := op.Matrix.Matrices()
		sizes = append(sizes, fmt.Sprintf("%d×%d×%d", matrices, op.weightRows(), inputs))
		g.maxInputs = max(g.maxInputs, inputs)
		g.inputUnit = min(cmp.Or(g.inputUnit, inputs), inputs&-inputs)
		g.ragged = g.ragged || inputs%strideUnit != 0
	}
	g.sizes = strings.Join(sizes, " + ")
	g.rowInputs = first.In.Width
	g.result = g.gemms[0].out.format
	return g
}

func (g *groupedGEMM) cost(size stepSize) (bytes, flops int) {
	for _, op := range g.gemms {
		share := 1.0
		if op.Router != nil { // the share of the weights that a step reads, if the router spreads its rows evenly
			share -= math.Pow(1-float64(g.assignments)/float64(g.experts), float64(size.rows))
		}
		_, _, inputs := op.Matrix.Matrices()
		bytes += int(share * float64(len(op.matrices())*op.Matrix.TotalBytes()))
		bytes += size.rows * (op.x.rowBytes() + op.out.rowBytes())
		flops += 2 * size.rows * op.Assignments() * op.weightRows() * inputs
	}
	return bytes, flops
}

// addChoice hands a launch on the tensor cores to the tuner.
func (mp *moePlanner) addChoice(p *plan, g *groupedGEMM) {
	g.choice = mp.choices[g.groupedGEMMShape]
	if g.choice == nil {
		g.choice = &groupedGEMMChoice{baseline: groupedGEMMBaseline, candidates: groupedGEMMKernels,
			library: libraryGroupedGEMMs, buckets: buckets(g.maxRows), shape: g.groupedGEMMShape}
		mp.choices[g.groupedGEMMShape] = g.choice
		g.permute = mp.planPermute(p, g)
		if g.permute != nil {
			g.choice.libraryFamily = libraryExperts{}.family()
		}
	} else {
		g.permute = g.choice.layers[0].permute
	}
	g.choice.add(p, g)
	if !g.routed {
		return
	}
	g.sort = mp.sorts[g.gemms[0].Router]
	if n := len(g.sort.gemms); n > 0 {
		g.previous = g.sort.gemms[n-1]
	}
	g.sort.gemms = append(g.sort.gemms, g)
}

// addExpertSum plans both ways of adding up a launch's experts.
func addExpertSum(p *plan, g *groupedGEMM, sum *graph.WeightedSum) {
	alone := p.rowsTask(rowsStage{sum})
	launch := alone.issue
	alone.issue = func(q *queue, rows int) {
		if rows > maxExpertSumRows {
			launch(q, rows)
		}
	}
	p.add(sum.Out, alone)
	experts, routing, addend, out := p.views[sum.In], p.views[sum.Weights], p.views[sum.Addend], p.views[sum.Out]
	arrivals := p.counters(ceilDiv(out.width, 16))
	g.expertSum = constant(&p.memory, 1, func() []kernel.ExpertSum {
		return []kernel.ExpertSum{{Experts: experts.operand(), Routing: routing.operand(), Addend: addend.operand(),
			Out: out.operand(), Arrivals: pointer[uint32](arrivals)}}
	})
}

// run sorts again if the previous launch left tiles of another height. The tuner's times include that second sort.
func (g *groupedGEMM) run(q *queue, k groupedGEMMKernel, rows int) {
	if g.previous != nil && g.previous.choice.at(rows).tileHeight() != k.tileHeight() {
		g.sort.launch(q, g.live(), k.tileHeight())
	}
	k.launch(q, k.kernel(g), g, rows)
}

// prepareProbe routes the rows evenly and at random. An assignment to another rank's expert is -1.
func (g *groupedGEMM) prepareProbe(t *tuner, k groupedGEMMKernel, rows int) (outputs []region) {
	t.setRows(rows)
	for _, op := range g.gemms {
		t.fill(op.x, g.maxRows)
		outputs = append(outputs, region{op.out, rows})
	}
	if !g.routed {
		return outputs
	}
	localExperts, _, _ := g.gemms[0].Matrix.Matrices()
	t.fillIndices(g.sort.routing, g.maxRows, func(row int, values []float32) {
		first := int(arith.SplitMix(1, uint64(row)) % uint64(g.experts))
		for i := range g.assignments {
			expert := (first + i*g.experts/g.assignments) % g.experts
			if expert >= localExperts {
				expert = -1
			}
			values[g.assignments+i] = float32(expert)
		}
	})
	g.sort.launch(t.scratch, g.live(), k.tileHeight())
	return outputs
}

// plain returns the launch of the FP32 kernel, which gives the CPU's bits. It runs one GEMM, and needs no sort.
func (g *groupedGEMM) plain(p *plan) func(*queue, int) {
	op := g.gemms[0]
	var routing view
	if op.Router != nil {
		routing = p.views[op.Router.Out]
	}
	_, outputs, _ := op.Matrix.Matrices()
	spec := p.kernel("moe_grouped_gemm_plain", "%s", g.macros())
	return func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows * g.assignments, ceilDiv(outputs, 32)}, g.live(), g.args, routing)
	}
}

// planArgs plans a launch's weights and its table. The routed GEMM comes last there, because only the blocks of the
// others can fetch weights before the router has finished.
func (mp *moePlanner) planArgs(p *plan, g *groupedGEMM) {
	var resolvers []func() kernel.GroupedGEMM
	for i, op := range slices.Backward(g.gemms) {
		resolvers = append(resolvers, mp.planGEMM(p, g, op))
		g.gemms[i].weights = mp.placed[op.Matrix].weights
	}
	g.args = constant(&p.memory, len(resolvers), func() (all []kernel.GroupedGEMM) {
		for _, resolve := range resolvers {
			all = append(all, resolve())
		}
		return all
	})
}

// planGEMM returns a function that gives a GEMM's arguments, once memory is allocated.
func (mp *moePlanner) planGEMM(p *plan, g *groupedGEMM, op plannedGEMM) func() kernel.GroupedGEMM {
	bias := p.vector(op.biases[:len(op.matrices())]...)
	matrices, outputs, inputs := op.Matrix.Matrices()
	args := kernel.GroupedGEMM{Matrices: int32(matrices), Outputs: int32(outputs), Inputs: int32(inputs),
		Stride: int32(strideOf(inputs)), Assignments: int32(op.Assignments()), InputStride: int32(op.InputStride()),
		OutFormat: int32(op.out.format)}
	if op.swiGLU != nil {
		args.Limit = op.swiGLU.Limit
	}
	var placed []placedExperts
	for _, w := range op.matrices() {
		at, known := mp.placed[w]
		if !known {
			at = p.experts(w, g.weightFormat)
		}
		if at.tensorMap == nil && g.suitsWGMMA(p.card) && !g.repacked {
			at.tensorMap = planTensorMap(&p.memory, at.weights, rowsOf(w))
		}
		mp.placed[w] = at
		placed = append(placed, at)
	}
	grid := placed[0].grid
	args.BlockOutputs = int32(min(grid.Block.Outputs, outputs))
	args.BlockInputs = int32(min(grid.Block.Inputs, inputs))
	args.Down = int32(grid.Rows)
	args.Across = int32(placed[0].scales.rowBytes() / 4)
	return func() kernel.GroupedGEMM {
		for i, at := range placed {
			args.Weights[i] = pointer[uint32](at.weights.buffer)
			args.Scales[i] = kernel.Pointer[uint32](at.scales.address())
			args.Maps[i] = pointer[driver.TensorMap](at.tensorMap)
			args.Pitch = int32(at.weights.stride)
		}
		args.X = op.x.operand()
		args.Out = op.out.operand()
		args.Bias = pointer[float32](bias)
		if op.trimmed {
			args.SkipVocab = kernel.Pointer[uint64](p.field(unsafe.Offsetof(kernel.Step{}.SkipVocab)))
			args.Band = int32(graph.BandTokens(outputs))
		}
		if op.Router != nil && g.sort != nil {
			args.Sorted = g.sort.sorted()
		}
		return args
	}
}
