package loader

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"sync"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/fingerprint"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
)

type gpuDevice struct {
	*cuda.GPU       // the first GPU, which describes them all
	totalMemory int // of the smallest GPU
	node        sizing.Node
	engines     []*cuda.Ranks
	options     sizing.Options
	stepTimeout time.Duration
	// customAllReduce is as in cuda.Options.
	customAllReduce bool
	fastKernels     FastKernelConfig
	guard           *cuda.Guard // nil if no fast kernel may be used
	// disconnected says that a load has failed, which breaks the connections between ranks.
	disconnected bool
}

func (c *Config) openGPUs() (device, error) {
	node := c.node()
	d := &gpuDevice{node: node, options: c.Sizing, stepTimeout: c.StepTimeout, customAllReduce: c.CustomAllReduce,
		fastKernels: c.FastKernels}
	for n := range node.Engines {
		ranks, err := cuda.OpenRanks(n*node.Ranks, node.Ranks)
		if err != nil {
			d.close(nil) // no step has run, so nothing is logged
			return nil, err
		}
		d.engines = append(d.engines, ranks)
		for _, gpu := range ranks.GPUs {
			gpu.Progress = c.progress
		}
		if !c.CustomAllReduce {
			continue
		}
		if err := ranks.EnablePeerAccess(); err != nil { // now, so that a refusal comes before any download
			d.close(nil)
			return nil, err
		}
	}
	d.GPU = d.engines[0].GPUs[0]
	_, total, err := d.minMemory()
	if err == nil {
		err = d.MeasureGraphs()
	}
	if err != nil {
		d.close(nil)
		return nil, err
	}
	d.totalMemory = total
	return d, nil
}

func (d *gpuDevice) String() string {
	return fmt.Sprintf("%s, sm_%d, NVRTC %s", d.Name, d.Capability, driver.VersionName(d.Compiler.Version))
}

func (d *gpuDevice) identity() string          { return d.Identity() }
func (d *gpuDevice) Defaults() sizing.Defaults { return sizing.GPUDefaults(d.totalMemory, d.Bandwidth) }

func (d *gpuDevice) kinds() (kinds []string) {
	for _, ranks := range d.engines {
		gpu := ranks.GPUs[0]
		kinds = append(kinds, fmt.Sprint(gpu.Arithmetic(), ", version ", fingerprint.CUDAVersion))
	}
	slices.Sort(kinds)
	return slices.Compact(kinds)
}

func (d *gpuDevice) inLayout(n sizing.Node) sizing.Device {
	other := *d
	other.node = n
	return &other
}

// minMemory returns the smallest free size and the smallest total size among the GPUs, in bytes.
func (d *gpuDevice) minMemory() (minFree, minTotal int, _ error) {
	minFree, minTotal = math.MaxInt, math.MaxInt
	for _, ranks := range d.engines {
		for _, gpu := range ranks.GPUs {
			free, total, err := gpu.Memory()
			if err != nil {
				return 0, 0, err
			}
			minFree = min(minFree, free)
			minTotal = min(minTotal, total)
		}
	}
	return minFree, minTotal, nil
}

func (d *gpuDevice) Measure(p *graph.Program, limits backend.Limits, demand *capacity.Demand) (int, error) {
	free, total, err := d.minMemory()
	if err != nil {
		return 0, err
	}
	share := d.options.GPUShare()
	contextBytes := sizing.CUDAContextBytes(d.node.Ranks)
	wanted := max(0, int(share*float64(total))-min(contextBytes, total-free))
	if d.options.GPUMemoryUtilization != nil && wanted > free+contextBytes {
		return 0, fmt.Errorf("--gpu-memory-utilization %v asks for %s, and only %s of the GPU's %s is free; "+
			"lower it, or stop the other programs that use the GPU",
			share, formatBytes(wanted), formatBytes(free), formatBytes(total))
	}
	demand.GPU = true
	demand.Footprint, err = cuda.Footprint(d.Device, p, limits)
	if err != nil {
		return 0, err
	}
	return min(wanted, free), checkHostWeights(d.node.Devices() * demand.Host)
}

// checkHostWeights refuses a model whose host-resident weights, which are its n-gram table, exceed the free memory.
func checkHostWeights(bytes int) error {
	if bytes == 0 {
		return nil
	}
	available, err := capacity.Memory()
	if err != nil {
		return err
	}
	return sizing.CheckHostWeights(bytes, available)
}

// probe takes one GPU of each kind. An engine's GPUs are all of one kind.
func (d *gpuDevice) probe(ctx context.Context, workloads []cuda.Workload, log *slog.Logger) error {
	c := d.fastKernels
	if c.Disabled {
		return nil
	}
	if d.guard != nil {
		// A later load has the same kernels. A restart would now drop requests, and go back to the first weights.
		d.guard.Restart = nil
		return nil
	}
	d.guard = cuda.NewGuard(cuda.GuardOptions{Timeout: c.Timeout, Cache: true, Revoked: c.Revoked, Restart: c.Restart},
		log)
	probed := map[string]bool{}
	for _, ranks := range d.engines {
		gpu := ranks.GPUs[0]
		kind := fmt.Sprint(gpu.Identity(), gpu.SMs)
		if probed[kind] {
			continue
		}
		probed[kind] = true
		if err := d.guard.Probe(ctx, gpu, workloads...); err != nil {
			return err
		}
	}
	return nil
}

