package sim

import (
	"testing"

	"lathe/internal/backend"
)

// These are the times of one layer of GLM-5.3-Flash's attention on an H100, which has 64 heads of 512.
func TestSparseAttentionTakesAboutItsTimeOnAnH100(t *testing.T) {
	layer := group{groupKey: groupKey{kind: backend.SparseAttentionKernel, maxKeys: 2048}}
	layer.launches = 1
	layer.tokenState = 512
	layer.pairFlops = 4 * 64 * 512
	m := Model{Kernels: EstimatedKernels(GPUs["h100"], 1), Target: Pass{groups: []group{layer}}}
	decodes := make([]SeqLoad, 64)
	for i := range decodes {
		decodes[i] = SeqLoad{Computed: 1023, Rows: 1}
	}
	for measured, seqs := range map[float64][]SeqLoad{112e-6: decodes, 2179e-6: {{Rows: 4096}}} {
		if got := m.passSeconds(&m.Target, Load{Seqs: seqs}); got < measured/1.3 || got > 1.3*measured {
			t.Errorf("a step that took %v s is simulated in %.3g s", measured, got)
		}
	}
}
