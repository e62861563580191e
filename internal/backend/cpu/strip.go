package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// minStripBytes is the size of a thread's last strips. It bounds how long one thread waits for another.
const minStripBytes = 128 << 10

// A strip is a range of consecutive panels of a matrix.
type strip struct {
	weights kernel.Panels
	bias    []float32
	rounds  bool            // the matmul takes BF16 inputs
	first   int             // the strip's first output column
	out     kernel.Rows     // starts at that column
	band    graph.VocabMask // the strip's band of the vocabulary, if the matmul is trimmed
	anchor  *anchor         // may be nil
}

// cut splits a strip after the given number of panels.
func (s strip) cut(panels int) (front, back strip) {
	columns := panels * kernel.Width
	biased := min(columns, len(s.bias))
	front, back = s, s
	front.weights = s.weights.Slice(0, panels)
	back.weights = s.weights.Slice(panels, s.weights.Len())
	front.bias = s.bias[:biased]
	back.bias = s.bias[biased:]
	back.first += columns
	back.out = s.out.FromColumn(columns)
	return front, back
}

// cutBands splits a drafter's LM head into one strip for each band of the vocabulary.
func (s strip) cutBands(bandPanels int) (bands []strip) {
	for s.weights.Len() > 0 {
		var front strip
		front, s = s.cut(min(bandPanels, s.weights.Len()))
		front.band = 1 << len(bands)
		bands = append(bands, front)
	}
	return bands
}

// cutStrips splits matrices into strips, and gives each thread an equal share of the bytes. A share starts with long
// strips, which stream best from memory, and ends with shorter and shorter ones, so that the threads finish together.
// firstStrips has the index of each thread's first strip.
func (e *executor) cutStrips(matrices []strip) (strips []strip, firstStrips []int) {
	remaining := 0
	for _, m := range matrices {
		remaining += len(m.weights.Data)
	}
	for threads := len(e.pool.workers); threads > 0; threads-- {
		firstStrips = append(firstStrips, len(strips))
		for share := ceilDiv(remaining, threads); share > 0; {
			var front strip
			front, matrices[0] = matrices[0].cut(e.stripPanels(matrices[0].weights, share*3/4))
			if matrices[0].weights.Len() == 0 {
				matrices = matrices[1:]
			}
			strips = append(strips, front)
			share -= len(front.weights.Data)
			remaining -= len(front.weights.Data)
		}
	}
	return strips, firstStrips
}

// stripPanels returns the number of a matrix's panels that make a strip of about the given size.
func (e *executor) stripPanels(matrix kernel.Panels, bytes int) int {
	streams := 4 // the number of panels that a matmul with one row reads at once
	panels := max(1, max(minStripBytes, bytes)/matrix.PanelBytes())
	switch {
	case matrix.Scheme.Int8Inputs:
		streams = e.isa.W4A8Streams()
		panels = max(streams, max(minStripBytes/4, bytes)/matrix.PanelBytes())
	case matrix.DType == arith.U8:
		panels += panels % 2 // a fused tile takes at least two panels
	}
	if panels > streams {
		panels -= panels % streams
	}
	return min(panels, matrix.Len())
}
