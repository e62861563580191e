package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// roundedRows are a block of the inputs of a Q4 product.
type roundedRows struct {
	key  roundedKey
	data []byte
	// shares has the multiple of the key's anchor that was first taken from each.
	shares [blockRows]float32
}

// A roundedKey tells a worker whether it already has the rows that it needs. Any of it may be unset.
type roundedKey struct {
	stage      *linearStage
	anchor     *anchor
	run, block int
}

// needRounded makes sure that each worker has room for a block of a matrix's inputs, if they are to be rounded.
func (e *executor) needRounded(matrix *graph.Weight) {
	_, _, inputs := matrix.Matrices()
	for _, w := range e.pool.workers {
		if size := blockRows * kernel.RoundedBytes(inputs); matrix.Format == arith.Q4 && len(w.rounded.data) < size {
			w.rounded.data = make([]byte, size)
		}
	}
}

// round fills the worker's rounded rows. With an anchor it uses the scratch.
func (w *worker) round(isa kernel.ISA, x kernel.Rows, inputs int, key roundedKey) {
	w.rounded.key = key
	for r := range x.N {
		row := x.Row(r, inputs)
		if key.anchor != nil {
			w.rounded.shares[r], row = key.anchor.split(isa, w.scratch[:inputs], row), w.scratch[:inputs]
		}
		isa.Round(w.rounded.data[r*kernel.RoundedBytes(inputs):], row)
	}
}
