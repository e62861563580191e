package engine

import (
	"time"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/sched"
	"lathe/internal/spec"
)

// Config describes what an executor was compiled for, and how to use it.
type Config struct {
	Program *graph.Program
	Limits  backend.Limits
	// MaxLen bounds a request's prompt plus its reply. The KV cache must have room for one sequence of that length,
	// including its recurrent state.
	MaxLen int
	// PrefixCaching reuses the KV cache of prefixes that have been computed before.
	PrefixCaching bool
	// MaxRequests, if not zero, bounds the waiting and running requests together.
	MaxRequests int
	// StepTimeout, if not zero, is how long a step may take before the engine counts as hung.
	StepTimeout time.Duration
	// Vision is nil if the model takes no images.
	Vision *Vision
	// Experts must be set if the program reports its routing.
	Experts *ExpertCache
	// Speculation, if set, turns on speculative decoding. The engine fills in its Program and UsesDraftBudget.
	Speculation *spec.Config

	// The remaining fields go to the scheduler. sched.Config describes them.
	Without         sched.Mechanisms
	StepLatencyGoal time.Duration
	WeightReadTime  time.Duration
	PageCopyTime    time.Duration
	Disk            Disk
	Watcher         kvcache.Watcher
}

// Policy returns the scheduler's configuration, without its Chooser. statePages is the executor's StatePages.
func (c Config) Policy(statePages int) sched.Config {
	groups, _ := c.Program.CacheGroups()
	work := c.Program.Work()
	return sched.Config{
		Limits:             c.Limits,
		StatePages:         statePages,
		Groups:             groups,
		WindowShare:        work.WindowShare(),
		PrefixCaching:      c.PrefixCaching,
		Without:            c.Without,
		StepLatencyGoal:    c.StepLatencyGoal.Seconds(),
		WeightReadSeconds:  c.WeightReadTime.Seconds(),
		AttentionBreakEven: work.Reach(),
		PageCopySeconds:    c.PageCopyTime.Seconds(),
		Disk:               c.Disk,
		Watcher:            c.Watcher,
	}
}

// Disk is the KV cache's disk tier.
type Disk interface {
	kvcache.Disk
	// Ready has a value when a read or a write has finished. It wakes the step loop.
	Ready() <-chan struct{}
	// Used returns the bytes that the files take, and Size how many they may take.
	Used() int
	Size() int
}

// Vision is a compiled vision tower, with the program and the limits that it was compiled for.
type Vision struct {
	backend.Encoder
	Program *graph.Program
	Limits  backend.Limits
	// CacheBytes is the size of the encoder cache, which keeps the embeddings of recent images.
	CacheBytes int
}
