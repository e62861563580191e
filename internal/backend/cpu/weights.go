package cpu

import (
	"golang.org/x/sync/errgroup"

	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// loadBytes is how much a thread reads before it packs: little enough to stay in its own cache.
const loadBytes = 256 << 10

func isMatrix(w *graph.Weight) bool { return len(w.Shape) == 2 }

// packedSize is rounded up to a cache line.
func packedSize(w *graph.Weight) int {
	return (kernel.Pad(w.Shape[0])*w.Shape[1]*w.Format.Size() + 63) &^ 63
}

func packedBytes(p *graph.Program) (total int) {
	for _, w := range p.Weights {
		if isMatrix(w) {
			total += packedSize(w)
		}
	}
	return total
}

// load packs matrices into panels, in their stored format, and widens vectors.
func (e *executor) load(p *graph.Program, threads int) error {
	memory, err := e.reserve(packedBytes(p))
	if err != nil {
		return err
	}
	e.matrices, e.vectors = map[*graph.Weight]kernel.Panels{}, map[*graph.Weight][]float32{}
	for _, w := range p.Weights {
		if !isMatrix(w) {
			if e.vectors[w], err = w.Floats(); err != nil {
				return err
			}
			continue
		}
		panels := kernel.Panels{Data: memory, Format: w.Format, Inputs: w.Shape[1]}
		e.matrices[w] = panels.Slice(0, kernel.Pad(w.Shape[0])/kernel.Width)
		memory = memory[packedSize(w):]
	}

	var group errgroup.Group
	group.SetLimit(threads)
	for _, w := range p.Weights {
		if isMatrix(w) {
			group.Go(func() error { return pack(e.matrices[w], w) })
		}
	}
	return group.Wait()
}

func pack(dst kernel.Panels, w *graph.Weight) error {
	step := min(max(1, loadBytes/dst.PanelBytes()), dst.Len())
	buffer := make([]byte, step*dst.PanelBytes())
	for from := 0; from < dst.Len(); from += step {
		part, offset := dst.Slice(from, min(from+step, dst.Len())), from*dst.PanelBytes()
		stored := min(len(part.Data), w.Bytes()-offset)
		if err := w.Read(buffer[:stored], offset); err != nil {
			return err
		}
		clear(buffer[stored:])
		part.Pack(buffer)
	}
	return nil
}
