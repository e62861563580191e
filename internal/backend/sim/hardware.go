package sim

import (
	"cmp"
	"maps"
	"math"
	"slices"
)

// Hardware describes a GPU by its maker's figures. What kernels reach on it is in Kernels.
type Hardware struct {
	Name   string
	Memory int // in bytes
	// Bandwidth is the memory's nominal rate, and Bus is what copies to the host reach. Both are in bytes a second.
	Bandwidth, Bus float64
	// Teraflops is the tensor cores' peak for dense BF16. SyncTeraflops is what they reach with mma.sync, the
	// instruction of Lathe's kernels that run on every card.
	Teraflops, SyncTeraflops float64
	// Capability, SMs and SharedBytes are as the driver reports them. SharedBytes is the most for one block.
	Capability, SMs, SharedBytes int

	// timedAs is the key in GPUs of the card whose published kernel times stand for this card's.
	timedAs string
}

const (
	pcie4 = 20e9
	pcie5 = 40e9
	// hopperSyncShare is the share of Hopper's peak that mma.sync reaches, by arXiv 2501.12084.
	hopperSyncShare = 0.63
)

// GPUs is keyed by the names that flags use. The B200's SyncTeraflops is from gau-nernst/learn-cuda. The A100, L40S and
// RTX PRO 6000 have no faster instruction than mma.sync, so theirs is the rate of the open engines' dense matmuls.
var GPUs = map[string]Hardware{
	"a100": {Name: "A100 SXM 80GB", Memory: 81920 << 20, Bandwidth: 2.039e12, Bus: pcie4, Teraflops: 312,
		SyncTeraflops: 235, Capability: 80, SMs: 108, SharedBytes: 163 << 10, timedAs: "a100"},
	"l40s": {Name: "L40S", Memory: 46068 << 20, Bandwidth: 0.864e12, Bus: pcie4, Teraflops: 362,
		SyncTeraflops: 235, Capability: 89, SMs: 142, SharedBytes: 99 << 10, timedAs: "l40s"},
	"h100": {Name: "H100 SXM", Memory: 81559 << 20, Bandwidth: 3.35e12, Bus: pcie5, Teraflops: 989,
		SyncTeraflops: hopperSyncShare * 989, Capability: 90, SMs: 132, SharedBytes: 227 << 10, timedAs: "h100"},
	"h200": {Name: "H200", Memory: 143771 << 20, Bandwidth: 4.8e12, Bus: pcie5, Teraflops: 989,
		SyncTeraflops: hopperSyncShare * 989, Capability: 90, SMs: 132, SharedBytes: 227 << 10, timedAs: "h200"},
	"h20": {Name: "H20", Memory: 97871 << 20, Bandwidth: 4e12, Bus: pcie5, Teraflops: 148,
		SyncTeraflops: hopperSyncShare * 148, Capability: 90, SMs: 78, SharedBytes: 227 << 10, timedAs: "h200"},
	"b200": {Name: "B200", Memory: 183359 << 20, Bandwidth: 7.7e12, Bus: pcie5, Teraflops: 2250,
		SyncTeraflops: 409, Capability: 100, SMs: 148, SharedBytes: 227 << 10, timedAs: "b200"},
	"rtx-pro-6000": {Name: "RTX PRO 6000", Memory: 97887 << 20, Bandwidth: 1.6e12, Bus: pcie5, Teraflops: 500,
		SyncTeraflops: 381, Capability: 120, SMs: 188, SharedBytes: 99 << 10, timedAs: "rtx-pro-6000"},
}

// Complete fills in a card of which only the driver's figures are known: Name, Memory, Bandwidth, Capability and SMs.
// The rest comes from the most similar of GPUs, with the tensor cores' rates in proportion to the SMs.
func (h Hardware) Complete() Hardware {
	distance := func(other Hardware) float64 {
		generation := math.Abs(float64(other.Capability - h.Capability))
		size := math.Abs(math.Log(float64(other.SMs) / float64(h.SMs)))
		speed := math.Abs(math.Log(other.Bandwidth / h.Bandwidth))
		return 100*generation + size + speed
	}
	similar := slices.MinFunc(slices.Collect(maps.Values(GPUs)), func(a, b Hardware) int {
		return cmp.Or(cmp.Compare(distance(a), distance(b)), cmp.Compare(a.Name, b.Name))
	})
	smRatio := float64(h.SMs) / float64(similar.SMs)
	h.Teraflops = smRatio * similar.Teraflops
	h.SyncTeraflops = smRatio * similar.SyncTeraflops
	h.Bus = similar.Bus
	h.SharedBytes = similar.SharedBytes
	h.timedAs = similar.timedAs
	return h
}

// AsFastAs reports whether two descriptions are of the same chip at about the same speed. The bandwidth that a driver
// reports can differ from the data sheet's by a few percent.
func (h Hardware) AsFastAs(other Hardware) bool {
	sameChip := h.Capability == other.Capability && h.SMs == other.SMs
	return sameChip && math.Abs(h.Bandwidth/other.Bandwidth-1) < 0.1
}
