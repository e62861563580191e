package packing

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/quant"
)

// Package model compares small files from the publishers' tools with transformers. These tests cover what only large
// tensors reach: several bands, eviction, and reads of any range.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

const group = 32

// randomColumns opens a matrix of random GPTQ or AWQ tensors, and returns those too.
func randomColumns(t testing.TB, p quant.Packing, e quant.Element, outputs, inputs int) (*Matrix, map[string][]byte) {
	perWord := 32 / e.Bits()
	shapes := map[string][]int{
		"qweight": {inputs / perWord, outputs},
		"qzeros":  {inputs / group, outputs / perWord},
		"scales":  {inputs / group, outputs},
	}
	if p == quant.AWQ {
		shapes["qweight"] = []int{inputs, outputs / perWord}
	}
	header := map[string]any{}
	tensors := map[string][]byte{}
	var data []byte
	for name, shape := range shapes {
		dtype := "I32"
		stored := make([]byte, shape[0]*shape[1]*4)
		must(rand.NewChaCha8([32]byte{name[1]}).Read(stored))
		if name == "scales" {
			dtype = "F16"
			stored = stored[:len(stored)/2]
			for i := range stored {
				stored[i] &= 0x3f // so that they are finite
			}
		}
		offsets := []int{len(data), len(data) + len(stored)}
		header["m."+name] = map[string]any{"dtype": dtype, "shape": shape, "data_offsets": offsets}
		tensors[name] = stored
		data = append(data, stored...)
	}
	format := quant.Format{Scheme: quant.Integers(e, group, arith.F16, true), Packing: p}
	return must(sourceOf(t, header, data).Open("m.weight", []int{outputs, inputs}, format)), tensors
}

// sourceOf writes a safetensors file and opens it.
func sourceOf(t testing.TB, header map[string]any, data []byte) *Source {
	dir := t.TempDir()
	text := must(json.Marshal(header))
	file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data)
	must(0, os.WriteFile(filepath.Join(dir, checkpoint.WeightsFile), file, 0o600))
	must(0, os.WriteFile(filepath.Join(dir, checkpoint.ConfigFile), []byte("{}"), 0o600))
	source := &Source{Weights: must(must(checkpoint.Open(dir)).Weights())}
	t.Cleanup(func() { source.Weights.Close() })
	return source
}

// wantAnyRange reads a table whole, and then in random ranges from several goroutines.
func wantAnyRange(t *testing.T, name string, rows Rows, want []byte) {
	section := rows.Section(0, len(want)/rows.RowBytes)
	check := func(from, n int) {
		got := make([]byte, n)
		if _, err := section.ReadAt(got, int64(from)); err != nil || !bytes.Equal(got, want[from:][:n]) {
			t.Errorf("the %d bytes of %s from %d on are wrong; the error is %v", n, name, from, err)
		}
	}
	check(0, len(want))
	var readers sync.WaitGroup
	for seed := range uint64(4) {
		readers.Go(func() {
			rng := rand.New(rand.NewPCG(seed, 1))
			for i := range 20 {
				unit := 1 + i%2*3
				from := rng.IntN(len(want)) / unit * unit
				check(from, rng.IntN(min(len(want)-from, 20*rows.RowBytes))/unit*unit+unit)
			}
		})
	}
	readers.Wait()
}

