package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"runtime"

	"github.com/dustin/go-humanize"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/capacity"
	"lathe/internal/graph"
)

type deviceFlag struct {
	Device string `default:"auto" enum:"auto,cuda,cpu" help:"One of ${enum}; auto is cuda where there is an NVIDIA GPU."`
}

// gpu returns nil for the CPU. Even under auto, a GPU that is there and cannot be used is an error.
func (f deviceFlag) gpu() (*cuda.GPU, error) {
	if f.Device == "cpu" {
		return nil, nil
	}
	gpu, err := cuda.Open()
	switch {
	case err == nil || f.Device == "cuda":
		return gpu, err
	case errors.Is(err, driver.ErrNoGPU):
		return nil, nil
	}
	return nil, fmt.Errorf("%w; or use --device cpu", err)
}

// A device is where a served model runs.
type device interface {
	fmt.Stringer
	// identity changes with whatever about the device could change the bits.
	identity() string
	sizer
	compile(*graph.Program, backend.Limits, *slog.Logger) (backend.Executor, error)
	close(*slog.Logger)
}

type defaults struct {
	rows, seqs, tentative int
	// balance is spec.Config's.
	balance float64
	// hostCaches is the host tier's size, in caches of the device, and bus the bytes a second to it.
	hostCaches int
	bus        float64
}

var (
	cpuDefaults = defaults{rows: 256, seqs: 128, tentative: 64, balance: 4, bus: 5e9}
	gpuDefaults = defaults{rows: 4096, seqs: 256, tentative: 256, balance: 200, hostCaches: 2, bus: 20e9}
)

func (c *serveCommand) openDevice() (device, error) {
	gpu, err := c.gpu()
	if gpu != nil {
		return &gpuDevice{GPU: gpu, share: c.GPUMemoryUtilization}, nil
	}
	return newCPU(int(c.Threads)), err
}

// newCPU takes zero threads to mean all.
func newCPU(threads int) cpuDevice {
	return cpuDevice{cpu.Options{Threads: cmp.Or(threads, capacity.Threads()), ISA: kernel.Available()[0]}}
}

type cpuDevice struct{ cpu.Options }

func (d cpuDevice) String() string   { return fmt.Sprintf("%s, %d threads", d.ISA, d.Threads) }
func (cpuDevice) identity() string   { return "cpu" }
func (cpuDevice) defaults() defaults { return cpuDefaults }
func (cpuDevice) close(*slog.Logger) {}

func (d cpuDevice) measure(p *graph.Program, limits backend.Limits, demand *capacity.Demand) (int, error) {
	demand.Footprint = cpu.Footprint(p, limits, d.Threads)
	return capacity.Memory()
}

func (d cpuDevice) compile(p *graph.Program, limits backend.Limits, log *slog.Logger) (backend.Executor, error) {
	if d.ISA == kernel.Plain {
		log.Warn("this processor lacks AVX2 and FMA; replies will be exact but very slow")
	}
	// Compute threads never yield, so HTTP needs processors of its own.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), d.Threads+2))
	return cpu.Compile(p, limits, d.Options)
}

type gpuDevice struct {
	*cuda.GPU
	share    *float64
	executor *cuda.Executor
}

func (d *gpuDevice) String() string {
	return fmt.Sprintf("%s, sm_%d, NVRTC %s", d.Name, d.Capability, driver.VersionName(d.Compiler.Version))
}

func (d *gpuDevice) identity() string { return d.Identity() }
func (*gpuDevice) defaults() defaults { return gpuDefaults }

const usualShare = 0.9

// contextBytes is about what the driver took for this process before anything was measured.
const contextBytes = 512 << 20

func (d *gpuDevice) measure(p *graph.Program, limits backend.Limits, demand *capacity.Demand) (int, error) {
	free, total, err := d.Memory()
	if err != nil {
		return 0, err
	}
	wanted := max(0, int(or(d.share, usualShare)*float64(total))-min(contextBytes, total-free))
	if d.share != nil && wanted > free+contextBytes {
		return 0, fmt.Errorf("--gpu-memory-utilization %v asks for %s, and only %s of the GPU's %s is free; lower it, or stop the other programs that use the GPU",
			*d.share, humanize.IBytes(uint64(wanted)), humanize.IBytes(uint64(free)), humanize.IBytes(uint64(total)))
	}
	demand.GPU = true
	if demand.Footprint, err = cuda.Footprint(d.Device, p, limits); err == nil && demand.Host > 0 {
		var host int
		if host, err = capacity.Memory(); err == nil && host < demand.Host {
			err = fmt.Errorf("the model does not fit: its n-gram table needs %s of the host's memory, and %s is available",
				humanize.IBytes(uint64(demand.Host)), humanize.IBytes(uint64(host)))
		}
	}
	return min(wanted, free), err
}

func (d *gpuDevice) compile(p *graph.Program, limits backend.Limits, log *slog.Logger) (_ backend.Executor, err error) {
	log.Warn("the CUDA back end has been compiled and emulated, but has not yet run on hardware; run lathe check before you rely on it")
	if d.NoBLAS != nil {
		log.Warn("without cuBLASLt, long prompts may be slower; install the CUDA toolkit, or libcublas from conda-forge", "cause", d.NoBLAS)
	}
	if d.executor, err = d.Compile(p, limits, cuda.Options{}); err != nil {
		return nil, err
	}
	if d.executor.Plain() {
		log.Warn("--dtype float32, F32 weights and unusual widths do not use the tensor cores; replies will be exact but slow")
	}
	return d.executor, nil
}

func (d *gpuDevice) close(log *slog.Logger) {
	if d.executor != nil && d.executor.Usage().Steps > 0 {
		u := d.executor.Usage()
		log.Info("GPU time", "steps", u.Steps, "busy", u.Busy, "drafting", u.Drafting,
			"idle_between_steps", fmt.Sprintf("%.2f%%", 100*u.Idle.Seconds()/(u.Busy+u.Idle).Seconds()))
	}
	d.Close()
}