func (d *gpuDevice) compileOptions(log *slog.Logger) cuda.Options {
	return cuda.Options{Log: log, CacheTuning: true, Guard: d.guard}
}

// logKernels names the kernels of an engine's first rank or of its tower. Each rank times the same candidates itself.
func logKernels(log *slog.Logger, message string, e *cuda.Executor) {
	if fields := e.KernelsInUse(); len(fields) > 0 {
		log.Info(message, fields...)
	}
}

func (d *gpuDevice) compile(engine int, ranks []*graph.Program, limits backend.Limits,
	log *slog.Logger) (backend.Executor, error) {
	options := d.compileOptions(log)
	options.PinLater = true
	options.CustomAllReduce = d.customAllReduce
	if engine > 0 {
		log = slog.New(slog.DiscardHandler) // the warnings below are the same for every engine
	}
	const hopper = 90
	if d.Capability != hopper || len(ranks) > 1 {
		log.Warn("the CUDA back end has run on a single Hopper GPU, and has only been emulated for this hardware; " +
			"run lathe check before you rely on it")
	}
	if d.NoBLAS != nil {
		log.Warn("without cuBLASLt, long prompts may be slower; "+
			"install the CUDA toolkit, or libcublas from conda-forge",
			"cause", d.NoBLAS)
	}
	executor, err := d.engines[engine].Compile(ranks, limits, options, d.stepTimeout)
	if err != nil {
		return nil, err
	}
	first := d.engines[engine].Executors[0]
	logKernels(log, "kernels in use", first)
	if first.Plain() {
		log.Warn("--dtype float32, F32 weights and unusual widths do not use the tensor cores; " +
			"replies will be exact but slow")
	}
	return executor, nil
}

func (d *gpuDevice) compileTower(engine int, p *graph.Program, limits backend.Limits,
	log *slog.Logger) (backend.Encoder, error) {
	tower, err := d.engines[engine].GPUs[0].Compile(p, limits, d.compileOptions(log))
	if err != nil {
		return nil, err
	}
	if engine == 0 {
		logKernels(log, "kernels in use in the vision tower", tower)
	}
	return tower, nil
}

func (d *gpuDevice) pinHostTiers(int) []int {
	pages := make([]int, len(d.engines))
	var pinning sync.WaitGroup
	for n, ranks := range d.engines {
		pinning.Go(func() { pages[n] = ranks.PinHostTiers() })
	}
	pinning.Wait()
	return pages
}

func (d *gpuDevice) noteFailedLoad() { d.disconnected = d.node.Ranks > 1 }

// prepareToReload counts only the weights and the KV cache, whose sizes are exact. The working memory is an estimate,
// so a lack of that is left for the driver to find.
func (d *gpuDevice) prepareToReload(sized sizing.Result) error {
	if d.disconnected {
		if err := d.reconnect(); err != nil {
			return err
		}
	}
	need, err := cuda.Footprint(d.Device, sized.Program, sized.Limits)
	if err != nil {
		return err
	}
	free, _, err := d.minMemory()
	if err != nil {
		return err
	}
	if bytes := need.Weights + sized.Limits.Pages*need.Page; free < bytes {
		return fmt.Errorf("the weights and the KV cache need %s on each GPU, and one has only %s free; "+
			"free the memory that other programs hold", formatBytes(bytes), formatBytes(free))
	}
	return checkHostWeights(d.node.Devices() * need.Host)
}

func (d *gpuDevice) reconnect() error {
	for n, old := range d.engines {
		ranks, err := cuda.OpenRanks(n*d.node.Ranks, d.node.Ranks)
		if err != nil {
			return err
		}
		for _, gpu := range ranks.GPUs {
			gpu.Progress = d.Progress
		}
		old.Discard()
		d.engines[n] = ranks
		d.GPU = d.engines[0].GPUs[0]
	}
	d.disconnected = false
	return nil
}

func (d *gpuDevice) close(log *slog.Logger) {
	for _, ranks := range d.engines {
		if len(ranks.Executors) > 0 && ranks.Executors[0].Usage().Steps > 0 {
			u := ranks.Executors[0].Usage()
			log.Info("GPU time", "steps", u.Steps, "busy", u.Busy, "drafting", u.Drafting,
				"idle_between_steps", fmt.Sprintf("%.2f%%", 100*u.Idle.Seconds()/(u.Busy+u.Idle).Seconds()))
		}
		ranks.Close()
	}
}
