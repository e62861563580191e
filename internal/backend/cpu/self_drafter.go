package cpu

import (
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
)

// A self-drafter is a 4-bit copy of the target model, and can be quantized while the server is already running. Its
// matrices are then computed from the target model's packed panels, so the checkpoint is read only once.

// weightsPerCall is how many weights each thread quantizes in one call of LoadDrafter. That takes about 2 ms.
const weightsPerCall = 1 << 20

// A pendingMatrix is the part of one of the drafter's matrices that is still to be quantized, with the corresponding
// part of the target model's matrix.
type pendingMatrix struct{ source, quantized kernel.Panels }

var _ backend.DrafterLoader = (*executor)(nil)

// DrafterReady implements backend.DrafterLoader.
func (e *executor) DrafterReady() bool { return len(e.pending) == 0 }

// LoadDrafter implements backend.DrafterLoader.
func (e *executor) LoadDrafter() (done bool) {
	if e.DrafterReady() {
		return true
	}
	next := &e.pending[0]
	total := next.quantized.Len()
	panels := min(total, len(e.pool.workers)*ceilDiv(weightsPerCall, kernel.Width*next.quantized.Inputs))
	e.needScratch(kernel.QuantizeFloats(next.source), 0)
	e.pool.run(&quantizeJob{e.isa, *next}, panels)

	next.source = next.source.Slice(panels, total)
	next.quantized = next.quantized.Slice(panels, total)
	if panels == total {
		e.pending = e.pending[1:]
	}
	return e.DrafterReady()
}

// A quantizeJob has a task for each panel of a pendingMatrix.
type quantizeJob struct {
	isa kernel.ISA
	pendingMatrix
}

func (q *quantizeJob) run(w *worker, panel int) {
	q.isa.QuantizePanel(q.quantized.Slice(panel, panel+1), q.source.Slice(panel, panel+1), w.scratch)
}
