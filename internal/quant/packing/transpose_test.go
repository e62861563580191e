package packing

import (
	"math/rand/v2"
	"testing"

	"lathe/internal/checkpoint"
)

// transposedExperts returns a tensor of random bytes as Transpose presents it, and the bytes that are stored.
func transposedExperts(t testing.TB, dtype string, size, groups, rows, columns int) (*checkpoint.Tensor, []byte) {
	stored := make([]byte, groups*rows*columns*size)
	must(rand.NewChaCha8([32]byte{}).Read(stored))
	entry := map[string]any{"dtype": dtype, "shape": []int{groups, rows, columns},
		"data_offsets": []int{0, len(stored)}}
	source := sourceOf(t, map[string]any{"experts": entry}, stored)
	tensor, _ := Transpose(source.Weights, []string{"experts"}).Tensor("experts")
	return tensor, stored
}

// Each matrix has several bands, of which the last is partial.
func TestTransposedGroupsCanBeReadInAnyRange(t *testing.T) {
	const groups, rows, columns = 2, 1101, 600
	for dtype, size := range map[string]int{"F8_E4M3": 1, "BF16": 2, "F32": 4} {
		tensor, stored := transposedExperts(t, dtype, size, groups, rows, columns)
		want := make([]byte, len(stored))
		for n := range groups * rows * columns {
			group, row, column := n/columns/rows, n/columns%rows, n%columns
			copy(want[((group*columns+column)*rows+row)*size:], stored[n*size:][:size])
		}
		wantAnyRange(t, dtype, storedRows(tensor, rows*size), want)
	}
}

// BenchmarkTransposedGroups reads experts of the size of Qwen3-VL-30B's gate_up_proj.
func BenchmarkTransposedGroups(b *testing.B) {
	tensor, stored := transposedExperts(b, "BF16", 2, 8, 2048, 1536)
	b.SetBytes(int64(len(stored)))
	for b.Loop() {
		must(tensor.ReadAt(stored, 0))
	}
}
