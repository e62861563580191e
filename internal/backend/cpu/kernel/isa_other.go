//go:build !amd64 || purego

package kernel

import "lathe/internal/arith"

const hasAVX2 = false

// These let the dispatching code compile. Available never offers the set that would reach them.
var (
	tilesAVX2      [len(arith.Formats)][TileRows + 1][tilePanels + 1]tileFunc
	addAVX2        func(dst, a, b []float32)
	swigluAVX2     func(dst, gate, up []float32)
	scaleAVX2      func(dst, x, scale []float32, factor float32)
	blendAVX2      func(x, y []float32, a, b float32)
	rotateAVX2     func(x, y, cos, sin []float32)
	maxAVX2        func(x []float32) float32
	addSquaresAVX2 func(x []float32, lanes *[16]float32)
	addExpsAVX2    func(dst, x []float32, shift, scale float32, lanes *[16]float32)
)