func TestTransposedTensorsCanBeReadInAnyRange(t *testing.T) {
	for _, c := range []struct {
		packing         quant.Packing
		element         quant.Element
		outputs, inputs int
	}{
		{quant.AWQ, quant.UInt4, 2104, 1056},
		{quant.GPTQv2, quant.UInt4, 2104, 1056},
		{quant.GPTQv2, quant.UInt8, (cachedBands+1)*128 + 12, 4128}, // each band has 128 outputs
	} {
		matrix, stored := randomColumns(t, c.packing, c.element, c.outputs, c.inputs)
		bits := c.element.Bits()
		perWord := 32 / bits
		code := func(tensor string, index, position int) byte {
			return byte(word(stored[tensor], 4*index) >> (position * bits) & (1<<bits - 1))
		}
		var codes, scales, zeroPoints []byte
		for n := range c.outputs {
			position := n % perWord
			if c.packing == quant.AWQ {
				position = position/2 + position%2*4
			}
			for k := 0; c.packing == quant.AWQ && k < c.inputs; k += 2 {
				low := code("qweight", (k*c.outputs+n)/8, position)
				high := code("qweight", ((k+1)*c.outputs+n)/8, position)
				codes = append(codes, low|high<<4)
			}
			for k := 0; c.packing != quant.AWQ && k < c.inputs/perWord; k++ {
				codes = append(codes, stored["qweight"][4*(k*c.outputs+n):][:4]...)
			}
			for block := range c.inputs / group {
				scales = append(scales, stored["scales"][2*(block*c.outputs+n):][:2]...)
				zeroPoints = append(zeroPoints, code("qzeros", (block*c.outputs+n)/perWord, position))
			}
		}
		wantAnyRange(t, fmt.Sprint(matrix.Format, "'s codes"), matrix.Codes, codes)
		wantAnyRange(t, fmt.Sprint(matrix.Format, "'s scales"), matrix.Scales.Rows, scales)
		wantAnyRange(t, fmt.Sprint(matrix.Format, "'s zero points"), matrix.ZeroPoints.Rows, zeroPoints)
	}
}

func TestAGatherSpansSeveralBuffers(t *testing.T) {
	const rowBytes, outputs = 1000, 600
	stored := make([]byte, 2*outputs*rowBytes)
	must(rand.NewChaCha8([32]byte{}).Read(stored))
	var want []byte
	for expert := range slices.Chunk(stored, outputs*rowBytes) {
		for half := range 2 {
			for row := half; row < outputs; row += 2 {
				want = append(want, expert[row*rowBytes:][:rowBytes]...)
			}
		}
	}
	o := &opener{outputs: outputs}
	wantAnyRange(t, "the experts", o.gateThenUp(storedRows(bytes.NewReader(stored), rowBytes)), want)
}

// BenchmarkTransposedCodes reads as a back end does. The tensor is larger than the cache of bands.
func BenchmarkTransposedCodes(b *testing.B) {
	const outputs, inputs, rowsPerRead = 20480, 4096, 128
	for _, p := range []quant.Packing{quant.AWQ, quant.GPTQ} {
		matrix, _ := randomColumns(b, p, quant.UInt4, outputs, inputs)
		b.Run(matrix.Format.String(), func(b *testing.B) {
			dst := make([]byte, rowsPerRead*matrix.Codes.RowBytes)
			b.SetBytes(outputs * inputs / 2)
			for b.Loop() {
				for first := 0; first < outputs; first += rowsPerRead {
					must(0, matrix.Codes.Read(dst, first))
				}
			}
		})
	}
}

// The matrix is the second of its tensor, and has two whole bands and part of a third.
func TestAlternateColumnsAreReadAsRows(t *testing.T) {
	const rows, columns, size = 1100, 600, 2
	const matrixBytes = rows * columns * size
	data := make([]byte, 2*matrixBytes)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	source := sourceOf(t, map[string]any{"m": map[string]any{
		"dtype": "BF16", "shape": []int{2, rows, columns}, "data_offsets": []int{0, len(data)}}}, data)
	tensor, _ := source.Weights.Tensor("m")
	for first := range 2 {
		var want []byte
		for column := first; column < columns; column += 2 {
			for row := range rows {
				want = append(want, data[matrixBytes+(row*columns+column)*size:][:size]...)
			}
		}
		got := source.Columns(tensor.Part(matrixBytes, matrixBytes), rows, size, first, 2)
		wantAnyRange(t, fmt.Sprint("from column ", first), got, want)
	}
}
