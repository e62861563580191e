package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"slices"
	"unicode/utf8"
)

// A safetensors file is a little-endian length, a JSON header of that length, then the tensors'
// bytes, which the header must cover exactly once each.
const (
	lengthBytes    = 8
	maxHeaderBytes = 100_000_000 // the format's own limit
)

var dtypeBits = map[string]uint64{
	"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
	"BOOL": 8, "U8": 8, "I8": 8,
	"F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8,
	"U16": 16, "I16": 16, "F16": 16, "BF16": 16,
	"U32": 32, "I32": 32, "F32": 32,
	"U64": 64, "I64": 64, "F64": 64, "C64": 64,
}

// Tensor is a stored tensor: row-major, little-endian. It is readable until its Weights is closed.
type Tensor struct {
	Name  string
	File  string // the shard's name within the checkpoint
	DType string // as safetensors spells it, such as "BF16"
	Shape []int

	file        io.ReaderAt
	start, size int64 // the bytes [start, start+size) of file
}

// Part returns some of the tensor's bytes as a tensor that has no Shape.
func (t *Tensor) Part(offset, size int64) *Tensor {
	return &Tensor{Name: t.Name, File: t.File, DType: t.DType, file: t.file, start: t.start + offset, size: size}
}

// Size returns the tensor's length in bytes.
func (t *Tensor) Size() int64 { return t.size }

// View returns a tensor with the same name and dtype, whose shape and bytes are the given ones.
func (t *Tensor) View(shape []int, data *io.SectionReader) *Tensor {
	return &Tensor{Name: t.Name, File: t.File, DType: t.DType, Shape: shape, file: data, size: data.Size()}
}

// ReadAt reads from the tensor's own bytes, straight from the file. Calls may run concurrently.
func (t *Tensor) ReadAt(p []byte, off int64) (int, error) {
	if off < 0 {
		return 0, fmt.Errorf("tensor %s: negative offset %d", t.Name, off)
	}
	want := int(min(int64(len(p)), max(t.size-off, 0)))
	if want > 0 {
		switch n, err := t.file.ReadAt(p[:want], t.start+off); {
		case n == want:
		case errors.Is(err, io.EOF):
			// Not io.EOF, which a caller would take for the tensor's proper end.
			return n, fmt.Errorf("%s was cut short while tensor %s was being read: %w", t.File, t.Name,
				io.ErrUnexpectedEOF)
		default:
			return n, fmt.Errorf("reading tensor %s: %w", t.Name, err)
		}
	}
	if want < len(p) {
		return want, io.EOF
	}
	return want, nil
}

// readHeader returns the tensors of a safetensors file of the given size, in file order.
func readHeader(file io.ReaderAt, size int64) ([]*Tensor, error) {
	if size < lengthBytes {
		return nil, fmt.Errorf("truncated: it has only %d bytes", size)
	}
	var prefix [lengthBytes]byte
	if _, err := file.ReadAt(prefix[:], 0); err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(prefix[:])
	if length == 0 || length > maxHeaderBytes {
		return nil, fmt.Errorf("not a safetensors file: it begins with %q, which is no header length", prefix)
	}
	dataStart := lengthBytes + int64(length)
	if dataStart > size {
		return nil, fmt.Errorf("truncated: it has %d bytes, and its header alone needs %d", size, dataStart)
	}
	header := make([]byte, length)
	if _, err := io.ReadFull(io.NewSectionReader(file, lengthBytes, int64(length)), header); err != nil {
		return nil, err
	}
	tensors, err := parseHeader(header)
	if err != nil {
		return nil, err
	}

	// Empty tensors share their start with a neighbour, so they sort first.
	slices.SortStableFunc(tensors, func(a, b *Tensor) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.size, b.size))
	})
	var end int64
	for i, t := range tensors {
		if t.start < end {
			return nil, fmt.Errorf("tensor %q overlaps tensor %q", t.Name, tensors[i-1].Name)
		}
		if t.start > end {
			return nil, fmt.Errorf("the %d bytes before tensor %q belong to no tensor", t.start-end, t.Name)
		}
		end += t.size
	}
	if have := size - dataStart; end > have {
		return nil, fmt.Errorf("truncated: it has %d bytes of %d", size, uint64(dataStart)+uint64(end))
	} else if end < have {
		return nil, fmt.Errorf("it has %d bytes after its last tensor", have-end)
	}
	for _, t := range tensors {
		t.file = file
		t.start += dataStart
	}
	return tensors, nil
}

// parseHeader checks each entry on its own. Starts are relative to the end of the header.
func parseHeader(header []byte) ([]*Tensor, error) {
	if header[0] != '{' || !utf8.Valid(header) || !json.Valid(header) {
		return nil, errors.New("its header is not a JSON object in UTF-8")
	}
	// Decoding into a map would let a repeated name hide the first.
	dec := json.NewDecoder(bytes.NewReader(header))
	if _, err := dec.Token(); err != nil {
		return nil, err
	}
	var tensors []*Tensor
	seen := map[string]bool{}
	for dec.More() {
		key, err := dec.Token()
		if err != nil {
			return nil, err
		}
		name := key.(string)
		if seen[name] {
			return nil, fmt.Errorf("its header lists %q twice", name)
		}
		seen[name] = true
		if name == "__metadata__" {
			if dec.Decode(new(map[string]string)) != nil {
				return nil, errors.New("its __metadata__ is not a map of strings")
			}
			continue
		}
		t, err := parseEntry(dec)
		if err != nil {
			return nil, fmt.Errorf("tensor %q %w", name, err)
		}
		t.Name = name
		tensors = append(tensors, t)
	}
	return tensors, nil
}

func parseEntry(dec *json.Decoder) (*Tensor, error) {
	// Pointers, because a null would otherwise decode as 0.
	var e struct {
		DType   string   `json:"dtype"`
		Shape   []*int   `json:"shape"`
		Offsets []*int64 `json:"data_offsets"`
	}
	if dec.Decode(&e) != nil || e.Shape == nil || len(e.Offsets) != 2 ||
		slices.Contains(e.Shape, nil) || slices.Contains(e.Offsets, nil) {
		return nil, errors.New("needs a dtype, a shape and two data_offsets, as whole numbers")
	}
	begin, end := *e.Offsets[0], *e.Offsets[1]
	if begin < 0 || end < begin {
		return nil, fmt.Errorf("has the impossible offsets [%d, %d]", begin, end)
	}
	total, ok := dtypeBits[e.DType]
	if !ok {
		return nil, fmt.Errorf("has the unknown dtype %q", e.DType)
	}
	t := &Tensor{DType: e.DType, Shape: make([]int, len(e.Shape)), start: begin, size: end - begin}
	for i, dim := range e.Shape {
		var carry uint64
		carry, total = bits.Mul64(total, uint64(*dim))
		if *dim < 0 || carry != 0 {
			return nil, fmt.Errorf("has the impossible dimension %d", *dim)
		}
		t.Shape[i] = *dim
	}
	if total%8 != 0 || total/8 != uint64(t.size) {
		return nil, fmt.Errorf("is stored in %d bytes, which does not fit %s %v", t.size, t.DType, t.Shape)
	}
	return t, nil
}
