package cuda

import (
	"fmt"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// wgmmaAttention is paged_attention_sm90.cu, with tiles of the given number of queries: 64 in MLA, and otherwise 128.
type wgmmaAttention int

func (wgmmaAttention) family() string    { return "wgmma attention" }
func (k wgmmaAttention) String() string  { return fmt.Sprintf("wgmma %d-query tiles", int(k)) }
func (k wgmmaAttention) tileHeight() int { return int(k) }
func (k wgmmaAttention) cost() float64   { return 1 / float64(k) }

func (wgmmaAttention) residentBlocks(card *driver.Device, _ attentionShape) int { return card.SMs }

// panelColumns is the width of a swizzled panel of BF16, as in swizzle.cuh.
const panelColumns = 64

// wgmmaColumns returns the columns of the values that each of the two consumer warpgroups sums.
func (s attentionShape) wgmmaColumns() int {
	if s.Latent {
		return s.ValueDim / 2
	}
	return s.ValueDim
}

// suitsWGMMA reports whether paged_attention_sm90.cu can prefill a shape on a card. The kernel cannot merge a sparse
// row, and a sparse tile with few heads would be mostly padding anyway.
func (s attentionShape) suitsWGMMA(card *driver.Device) bool {
	inPanels := s.HeadDim%panelColumns == 0 && s.queryDim%panelColumns == 0 && s.ValueDim%panelColumns == 0 &&
		s.wgmmaColumns()%panelColumns == 0
	sparseFits := !s.Sparse || s.Latent && s.keepsRowsWhole(prefillTiles)
	return card.Capability == hopper && inPanels && sparseFits && s.wgmmaColumns() <= 256 && s.HeadDim <= 576 &&
		s.wideKeys(card) == 64
}

func (k wgmmaAttention) supports(card *driver.Device, a *attentionLaunch, _ int) bool {
	return a.list == prefillTiles && a.Latent == (k == 64) && a.suitsWGMMA(card)
}

// wgmmaScratchBytes returns the memory in which the kernel keeps the sums that its registers cannot hold.
func (s attentionShape) wgmmaScratchBytes(card *driver.Device) int {
	if !s.suitsWGMMA(card) || s.wgmmaColumns() <= 128 {
		return 0
	}
	return card.SMs * 2 * 64 * s.wgmmaColumns() * 4
}

func (k wgmmaAttention) kernel(a *attentionLaunch) kernel.Spec {
	otherBytes := 2 << 10
	if a.Latent {
		otherBytes += 8 << 10
	}
	rowBytes := 2 * a.HeadDim
	buffers := min((a.card.SharedBytes-otherBytes-int(k)*rowBytes)/(64*rowBytes), 8)
	return kernel.Spec{Name: "paged_attention_sm90",
		Macros: fmt.Sprintf("%s BUFFERS=%d", a.queryMacros(), buffers)}
}

func (wgmmaAttention) launch(q *queue, spec kernel.Spec, a *attentionLaunch, _ int) {
	q.launch(spec, driver.Grid{a.card.SMs, 1}, a.step, a.group.work, a.queries, a.ropeQueries, a.angles, a.cache,
		a.tokenLists, a.log2Scale(), a.group.partials, a.out, a.tableAt, a.group.wgmmaScratch, a.sinks)
}
