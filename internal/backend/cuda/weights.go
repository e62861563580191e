package cuda

import (
	"fmt"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/progress"
)

const (
	// Each reader holds one piece at a time, which bounds the host memory that loading needs.
	pieceBytes = 8 << 20
	maxReaders = 12
)

// A piece is some rows of a matrix, or a whole vector.
type piece struct {
	placement
	first, rows int
}

func (p piece) bytes() int {
	if len(p.Shape) == 1 {
		return 4 * p.Len()
	}
	return p.rows * p.to.rowBytes()
}

// loadWeights streams the weights to the device. While some readers wait for their uploads, the others read from disk.
func (g *GPU) loadWeights(placements []placement) error {
	own := g.newQueue()
	defer own.Close()
	var pieces []piece
	largest := 0
	for _, at := range placements {
		switch {
		case len(at.Shape) == 1:
			pieces = append(pieces, piece{placement: at})
		case at.Random != nil && !at.Scheme.Quantized():
			randomize(own, at.to, rowsOf(at.Weight), *at.Random)
		default:
			step := max(1, pieceBytes/at.to.rowBytes())
			for first := 0; first < at.rowCount(); first += step {
				pieces = append(pieces, piece{at, first, min(step, at.rowCount()-first)})
			}
		}
	}
	total := 0
	for _, p := range pieces {
		largest = max(largest, p.bytes())
		total += p.bytes()
	}
	loading := g.Progress.Begin(progress.Weights, total)
	defer loading.End()

	var group errgroup.Group
	var next atomic.Int64
	for range min(maxReaders, runtime.GOMAXPROCS(0)+1, len(pieces)) {
		group.Go(func() error {
			s := g.NewStream()
			defer s.Close()
			pinned := s.Pin(largest)
			for i := int(next.Add(1)) - 1; i < len(pieces); i = int(next.Add(1)) - 1 {
				if err := pieces[i].load(s, pinned); err != nil {
					next.Store(int64(len(pieces)))
					return err
				}
				loading.Add(pieces[i].bytes())
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return own.Finish()
}

func (p piece) load(s *driver.Stream, pinned driver.Pinned) error {
	pinned = pinned[:p.bytes()]
	if err := p.read(pinned); err != nil {
		return err
	}
	s.Upload(p.to.from(p.first).address(), pinned)
	return s.Finish()
}

// read fills dst with the piece, as the device holds it.
func (p piece) read(dst driver.Pinned) error {
	if p.table != nil {
		return p.table.read(p.Weight, dst, p.first, p.rows)
	}
	if len(p.Shape) == 1 {
		widened, err := p.Floats()
		copy(driver.View[float32](dst), widened)
		return err
	}
	stored := p.RowBytes()
	padded := p.to.rowBytes()
	if err := p.Read(dst[:p.rows*stored], p.first*stored); err != nil {
		return err
	}
	for r := p.rows - 1; r >= 0 && padded > stored; r-- {
		copy(dst[r*padded:], dst[r*stored:][:stored])
		clear(dst[r*padded+stored : (r+1)*padded])
	}
	if p.repacked {
		repack(dst, p.Scheme.Element.Bits())
	}
	return nil
}

// pinTable reads an embedding table into pinned host memory, where kernels can read it.
func pinTable(q *queue, table placement) error {
	pinned := q.TryPin(table.Bytes())
	if err := q.Err(); err != nil {
		return fmt.Errorf("pinning %d bytes of host memory for %s: %w", table.Bytes(), table.Name, err)
	}
	table.to.at = pinned.Address()
	var group errgroup.Group
	group.SetLimit(maxReaders)
	for at := 0; at < len(pinned); at += pieceBytes {
		group.Go(func() error { return table.Read(pinned[at:min(at+pieceBytes, len(pinned))], at) })
	}
	return group.Wait()
}

func randomKernel(f arith.DType) kernel.Spec {
	return kernel.Spec{Name: "randomize", Macros: fmt.Sprint("BITS=u", 8*f.Size())}
}

func randomize(q *queue, to view, rows int, r graph.Random) {
	q.launch(randomKernel(to.format), driver.Grid{rows, 1}, to, to.width, r.Seed, r.Keep, r.Set)
}
