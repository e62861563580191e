package loader

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
)

type cpuDevice struct {
	sizing.CPU
	stepTimeout time.Duration
}

func (d cpuDevice) String() string   { return fmt.Sprintf("%s, %d threads", d.ISA, d.allThreads()) }
func (d cpuDevice) allThreads() int  { return d.Threads * d.Node.Devices() }
func (cpuDevice) identity() string   { return "cpu" }
func (cpuDevice) kinds() []string    { return []string{"cpu"} }
func (cpuDevice) close(*slog.Logger) {}

func (cpuDevice) probe(context.Context, []cuda.Workload, *slog.Logger) error { return nil }

func (d cpuDevice) inLayout(n sizing.Node) sizing.Device {
	d.Node = n
	return d
}

func (d cpuDevice) pinHostTiers(wanted int) []int {
	return slices.Repeat([]int{wanted}, d.Node.Engines)
}

func (d cpuDevice) compile(engine int, ranks []*graph.Program, limits backend.Limits,
	log *slog.Logger) (backend.Executor, error) {
	if d.ISA == kernel.Plain && engine == 0 {
		log.Warn("no vector kernels can run here (they need AVX2 with FMA, or NEON); " +
			"replies will be exact but very slow")
	}
	// Compute threads never yield, so the rest of the server needs processors of its own.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), d.allThreads()+2))
	d.LazyDrafter = len(ranks) == 1 // a group of ranks does not implement backend.DrafterLoader
	return cpu.CompileRanks(ranks, limits, d.Options, d.stepTimeout)
}

// compileTower gives the tower the cores of all the engine's ranks, which are idle while it runs. It needs further Go
// processors all the same, because the ranks' threads poll for a while before they sleep.
func (d cpuDevice) compileTower(_ int, p *graph.Program, limits backend.Limits,
	_ *slog.Logger) (backend.Encoder, error) {
	d.Threads *= d.Node.Ranks
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + d.Threads - 1)
	return cpu.CompileTower(p, limits, d.Options)
}

func (cpuDevice) noteFailedLoad() {}

// prepareToReload leaves out the KV cache, which becomes resident only as it is used. Without the check, Linux would
// grant the memory and then kill the process.
func (d cpuDevice) prepareToReload(sized sizing.Result) error {
	available, err := capacity.Memory()
	need := d.Node.Devices() * (sized.Demand.Weights + sized.Demand.Working)
	if err == nil && available < need {
		return fmt.Errorf("the model needs %s of memory, and only %s is free",
			formatBytes(need), formatBytes(available))
	}
	return err
}
