// Package sizing decides how a model would run on a device: the size of a step, the size of the KV cache, the longest
// context and the drafter. It allocates nothing and reads no weights, so lathe serve and lathe plan get the same
// answer from the same code. A setting that the user gave is honoured or refused, and never adjusted.
package sizing

import (
	"cmp"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sched"
)

// Options are the user's settings. A zero or nil size selects the device's default.
type Options struct {
	Layout parallel.Layout
	// CacheDType is the element type of the KV cache.
	CacheDType arith.DType

	MaxModelLen, MaxSeqs, MaxBatchedTokens int
	// CacheBytes is the size of the KV cache on each device.
	CacheBytes int
	// GPUMemoryUtilization is the share of each GPU's memory to use.
	GPUMemoryUtilization *float64
	// HostTierGiB is the host memory for offloaded KV cache, for all devices together.
	HostTierGiB *float64
	// StepLatencyGoal is the time that a step should take while replies stream.
	StepLatencyGoal time.Duration

	Speculation Speculation
	// UnroundedDrafts keeps the drafter's weights as released, where they would be quantized to 4 bits.
	UnroundedDrafts bool
	// Without lists the scheduling mechanisms to turn off.
	Without sched.Mechanisms
}

// Result is a model's share of one device.
type Result struct {
	// Config has the first rank's program, the limits of a step, and the scheduler's timings.
	engine.Config
	// Model has the whole program, before it is split among ranks, with any drafter recorded in it.
	Model  *model.Model
	Demand capacity.Demand
	// Drafter describes the drafter for people, as in "mtp (1.2 GiB)" or "none".
	Drafter  string
	drafters drafterSet
}

// SameDrafters reports whether two results have the same drafters.
func (r Result) SameDrafters(other Result) bool { return r.drafters == other.drafters }

func (r Result) cacheBytes() int { return r.Limits.Pages * r.Demand.Page }

// Size divides a device's memory between a model without a drafter and its KV cache. It leaves the host tier empty.
func (o Options) Size(m *model.Model, d Device) (Result, error) { return o.size(m, d, false) }

// size measures only the first rank's program, and every rank gets the same limits.
func (o Options) size(m *model.Model, d Device, speculative bool) (Result, error) {
	program, err := parallel.Rank(m.Program, o.Layout, 0)
	if err != nil {
		return Result{}, err
	}
	defaults := d.Defaults()
	limits := o.stepLimits(program, defaults, speculative)
	demand := capacity.Demand{ModelLen: m.MaxLen, Seqs: limits.Slots, MaxLen: o.MaxModelLen, CacheBytes: o.CacheBytes}
	demand.Groups, _ = program.CacheGroups()
	// A back end's tables may grow with the context. The first pass bounds the context, and the second counts them.
	for range 2 {
		available, err := d.Measure(program, limits, &demand)
		if err != nil {
			return Result{}, err
		}
		plan, err := capacity.Fit(demand, available)
		if err != nil {
			return Result{}, err
		}
		limits.Pages = plan.Pages
		limits.Context = plan.MaxLen
	}
	config := engine.Config{
		Program:         program,
		Limits:          limits,
		MaxLen:          limits.Context,
		Without:         o.Without,
		StepLatencyGoal: o.StepLatencyGoal,
		WeightReadTime:  defaults.weightReadTime(program.Work()),
		PageCopyTime:    transferTime(float64(demand.Page), defaults.HostBandwidth),
	}
	return Result{Config: config, Model: m, Demand: demand, Drafter: "none"}, nil
}

// stepLimits returns the limits of one step, with an empty KV cache.
func (o Options) stepLimits(program *graph.Program, defaults Defaults, speculative bool) backend.Limits {
	rows := cmp.Or(o.MaxBatchedTokens, defaults.BatchedTokens)
	seqs := min(cmp.Or(o.MaxSeqs, defaults.Seqs), rows)
	// Prompt logprobs take an output row for each token, so there are at least 64 even if few sequences may run.
	outputs := min(max(seqs, 64), rows)
	limits := backend.Limits{Rows: rows, Slots: seqs, Outputs: outputs, Context: 1, Cache: o.CacheDType}
	if speculative {
		// Each speculative row logs FP32 values, from which recurrent state is updated once its draft is accepted.
		const maxLogBytes = 512 << 20
		_, loggedValues := program.Logged()
		rowsInLog := maxLogBytes / max(4*loggedValues, 1)
		limits.SpecRows = min(defaults.SpecRows, max(rowsInLog, 1+graph.MaxDrafts), rows)
		limits.Outputs = max(limits.Outputs, limits.SpecRows)
	}
	return limits
}
