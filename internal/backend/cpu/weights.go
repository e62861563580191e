package cpu

import (
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
	"lathe/internal/progress"
	"lathe/internal/quant"
)

// loadBytes is how much a thread reads before it packs. It is small enough to stay in the core's private cache.
const loadBytes = 256 << 10

// layout returns the empty panels of a matrix or a group of matrices, their count, and their size rounded up to a cache
// line. Each matrix of a group starts a new panel. A host table is given the same space but is not packed, because it
// is read by rows.
func layout(w *graph.Weight) (panels kernel.Panels, count, size int) {
	groups, outputs, inputs := w.Matrices()
	panels = kernel.Panels{DType: w.DType, Scheme: w.Scheme, Inputs: inputs}
	count = groups * ceilDiv(outputs, kernel.Width)
	return panels, count, (count*panels.PanelBytes() + 63) &^ 63
}

func packedBytes(p *graph.Program) (total int) {
	for _, w := range p.Weights {
		if len(w.Shape) > 1 {
			_, _, size := layout(w)
			total += size
		}
	}
	return total
}

// load packs matrices into panels, keeping their dtype and quantization, and converts vectors to float32.
func (e *executor) load(p *graph.Program, o Options) error {
	memory, err := e.reserve(packedBytes(p))
	if err != nil {
		return err
	}
	e.matrices = map[*graph.Weight]kernel.Panels{}
	e.vectors = map[*graph.Weight][]float32{}
	for _, w := range p.Weights {
		if len(w.Shape) == 1 {
			e.vectors[w], err = w.Floats()
			if err != nil {
				return err
			}
			continue
		}
		if w.Host && w.Scales != nil {
			e.vectors[w.Scales], err = w.Scales.Floats()
			if err != nil {
				return err
			}
		}
		panels, count, size := layout(w)
		panels.Data = memory
		memory = memory[size:]
		e.matrices[w] = panels.Slice(0, count)
		if !w.Host {
			e.needWidened(panels)
		}
	}

	// An MTP head needs KV cache entries for every prompt, so it cannot be loaded lazily.
	lazy := o.LazyDrafter && p.HasDrafter(graph.SelfDrafter) && !p.HasDrafter(graph.MTPHead)
	var toRead []*graph.Weight
	var total int
	// The largest weights go first, so that the threads finish together.
	bySize := slices.SortedFunc(slices.Values(p.Weights), func(a, b *graph.Weight) int { return b.Len() - a.Len() })
	for _, w := range bySize {
		switch {
		case lazy && w.QuantizedFrom != nil:
			matrix := pendingMatrix{source: e.matrices[w.QuantizedFrom], quantized: e.matrices[w]}
			e.pending = append(e.pending, matrix)
		case w.Host, len(w.Shape) > 1:
			toRead = append(toRead, w)
			total += w.TotalBytes()
		}
	}

	task := o.Progress.Begin(progress.Weights, total)
	defer task.End()
	var group errgroup.Group
	group.SetLimit(o.Threads)
	for _, w := range toRead {
		group.Go(func() error {
			defer task.Add(w.TotalBytes())
			if w.Host {
				return w.Read(e.matrices[w].Data[:w.Bytes()], 0)
			}
			return e.pack(w)
		})
	}
	return group.Wait()
}

// pack reads a matrix or a group of matrices into its panels.
func (e *executor) pack(w *graph.Weight) error {
	dst := e.matrices[w]
	groups, outputs, _ := w.Matrices()
	panelsPerMatrix := dst.Len() / groups
	rowBytes := w.RowBytes()
	step := min(max(1, loadBytes/dst.PanelBytes()), panelsPerMatrix)
	buffer := make([]byte, step*kernel.Width*rowBytes)
	for group := range groups {
		for from := 0; from < panelsPerMatrix; from += step {
			part := dst.Slice(group*panelsPerMatrix+from, group*panelsPerMatrix+min(from+step, panelsPerMatrix))
			first := from * kernel.Width
			rows := min(part.Len()*kernel.Width, outputs-first)
			if err := e.packRows(part, w, group*outputs+first, rows, buffer); err != nil {
				return err
			}
		}
	}
	return nil
}

// packRows reads some of a weight's rows through a buffer, and packs them. It reads only those rows' scales, because
// all the scales of a 4-bit matrix would take half as much memory in float32 as its codes do.
func (e *executor) packRows(dst kernel.Panels, w *graph.Weight, first, rows int, buffer []byte) (err error) {
	stored := rows * w.RowBytes()
	if err := w.Read(buffer[:stored], first*w.RowBytes()); err != nil {
		return err
	}
	clear(buffer[stored:])
	var scales []quant.RowScales
	if w.Scales != nil {
		scales, err = w.ReadScales(first, rows)
		if err != nil {
			return err
		}
		padding := scales[0] // a code of zero is not a weight of zero, so the rows that pad a panel get zero scales
		padding.Blocks = make([]float32, len(padding.Blocks))
		scales = append(scales, padding)
	}
	err = e.isa.Pack(dst, buffer, func(output int) quant.RowScales { return scales[min(output, rows)] })
	if err != nil {
		return fmt.Errorf("%s: %w", w.Name, err)
	}
	return nil
}

// tableReader returns a function that reads one row of a host table into dst.
func (e *executor) tableReader(w *graph.Weight) func(dst []float32, row int) {
	table := e.matrices[w].Data
	rowBytes := w.RowBytes()
	if w.Scheme.Quantized() {
		scale := quant.RowScales{Blocks: e.vectors[w.Scales]} // a table has a single scale
		return func(dst []float32, row int) { w.Scheme.Dequantize(dst, table[row*rowBytes:], scale) }
	}
	return func(dst []float32, row int) { e.isa.Widen(dst, kernel.Width, table[row*rowBytes:], w.DType, len(dst)) }
}
