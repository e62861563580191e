package model

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/quant/packing"
)

const mismatchRemedy = packing.MismatchRemedy

// A binder matches a program's weights to a checkpoint's tensors.
type binder struct {
	*checkpoint.Weights
	nesting      nesting
	source       *packing.Source
	quantization *quant.Config
	formats      map[string]bool // the Model's
	quantizable  map[*graph.Weight]bool
	used         map[string]bool // by tensor name
}

func (m *Model) binder(weights *checkpoint.Weights) *binder {
	if m.rearrange != nil {
		weights = m.rearrange(weights)
	}
	return &binder{
		Weights:      weights,
		nesting:      nestingOf(weights.Names()),
		quantization: cmp.Or(m.quantization, quant.DefaultConfig()),
		source:       &packing.Source{Weights: weights},
		formats:      m.formats,
		quantizable:  quantizable(m.Program),
		used:         map[string]bool{},
	}
}

// Bind points each weight at its tensors, after checking every name, shape and dtype. A tensor that the model would not
// use is also an error, because it implies a computation that Lathe would omit. Bind may replace m.Program.
func (m *Model) Bind(weights *checkpoint.Weights) error {
	if err := m.untieIfNeeded(weights); err != nil {
		return err
	}
	clear(m.formats)
	m.ActivationScales = slices.ContainsFunc(weights.Names(), isActivationScale)
	b := m.binder(weights)
	for _, w := range m.Program.Weights {
		if err := b.bind(w); err != nil {
			return err
		}
	}
	for _, op := range m.Program.Ops {
		if op, ok := op.(*graph.NGram); ok {
			if err := b.bindHashes(op); err != nil {
				return err
			}
		}
	}
	return b.checkUsed(m.Type, func(name string) bool {
		isUnder := func(prefix string) bool { return strings.HasPrefix(unnested(name), prefix) }
		return !slices.ContainsFunc(m.skippedPrefixes, isUnder)
	})
}

// checkUsed returns an error if the checkpoint has a wanted tensor that no weight is bound to.
func (b *binder) checkUsed(modelType string, wanted func(name string) bool) error {
	for _, name := range b.Names() {
		if !b.used[name] && wanted(name) && !b.isDispensable(name) {
			return fmt.Errorf("tensor %q has no place in the %s model that config.json describes; %s",
				name, modelType, mismatchRemedy)
		}
	}
	return nil
}

// isDispensable reports whether a tensor has no effect on the model's exact results.
func (b *binder) isDispensable(name string) bool {
	// Old releases saved the RoPE frequencies, which Lathe computes from the config.
	return strings.HasSuffix(name, "_emb.inv_freq") ||
		isActivationScale(name) || isAttentionScale(name) || b.isPlaceholderBias(name)
}

// onDisk returns the checkpoint's name for a tensor. It is the inverse of unnested.
func (b *binder) onDisk(name string) string { return b.nesting.apply(name) }

func (b *binder) lacks(name string) error {
	return fmt.Errorf("the checkpoint lacks tensor %s; %s", b.onDisk(name), mismatchRemedy)
}

// take finds a tensor, checks its shape, and marks it as used.
func (b *binder) take(name string, shape []int) (*checkpoint.Tensor, error) {
	t, ok := b.Tensor(b.onDisk(name))
	switch {
	case !ok:
		return nil, b.lacks(name)
	case !packing.SameShape(t.Shape, shape):
		return nil, fmt.Errorf("tensor %s in %s has shape %v, but config.json implies %v; %s",
			t.Name, t.File, t.Shape, shape, mismatchRemedy)
	}
	b.used[t.Name] = true
	return t, nil
}

// takeFloats is take for a floating-point tensor, and also returns its dtype.
func (b *binder) takeFloats(name string, shape []int) (*checkpoint.Tensor, arith.DType, error) {
	t, err := b.take(name, shape)
	if err != nil {
		return nil, 0, err
	}
	i := slices.IndexFunc(arith.FloatDTypes[:], func(f arith.DType) bool { return f.String() == t.DType })
	if i < 0 {
		return nil, 0, packing.WrongType(t)
	}
	return t, arith.FloatDTypes[i], nil
}

