package fingerprint

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

type countingReader struct {
	io.ReaderAt
	bytes atomic.Int64
}

func (r *countingReader) ReadAt(p []byte, offset int64) (int, error) {
	r.bytes.Add(int64(len(p)))
	return r.ReaderAt.ReadAt(p, offset)
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // it never fails
	return data
}

func matrixOf(data []byte, columns int) *graph.Weight {
	return &graph.Weight{Shape: []int{len(data) / 2 / columns, columns}, DType: arith.BF16, Data: bytes.NewReader(data)}
}

// hashAfter hashes a matmul by w, after a back end has done some reads.
func hashAfter(t testing.TB, w *graph.Weight, read func()) [32]byte {
	var weights Weights
	weights.Watch(w)
	read()
	hash, err := weights.Hash([]graph.Op{&graph.Linear{Matrix: w}})
	if err != nil {
		t.Fatal(err)
	}
	return hash
}

func TestReadsDoNotChangeTheHash(t *testing.T) {
	data := randomBytes(100 * 24)
	want := hashAfter(t, matrixOf(data, 12), func() {})
	for trial := range 200 {
		w := matrixOf(data, 12)
		got := hashAfter(t, w, func() {
			var readers sync.WaitGroup
			for range trial {
				readers.Go(func() {
					offset := rand.Int64N(int64(len(data)))
					_, _ = w.Data.ReadAt(make([]byte, rand.IntN(200)), offset) // some reads pass the end
				})
			}
			readers.Wait()
		})
		if got != want {
			t.Fatalf("%d reads change the hash", trial)
		}
	}
}

func TestALoadedWeightIsNotReadAgain(t *testing.T) {
	w := &graph.Weight{Shape: []int{2, 8, 64}}
	w.SetScheme(quant.Scheme{Element: quant.UInt4, Block: quant.Block{Outputs: 1, Inputs: 32}, ScaleType: arith.BF16,
		BlockZeroPoints: true, Global: quant.GlobalDivisor})
	source := &countingReader{ReaderAt: bytes.NewReader(randomBytes(w.Bytes()))}
	for _, stored := range append(w.Companions(), w) {
		stored.Data = source
	}
	hashAfter(t, w, func() {
		for row := 15; row >= 0; row-- {
			_, err := w.ReadScales(row, 1)
			if err := errors.Join(err, w.Read(make([]byte, w.RowBytes()), row*w.RowBytes())); err != nil {
				t.Fatal(err)
			}
		}
	})
	if got := source.bytes.Load(); got != int64(w.TotalBytes()) || len(w.Companions()) != 3 {
		t.Errorf("%d bytes were read of %d", got, w.TotalBytes())
	}
}

func TestEveryByteAndTheOrderOfRowsCount(t *testing.T) {
	data := randomBytes(4 * 24)
	seen := map[[32]byte]bool{hashAfter(t, matrixOf(data, 12), func() {}): true}
	for i := range data {
		changed := bytes.Clone(data)
		changed[i] ^= 1
		seen[hashAfter(t, matrixOf(changed, 12), func() {})] = true
	}
	rotated := append(bytes.Clone(data[24:]), data[:24]...)
	seen[hashAfter(t, matrixOf(rotated, 12), func() {})] = true
	if len(seen) != len(data)+2 {
		t.Errorf("%d different weights have %d hashes", len(data)+2, len(seen))
	}
}

func TestAWeightThatCannotBeReadHasNoHash(t *testing.T) {
	w := matrixOf(randomBytes(48), 12)
	w.Shape[0]++
	var weights Weights
	weights.Watch(w)
	if _, err := weights.Hash([]graph.Op{&graph.Linear{Matrix: w}}); !errors.Is(err, io.EOF) {
		t.Errorf("the error is %v", err)
	}
}

// BenchmarkRead gives one core's rate for reading a weight from memory in the CPU back end's pieces, with and without
// hashing it.
func BenchmarkRead(b *testing.B) {
	const piece = 256 << 10
	data := randomBytes(256 << 20)
	buffer := make([]byte, piece)
	for _, name := range []string{"plain", "hashed"} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				w := matrixOf(data, 2048)
				if name == "hashed" {
					new(Weights).Watch(w)
				}
				for at := 0; at < len(data); at += piece {
					if err := w.Read(buffer, at); err != nil {
						b.Fatal(err)
					}
				}
			}
		})
	}
}
