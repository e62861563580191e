package cuda

import (
	"fmt"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// A plan is a program in the form of tasks and buffers. Making a plan does not touch the device.
//
// The plan itself has only what several kinds of stage share. Each kind has its own file, with a function that
// adds a stage to the plan, or a planner type if it must remember something from one layer to the next.
type plan struct {
	card     *driver.Device
	limits   backend.Limits
	drafters []*graph.Drafter
	tower    *graph.Tower

	memory
	stepBuffers
	cache       kvCache
	logs        map[*graph.State]view
	savedHidden view   // an MTP head's hidden state for each slot
	patchHidden []view // a tower's hidden state for each patch, by graph.SaveHidden's Slot

	cursor
	planners
	work
}

// A cursor is how far planning has come.
type cursor struct {
	stages *stages
	stage  int
	pass   graph.Pass
	// views has the values planned so far, and angles the RoPE angles that the current pass has computed.
	views  map[*graph.Value]view
	angles map[*graph.Rope]view
}

type planners struct {
	matmuls     matmulPlanner
	moe         moePlanner
	attention   attentionPlanner
	indexers    indexerPlanner
	collectives collectivePlanner
	gather      keyGatherer
	sampling    samplePlanner
}

// work is what an executor must compile, tune and run.
type work struct {
	specs    []kernel.Spec
	choices  []anyChoice
	passes   [graph.Passes]tasks
	segments [][]*task // of a tower
	ending   ending
	// plain says that some matmul or attention does not use the tensor cores.
	plain bool
}

// tasks are those of one pass. The body runs on every row. The output part, which is the LM head and the sampler,
// runs only on the rows that need logits.
type tasks struct{ body, output []*task }

// An ending is the tasks that finish a step. They count sequences, not rows.
type ending struct {
	// accept verifies the drafts and appends the sampled tokens. commits then apply the accepted rows to the
	// convolutions' states, and advance moves the slots past those rows if accept had to leave that for later.
	accept, advance *task
	commits         []*task
	// replays apply the accepted rows to the delta rule's states, where the next step cannot. See pending.go.
	replays []*task
	// earlierAccepted is where accept leaves each slot's accepted rows of the step before. It is nil unless a drafter's
	// Extend has a delta rule, which replays those rows after accept has run.
	earlierAccepted *buffer
}

// A task is one unit of a step's work, usually one kernel launch.
type task struct {
	name string
	// kind labels the task in a profile. It is empty for a backend.RowKernel.
	kind backend.KernelKind
	// issue queues the work for a step that has at most the given rows.
	issue func(q *queue, rows int)
	// gathering, if set, replaces issue in a step that gathers keys. See key_gather.go.
	gathering func(q *queue)

	// The rest is optional, and only for Profile. cost gives the bytes that the work must move and its
	// floating-point operations. servedBy names the candidate that the tuner chose.
	cost     func(stepSize) (bytes, flops int)
	servedBy func(rows int) string
	matmul   *matmul
}

// A stepSize measures a step, for the costs of its tasks.
type stepSize struct {
	seqs, rows int
	// keys counts the tokens in all contexts, and pairs the pairs of a row and a key that the row attends to.
	keys, pairs int
}

// bytesPerRow is the cost of a task that only moves memory.
func bytesPerRow(n int) func(stepSize) (bytes, flops int) {
	return func(size stepSize) (int, int) { return size.rows * n, 0 }
}

var (
	uploadKernel   = kernel.Spec{Name: "upload"}
	copyKernel     = kernel.Spec{Name: "copy_page"}
	checksumKernel = kernel.Spec{Name: "checksum"}
)

func newPlan(card *driver.Device, program *graph.Program, limits backend.Limits, o Options) (*plan, error) {
	limits.Context = limits.Longest()
	p := &plan{card: card, limits: limits, drafters: program.Drafters, tower: program.Tower,
		logs:     map[*graph.State]view{},
		cursor:   cursor{views: map[*graph.Value]view{}, angles: map[*graph.Rope]view{}},
		planners: planners{matmuls: newMatmulPlanner(), moe: newMoEPlanner()}}
	p.collectives.custom = o.CustomAllReduce
	stages, err := split(p, program, o.Inspect)
	if err != nil {
		return nil, err
	}
	p.stages = stages
	p.specs = []kernel.Spec{uploadKernel, copyKernel, checksumKernel, randomKernel(arith.BF16), randomKernel(arith.F32)}
	p.stepBuffers = newStepBuffers(&p.memory, program, limits)
	p.cache = newKVCache(&p.memory, program, limits)
	p.gather = newKeyGatherer(p, program, o)
	planLogs(p, program)
	if p.tower != nil {
		p.patchHidden = make([]view, p.tower.SavedSlots)
		for slot := range p.patchHidden {
			p.patchHidden[slot].buffer = reserve[float32](&p.memory, limits.Context*p.tower.SavedWidth)
		}
	}

	var finishers []func()
	for i, stage := range stages.all {
		p.stage = i
		p.enterPass()
		before := p.passes[p.pass]
		if embed, ok := stage.(*graph.Embed); ok {
			finishers = append(finishers, addEmbed(p, embed))
		} else {
			p.addStage(stage)
		}
		if len(before.output) > 0 && len(p.passes[p.pass].body) > len(before.body) {
			return nil, unsupported("work on every row after GatherOutputRows")
		}
		if p.tower != nil && slices.Contains(stages.ends, i+1) {
			p.endSegment()
		}
	}
	for _, finish := range finishers {
		finish()
	}
	return p, nil
}

func (p *plan) addStage(stage any) {
	switch stage := stage.(type) {
	case rowsStage:
		p.add(graph.Rows(stage[0]), p.rowsTask(stage))
	case *graph.NGram:
		addNGram(p, stage)
	case matmulStage:
		p.matmuls.addStage(p, stage)
	case groupedGEMMStage:
		p.moe.addStage(p, stage)
	case *attentionOp:
		p.attention.addStage(p, stage)
	case *indexerOp:
		p.indexers.addStage(p, stage)
	case *graph.WriteKV:
		addWriteKV(p, stage)
	case *graph.GlobalTopK:
		addGlobalTopK(p, stage)
	case *graph.GatedDeltaRule:
		addGatedDeltaRule(p, stage)
	case *graph.AllGather:
		p.collectives.addAllGather(p, stage)
	case *mergeOp:
		p.collectives.addMerge(p, stage)
	case *graph.Sample:
		p.sampling.addSample(p, stage)
	case *graph.DraftSample:
		p.sampling.addDraftSample(p, stage)
	case *graph.BlockSample:
		p.sampling.addBlockSample(p, stage)
	case *graph.LoadDraftHidden:
		addLoadDraftHidden(p, stage)
	default:
		panic(fmt.Sprintf("cuda: unknown stage %T", stage))
	}
}

// enterPass moves on to the pass that has the current stage.
func (p *plan) enterPass() {
	for p.tower == nil && p.stage >= p.stages.ends[p.pass] {
		p.pass++
		clear(p.angles)
	}
}

// lead returns graph.Drafter.Lead for the pass being planned.
func (p *plan) lead() int {
	if p.pass == graph.TargetPass {
		return 0
	}
	return p.drafters[p.pass.Drafter()].Lead()
}

// kernel lists a kernel for compilation, with macros that are formatted as by fmt.Sprintf.
func (p *plan) kernel(name, macros string, args ...any) kernel.Spec {
	return p.need(kernel.Spec{Name: name, Macros: fmt.Sprintf(macros, args...)})
}

func (p *plan) need(spec kernel.Spec) kernel.Spec {
	if !slices.Contains(p.specs, spec) {
		p.specs = append(p.specs, spec)
	}
	return spec
}

// add appends a task to the current pass. The task runs on the same rows as the value `like`.
func (p *plan) add(like *graph.Value, t *task) {
	pass := &p.passes[p.pass]
	if like.OutputRowsOnly {
		pass.output = append(pass.output, t)
	} else {
		pass.body = append(pass.body, t)
	}
}

func (p *plan) maxRows(like *graph.Value) int {
	if like.OutputRowsOnly {
		return p.limits.Outputs
	}
	return p.limits.Rows
}

// buckets returns the row counts for which CUDA graphs are captured. A step runs the smallest bucket that holds it.
// Our kernels skip the spare rows. cuBLASLt computes them, and they are at most a fifth of its work.
func buckets(maxRows int) (sizes []int) {
	for size, stride := 8, 8; size < maxRows; size += stride {
		sizes = append(sizes, size)
		if size == 16 || size == 8*stride {
			stride *= 2
		}
	}
	return append(sizes, maxRows)
}

// flag returns a truth value in the form that kernels take.
func flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}
