package packing

import (
	"encoding/binary"
	"strings"

	"lathe/internal/quant"
)

// This file opens GPTQ and AWQ, whose tensors have a column for each output.

// awqNibble has the position in a word of each of its eight outputs.
var awqNibble = [8]int{0, 4, 1, 5, 2, 6, 3, 7}

func word(b []byte, at int) uint32 { return binary.LittleEndian.Uint32(b[at:]) }

func (o *opener) openColumns() error {
	bits := o.Format.Element.Bits()
	if len(o.groups) > 0 || o.inputs*bits%32 != 0 {
		return WrongType(o.codes)
	}
	rowBytes := o.Format.RowBytes(o.inputs)
	shape := []int{o.words(o.inputs), o.outputs}
	o.Codes = o.bands.transposed(o.codes, shape[0], 32, rowBytes, transposeWords)
	if o.Format.Packing == quant.AWQ {
		shape = []int{o.inputs, o.words(o.outputs)}
		o.Codes = o.bands.transposed(o.codes, shape[0], bits, rowBytes, transposeAWQ)
	}
	if err := o.take(o.codes, shape...); err != nil {
		return err
	}
	module := strings.TrimSuffix(o.weight, "weight")
	if err := o.openColumnScales(module + "scales"); err != nil {
		return err
	}
	if err := o.openColumnZeroPoints(module + "qzeros"); err != nil {
		return err
	}
	return o.checkGroupIndex(module + "g_idx")
}

func (o *opener) openColumnScales(name string) error {
	t, err := o.need("scales", name)
	if err != nil {
		return err
	}
	dtype, err := scaleDType(t, floatDTypes...)
	if err != nil {
		return err
	}
	o.Format.ScaleType = dtype
	size := dtype.Size()
	blocks := o.gridColumns()
	scales := o.bands.transposed(t, blocks, 8*size, blocks*size, func(dst []byte, b band, first, count int) {
		for output := range count {
			for block := range b.rows {
				copy(dst[(output*b.rows+block)*size:][:size], b.data[block*b.stride+(first+output)*size:])
			}
		}
	})
	o.Scales = Grid{scales.then(checkScales(t, dtype)), 1, o.outputs}
	return o.take(t, blocks, o.outputs)
}

func (o *opener) openColumnZeroPoints(name string) error {
	t, err := o.need("zero points", name)
	if err != nil {
		return err
	}
	if t.DType != "I32" {
		return WrongType(t)
	}
	bits := o.Format.Element.Bits()
	blocks := o.gridColumns()
	if err := o.take(t, blocks, o.words(o.outputs)); err != nil {
		return err
	}
	ones := uint32(0xffffffff / (1<<bits - 1)) // a word in which every code is one
	if !o.Format.BlockZeroPoints {
		// Some tools label a symmetric checkpoint with the wrong version, so either form of the middle code passes.
		middle := ones << (bits - 1)
		o.checks = append(o.checks, checkAll(t, notSymmetric, func(chunk []byte, _ int) bool {
			for at := 0; at < len(chunk); at += 4 {
				if stored := word(chunk, at); stored != middle && stored != middle-ones {
					return false
				}
			}
			return true
		}))
		return nil
	}

	// GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from its neighbour.
	var subtracted uint32
	if o.Format.Packing == quant.GPTQ {
		subtracted = ones
	}
	perWord := 32 / bits
	zeroPoints := o.bands.transposed(t, blocks, bits, blocks, func(dst []byte, b band, first, count int) {
		for i := range count {
			output := first + i
			position := output % perWord
			if o.Format.Packing == quant.AWQ {
				position = awqNibble[position]
			}
			for block := range b.rows {
				restored := word(b.data, block*b.stride+output/perWord*4) + subtracted
				dst[i*b.rows+block] = byte(restored >> (position * bits) & (1<<bits - 1))
			}
		}
	})
	o.ZeroPoints = Grid{zeroPoints, 1, o.outputs}
	return nil
}

// transposeWords unpacks GPTQ's codes. Each word has consecutive inputs of one output, the first in its low bits.
func transposeWords(dst []byte, b band, first, count int) {
	const tile = 8 // the outputs whose rows are written together, so that each cache line is used well
	rowBytes := 4 * b.rows
	for start := 0; start < count; start += tile {
		outputs := min(tile, count-start)
		for row := range b.rows {
			src := b.data[row*b.stride+4*(first+start):][:4*outputs]
			for i := range outputs {
				binary.LittleEndian.PutUint32(dst[(start+i)*rowBytes+4*row:], word(src, 4*i))
			}
		}
	}
}

// transposeAWQ unpacks AWQ's codes, in tiles of eight inputs by eight outputs.
func transposeAWQ(dst []byte, b band, first, count int) {
	if count == 1 {
		gatherAWQ(dst, b, first)
		return
	}
	rowBytes := b.rows / 2
	for start := first &^ 7; start < first+count; start += 8 {
		from := max(start, first)
		to := min(start+8, first+count)
		for input := 0; input < b.rows; input += 8 {
			var tile [8]uint32
			for i := range tile {
				tile[i] = word(b.data, (input+i)*b.stride+start/2)
			}
			transposeNibbles(&tile)
			for output := from; output < to; output++ {
				binary.LittleEndian.PutUint32(dst[(output-first)*rowBytes+input/2:], tile[awqNibble[output&7]&7])
			}
		}
	}
}

// gatherAWQ unpacks the codes of a single output.
func gatherAWQ(dst []byte, b band, output int) {
	nibble := awqNibble[output%8]
	at := output/8*4 + nibble/2
	shift := nibble & 1 * 4
	for i := range b.rows / 2 {
		dst[i] = b.data[at]>>shift&15 | b.data[at+b.stride]>>shift<<4
		at += 2 * b.stride
	}
}

// transposeNibbles exchanges nibble j of word i with nibble i of word j. It swaps ever smaller squares.
func transposeNibbles(t *[8]uint32) {
	swap := func(a, b *uint32, shift uint, mask uint32) {
		difference := (*a>>shift ^ *b) & mask
		*a ^= difference << shift
		*b ^= difference
	}
	for i := range 4 {
		swap(&t[i], &t[i+4], 16, 0x0000ffff)
	}
	for i := 0; i < 8; i += 4 {
		swap(&t[i], &t[i+2], 8, 0x00ff00ff)
		swap(&t[i+1], &t[i+3], 8, 0x00ff00ff)
		swap(&t[i], &t[i+1], 4, 0x0f0f0f0f)
		swap(&t[i+2], &t[i+3], 4, 0x0f0f0f0f)
	}
}