// layouts returns the ways in which a checkpoint may hold a weight. There is always at least one.
func layouts(w *graph.Weight) [][]graph.Piece {
	switch {
	case w.Layouts != nil:
		return w.Layouts
	case w.Alias != "":
		return [][]graph.Piece{{graph.Whole(w.Name, w.Shape...)}, {graph.Whole(w.Alias, w.Shape...)}}
	}
	return [][]graph.Piece{{graph.Whole(w.Name, w.Shape...)}}
}

// bind binds a weight to the first of its layouts that the checkpoint has.
func (b *binder) bind(w *graph.Weight) error {
	present := slices.DeleteFunc(slices.Clone(layouts(w)), func(pieces []graph.Piece) bool {
		_, ok := b.source.Find(b.onDisk(pieces[0].Tensor))
		return !ok
	})
	if len(present) == 0 {
		present = layouts(w) // so that bindPieces names the missing tensor
	}
	if w.Alias != "" {
		b.used[b.onDisk(w.Alias)] = true // if the checkpoint has both tensors, Bind has found them equal
	}
	first, ok := b.source.Find(b.onDisk(present[0][0].Tensor))
	switch {
	case !ok || w.Host || !packing.HoldsCodes(first):
		return b.bindPieces(w, present[0])
	case !b.quantizable[w], present[0][0].ByInput && !strings.HasSuffix(first.Name, "_blocks"):
		return packing.WrongType(first)
	}
	return b.bindQuantized(w, present[0])
}

// bindPieces binds an unquantized weight, or an n-gram table.
func (b *binder) bindPieces(w *graph.Weight, pieces []graph.Piece) error {
	data := &pieceReader{}
	for i, p := range pieces {
		shape := p.Shape
		if p.ByInput {
			shape = []int{p.Shape[0], p.Shape[2], p.Shape[1]}
		}
		t, dtype, err := b.takeFloats(p.Tensor, shape)
		switch {
		case err != nil:
			return err
		case i > 0 && dtype != w.DType:
			return fmt.Errorf("tensor %s in %s has type %s, but %s has %v; they must have the same type",
				t.Name, t.File, t.DType, b.onDisk(pieces[0].Tensor), w.DType)
		}
		w.DType = dtype
		if p.ByInput {
			data.append(b.byInput(t, p, dtype.Size()))
		} else {
			data.add(t, p, dtype.Size(), w.Transposed)
		}
	}
	w.Data = data
	w.Random = nil
	w.SetDType(w.DType)
	if w.DType == arith.FP8 {
		return b.bindTableScale(w)
	}
	return nil
}

// byInput returns the rows of an unquantized piece that has ByInput set. Its elements have the given size in bytes.
func (b *binder) byInput(t *checkpoint.Tensor, p graph.Piece, size int) *io.SectionReader {
	outputs, inputs := p.Shape[1], p.Shape[2]
	expertBytes := int64(outputs * inputs * size)
	expert := t.Part(int64(p.First/outputs)*expertBytes, expertBytes)
	projection := p.First % outputs / p.Rows
	return b.source.Columns(expert, inputs, size, projection, outputs/p.Rows).Section(0, p.Rows)
}

// bindHashes reads the parameters of the hash that maps an n-gram to rows of its table.
func (b *binder) bindHashes(op *graph.NGram) error {
	for _, list := range []*graph.Integers{op.Multipliers, op.Sizes, op.Offsets} {
		t, err := b.take(list.Name, []int{len(list.Values)})
		if err != nil {
			return err
		}
		if t.DType != "I64" {
			return packing.WrongType(t)
		}
		if err := binary.Read(io.NewSectionReader(t, 0, t.Size()), binary.LittleEndian, list.Values); err != nil {
			return err
		}
	}
	for head, size := range op.Sizes.Values {
		if offset := op.Offsets.Values[head]; size < 1 || offset < 0 || size > int64(op.Table.Shape[0])-offset {
			return fmt.Errorf("tensors %s and %s put head %d outside the n-gram table; %s",
				b.onDisk(op.Sizes.Name), b.onDisk(op.Offsets.Name), head, mismatchRemedy)
		}
	}
	return nil
}
