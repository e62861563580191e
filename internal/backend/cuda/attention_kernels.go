package cuda

import (
	"fmt"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// An attentionKernel computes the kernel.Tiles of one list. In dense attention it leaves split rows in the partials,
// for paged_attention_merge.cu. In sparse attention it merges them itself.
type attentionKernel interface {
	candidate[*attentionLaunch]
	// tileHeight is the number of queries in a tile. It is at least minQueryTile.
	tileHeight() int
	// residentBlocks is how many of its blocks the card runs at once. That is also its grid, because a block takes
	// further tiles until none is left.
	residentBlocks(card *driver.Device, s attentionShape) int
}

const minQueryTile = 16

// attentionKernels are the candidates for paged attention. Of the first two kinds, each shape has only the one that
// suits its heads.
var attentionKernels = []attentionKernel{
	registerAttention(64), registerAttention(128),
	wideAttention(16), wideAttention(32), wideAttention(48), wideAttention(64),
	wgmmaAttention(64), wgmmaAttention(128),
	tritonAttention{},
}

// attentionBaselines returns each list's baseline. A dense decode tile holds a sequence's queries if it has the given
// rows. It reports false if no kernel on the tensor cores fits the card.
func attentionBaselines(card *driver.Device, s attentionShape, rows int) (_ [tileLists]attentionKernel, fits bool) {
	if s.Latent && !s.Sparse && s.ValueDim == padded(s.HeadDim) {
		// write_latent_key needs a key column outside the value, to keep a NaN from reaching earlier rows of a tile.
		return [tileLists]attentionKernel{}, false
	}
	if s.fitsRegisters() {
		// Even if the queries fill only one warp, the other three speed up its loads.
		return [...]attentionKernel{registerAttention(64), registerAttention(128)}, true
	}
	decode := minQueryTile
	for !s.Sparse && decode < min(rows*s.GroupSize(), 64) {
		decode *= 2
	}
	tallest := s.tallestWideTile()
	for tallest > minQueryTile && !tallest.fits(card, s) {
		tallest /= 2
	}
	return [...]attentionKernel{min(wideAttention(decode), tallest), tallest}, tallest.fits(card, s)
}

// fitsRegisters reports whether one warp can hold whole heads, as paged_attention.cu needs.
func (s attentionShape) fitsRegisters() bool { return !s.Sparse && !s.Latent && s.HeadDim <= 128 }

// suits reports whether tiles of a height could be the fastest for the launch's list. Decoding tries the baseline's
// height, and twice that if a row's queries would otherwise need two tiles. Prefill tries the baseline's height and
// half of it, and one and a half times it for a card on which twice that would not fit.
func (a *attentionLaunch) suits(height int) bool {
	baseline := a.group.choices[a.list].baseline.tileHeight()
	if a.list == prefillTiles {
		return height == baseline || 2*height == baseline || 2*height == 3*baseline
	}
	return height == baseline || height == 2*baseline && a.GroupSize() > baseline
}

func (a *attentionLaunch) tileMacros() string {
	return fmt.Sprintf("%s KV_HEADS=%d GROUP=%d LIST=%d CACHED=%s",
		a.macros(), a.KVHeads, a.GroupSize(), a.list, a.cache.cached())
}

// queryMacros adds to tileMacros what attention_job.cuh needs.
func (a *attentionLaunch) queryMacros() string {
	return fmt.Sprintf("%s KEY_DIM=%d LATENT=%t QUERY_DIM=%d ROPE_DIM=%d %s",
		a.tileMacros(), padded(a.HeadDim), a.Latent, a.queryDim, a.rope.dim, a.rope.macros())
}

// registerAttention is paged_attention.cu, with tiles of the given number of queries.
type registerAttention int

func (k registerAttention) String() string  { return fmt.Sprintf("%d-query tiles", int(k)) }
func (k registerAttention) tileHeight() int { return int(k) }
func (k registerAttention) cost() float64   { return 1 / float64(k) }

func (k registerAttention) supports(_ *driver.Device, a *attentionLaunch, _ int) bool {
	return a.fitsRegisters() && a.suits(int(k))
}

// residentBlocks allows for the kernel's two stages of 64 keys and values. An SM has registers for 256 of its threads.
func (k registerAttention) residentBlocks(card *driver.Device, s attentionShape) int {
	const otherBytes = 4 << 10
	blockBytes := 2*2*64*(2*padded(s.HeadDim)+16) + otherBytes
	return card.SMs * max(1, min(card.SharedBytes/blockBytes, 128/int(k)))
}

func (k registerAttention) kernel(a *attentionLaunch) kernel.Spec {
	return kernel.Spec{Name: "paged_attention",
		Macros: fmt.Sprintf("%s WARPS=%d PAGE_STRIDE=%d", a.tileMacros(), int(k)/16, a.cache.stride)}
}

func (k registerAttention) launch(q *queue, spec kernel.Spec, a *attentionLaunch, _ int) {
	q.launch(spec, driver.Grid{k.residentBlocks(a.card, a.attentionShape), 1},
		a.step, a.group.work, a.queries, a.cache.address(), a.log2Scale(), a.group.partials, a.out, a.tableAt,
		a.sinks)
}

// wideAttention is paged_attention_wide.cu, with tiles of the given number of queries.
type wideAttention int

func (k wideAttention) String() string  { return fmt.Sprintf("wide %d-query tiles", int(k)) }
func (k wideAttention) tileHeight() int { return int(k) }
func (k wideAttention) cost() float64   { return 1 / float64(k) }

func (k wideAttention) supports(card *driver.Device, a *attentionLaunch, _ int) bool {
	return !a.fitsRegisters() && k.fits(card, a.attentionShape) && a.suits(int(k))
}

func (k wideAttention) residentBlocks(card *driver.Device, _ attentionShape) int { return card.SMs }

// tallestWideTile allows a thread 128 registers for its sums. A sparse tile holds the queries of one row, so it need
// not be taller than they are.
func (s attentionShape) tallestWideTile() wideAttention {
	height := 64
	for height > minQueryTile && (height*ceilDiv(s.ValueDim, 128) > 128 || s.Sparse && height/2 >= s.GroupSize()) {
		height /= 2
	}
	return wideAttention(height)
}

func (k wideAttention) fits(card *driver.Device, s attentionShape) bool {
	return k <= s.tallestWideTile() && s.ValueDim <= 1024 && k.sharedBytes(s, s.wideKeys(card), 2) <= card.SharedBytes
}

// wideKeys returns the keys in each step of the softmax. That decides the bits, so it is the same for every height. It
// is 64, as in the other kernels, unless the card lacks the shared memory. Keys and values of 512 columns each leave
// room for only 16 in 99 KiB.
func (s attentionShape) wideKeys(card *driver.Device) int {
	switch {
	case s.tallestWideTile().sharedBytes(s, 64, 2) <= card.SharedBytes:
		return 64
	case wideAttention(minQueryTile).sharedBytes(s, 32, 2) <= card.SharedBytes:
		return 32
	}
	return 16
}

// sharedBytes bounds the kernel's Shared struct.
func (k wideAttention) sharedBytes(s attentionShape, keys, stages int) int {
	rowBytes := 2*padded(s.HeadDim) + 16
	stageBytes := keys * rowBytes * s.tokenColumns() / padded(s.HeadDim)
	return stages*stageBytes + int(k)*(rowBytes+2*keys+16) + 1024
}

func (k wideAttention) kernel(a *attentionLaunch) kernel.Spec {
	keys := a.wideKeys(a.card)
	stages := 2
	if k.sharedBytes(a.attentionShape, keys, 3) <= a.card.SharedBytes {
		stages = 3
	}
	return kernel.Spec{Name: "paged_attention_wide",
		Macros: fmt.Sprintf("%s TILES=%d KEYS=%d STAGES=%d", a.queryMacros(), int(k)/16, keys, stages)}
}

func (k wideAttention) launch(q *queue, spec kernel.Spec, a *attentionLaunch, _ int) {
	q.launch(spec, driver.Grid{k.residentBlocks(a.card, a.attentionShape), 1}, a.step, a.group.work, a.queries,
		a.ropeQueries, a.angles, a.cache, a.tokenLists, a.log2Scale(), a.group.partials, a.out, a.tableAt, a.sinks)
}
