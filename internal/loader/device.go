package loader

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/loader/sizing"
)

// A device is the hardware of all the engines and their ranks. Its embedded sizing.Device describes one rank.
type device interface {
	fmt.Stringer
	sizing.Device
	// inLayout describes one rank as it would be if the same hardware were arranged as n.
	inLayout(n sizing.Node) sizing.Device
	// identity differs between any two devices that could compute different bits.
	identity() string
	// kinds names the arithmetic of the engines' devices, without repeats. Unlike identity, a kind leaves out what is
	// known not to change the bits.
	kinds() []string

	// probe finds out which fast kernels are safe for all that will be compiled. Without it, none is used.
	probe(ctx context.Context, workloads []cuda.Workload, log *slog.Logger) error
	// compile loads one engine's ranks. It may be called for all the engines concurrently.
	compile(engine int, ranks []*graph.Program, limits backend.Limits, log *slog.Logger) (backend.Executor, error)
	// compileTower loads one engine's vision tower. It is called after compile, for one engine at a time.
	compileTower(engine int, p *graph.Program, limits backend.Limits, log *slog.Logger) (backend.Encoder, error)
	// pinHostTiers returns how many of the wanted host pages each engine got. It is called last, because the engines
	// and towers cannot work without their pinned memory, whereas a host tier can be smaller. Until then, a tier gives
	// back any memory that it has pinned early if they need it.
	pinHostTiers(wanted int) []int
	// prepareToReload is called before every load but the first. It fails if the memory is clearly not there.
	prepareToReload(sized sizing.Result) error
	// noteFailedLoad says that compiling may have left the device unusable until prepareToReload.
	noteFailedLoad()
	close(*slog.Logger)
}

// OpenGPU opens the first GPU for the device cuda or auto. It returns nil if the CPU is to be used. Even with auto, a
// GPU that is present but unusable is an error.
func OpenGPU(device string) (*cuda.GPU, error) {
	if device == "cpu" {
		return nil, nil
	}
	gpu, err := cuda.Open()
	switch {
	case err == nil || device == "cuda":
		return gpu, err
	case errors.Is(err, driver.ErrNoGPU):
		return nil, nil
	}
	return nil, fmt.Errorf("%w; or use --device cpu", err)
}

func (c *Config) openDevice() (device, error) {
	first, err := OpenGPU(c.Device)
	if err != nil {
		return nil, err
	}
	if first == nil {
		d := cpuDevice{sizing.NewCPU(c.Threads, c.node()), c.StepTimeout}
		d.Progress = c.progress
		return d, nil
	}
	defer first.Close() // only after the ranks have retained its CUDA context
	if err := c.node().CheckGPUs(first.Count); err != nil {
		return nil, err
	}
	return c.openGPUs()
}
