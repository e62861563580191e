// Package preprocess turns an image file into the input of a vision tower (a model's vision encoder), as transformers'
// image processors for Qwen, GLM and Idefics3 do. Idefics3's cuts an image into tiles, which the tower takes one at a
// time. For the other processors, the whole image is the only tile.
//
// Pixels pass only through integer arithmetic, so a file gives the same bits on every machine. The bits also match
// those of transformers, except for JPEG, whose decoders round differently. Transparent parts are composited onto
// white, and colour profiles are ignored.
package preprocess

import (
	"crypto/sha256"
	"encoding/binary"
)

// Geometry describes a tower's input.
type Geometry struct {
	// These are patch_size, temporal_patch_size and spatial_merge_size.
	Patch, Frames, Merge int
	// Tile is the side of the input in pixels, or zero if the tower takes images of any size.
	Tile int
}

// tokenSide returns the side, in pixels, of the square that one token covers.
func (g Geometry) tokenSide() int { return g.Patch * g.Merge }

// A normTable maps each channel and byte value to the tower's rescaled and normalized input.
type normTable [3][256]float32

// Processed is one tile of a decoded and resized image. It is immutable.
type Processed struct {
	pixels raster
	tower  Geometry
	norm   *normTable
	digest [32]byte
}

func newProcessed(pixels raster, tower Geometry, norm *normTable) *Processed {
	p := &Processed{pixels: pixels, tower: tower, norm: norm}
	rows, columns := p.Grid()
	h := sha256.New()
	h.Write(binary.BigEndian.AppendUint64(nil, uint64(rows)<<32|uint64(columns)))
	h.Write(pixels.rgb)
	h.Sum(p.digest[:0])
	return p
}

// Digest returns the hash of the image's token grid and processed pixels.
func (p *Processed) Digest() [32]byte { return p.digest }

// Grid returns the image's size in tokens. A tower that takes tiles of one size needs no grid, and its text model gives
// the tokens consecutive positions, so such a tile counts as a single row.
func (p *Processed) Grid() (rows, columns int) {
	rows = p.pixels.height / p.tower.tokenSide()
	columns = p.pixels.width / p.tower.tokenSide()
	if p.tower.Tile > 0 {
		return 1, rows * columns
	}
	return rows, columns
}

// Patch writes patch n to dst, in the shape [3, Frames, Patch, Patch]. This is row n of transformers' pixel_values.
// Tokens are in row-major order, and so are the patches within each token.
func (p *Processed) Patch(dst []float32, n int) {
	side, merge := p.tower.Patch, p.tower.Merge
	columns := p.pixels.width / p.tower.tokenSide()
	token := n / (merge * merge)
	within := n % (merge * merge)
	top := (token/columns*merge + within/merge) * side
	left := (token%columns*merge + within%merge) * side
	area := side * side
	for c := range p.norm {
		table := &p.norm[c]
		frames := dst[c*p.tower.Frames*area:][:p.tower.Frames*area]
		for y := range side {
			from := p.pixels.row(top + y)[3*left+c:]
			to := frames[y*side:][:side]
			for x := range to {
				to[x] = table[from[3*x]]
			}
		}
		for at := area; at < len(frames); at += area {
			copy(frames[at:], frames[:area])
		}
	}
}
