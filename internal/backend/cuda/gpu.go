// Package cuda runs programs on an NVIDIA GPU.
//
// Compile fuses a program's operations (fuse.go), groups them into stages (stage.go), and plans each stage's buffers
// and kernel launches (plan.go, and one file for each kind of stage). It then compiles the kernels, streams the weights
// in, tunes (tune.go), and captures a CUDA graph for each bucket of rows. A step compiles nothing and allocates nothing
// on the device. The host writes tables into pinned memory and replays two CUDA graphs: the model's body on every row,
// and the LM head and sampler on the output rows.
//
// With an FP32 KV cache, the bits are those of the reference back end. Otherwise attention and the matmuls of 16-bit or
// quantized weights run on the tensor cores, from operands rounded to 16 bits. In both cases a row's bits depend
// neither on its batch nor on the kernels that the tuner chose. Some cards also have fast kernels, which a server uses
// only after a child process has compared them with their plain twins (guard.go).
package cuda

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/progress"
)

// GPU is an open device, with the kernels loaded so far. One goroutine at a time compiles on it.
type GPU struct {
	*driver.Device
	Compiler *driver.Compiler
	// BLAS is nil if cuBLASLt is missing, and NoBLAS then says why. Only speed depends on it.
	BLAS   *driver.BLAS
	NoBLAS error
	// Progress, which may be nil, follows the compiling, loading and tuning for this GPU.
	Progress *progress.Reporter

	link    *driver.Link // to the other ranks, if there are any
	mailbox mailbox      // zero without the custom all-reduce
	builder *kernel.Builder
	owner   *driver.Stream // owns the loaded kernels and cuBLASLt
	// fastOwners own the fast kernels.
	fastOwners []*driver.Stream
	functions  map[kernel.Spec]driver.Function
}

// Open returns the first GPU. If there is none, the error is driver.ErrNoGPU.
func Open() (*GPU, error) { return OpenNumber(0) }

// OpenNumber returns GPU n of those that CUDA_VISIBLE_DEVICES leaves visible.
func OpenNumber(n int) (*GPU, error) {
	device, err := driver.Open(n)
	if err != nil {
		return nil, err
	}
	g := &GPU{Device: device, owner: device.NewStream(), functions: map[kernel.Spec]driver.Function{}}
	g.Compiler, err = driver.OpenCompiler(device.Version)
	if err == nil {
		g.builder, err = kernel.NewBuilder(g.Compiler, device.Capability)
	}
	if err == nil {
		g.BLAS, g.NoBLAS = g.owner.OpenBLAS()
		err = g.owner.Err()
	}
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// Identity changes with anything, other than the program, that could change the bits of the results.
func (g *GPU) Identity() string { return g.Name + " " + g.builder.Identity() }

// Arithmetic is the same for any two GPUs on which this binary gives the same bits. The compute capability fixes what
// each instruction computes, and the shared memory sets the tiles of attention with wide heads. NVRTC's version is left
// out, because the compiler may neither fuse nor reorder the kernels' arithmetic.
func (g *GPU) Arithmetic() string {
	kind := fmt.Sprintf("sm_%d, %d shared bytes", g.Capability, g.SharedBytes)
	if os.Getenv(kernel.SourceVariable) != "" {
		kind += ", edited kernels " + g.builder.Identity()
	}
	return kind
}

// platform changes with anything, other than the program and this binary, that could change which kernels work or
// which are the fastest.
func (g *GPU) platform() string {
	platform := fmt.Sprint(g.Identity(), " ", g.Device.Identity(), " ", g.SMs, g.SharedBytes)
	if g.BLAS != nil {
		platform += fmt.Sprint(" ", g.BLAS.Version)
	}
	return platform
}

// Kernels maps the name of every kernel to whether it has been loaded.
func (g *GPU) Kernels() map[string]bool {
	loaded := map[string]bool{}
	for _, name := range g.builder.Names() {
		loaded[name] = false
	}
	for spec := range g.functions {
		loaded[spec.Name] = true
	}
	return loaded
}

// Close releases the device. Every executor must have been closed.
func (g *GPU) Close() {
	for _, owner := range g.fastOwners {
		owner.Close()
	}
	g.owner.Close()
	g.Device.Close()
}

// building makes ranks compile one at a time, so that all but the first find their kernels in the cache.
var building sync.Mutex

// load compiles and loads the kernels that are not loaded yet.
func (g *GPU) load(specs ...kernel.Spec) error { return g.loadInto(g.owner, specs) }

func (g *GPU) loadInto(owner *driver.Stream, specs []kernel.Spec) error {
	building.Lock()
	defer building.Unlock()
	var missing []kernel.Spec
	for _, spec := range specs {
		if _, loaded := g.functions[spec]; !loaded && !slices.Contains(missing, spec) {
			missing = append(missing, spec)
		}
	}
	compiling := g.Progress.Begin(progress.Compiling, len(missing))
	defer compiling.End()
	cubins := make([][]byte, len(missing))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, spec := range missing {
		group.Go(func() (err error) {
			cubins[i], err = g.builder.Build(spec)
			compiling.Add(1)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for i, spec := range missing {
		function := owner.Load(cubins[i], spec.Name)
		if err := owner.Err(); err != nil {
			return fmt.Errorf("loading kernel %s (%s): %w", spec.Name, spec.Macros, err)
		}
		g.functions[spec] = function
	}
	return nil
}
