package model

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
	"lathe/internal/quant/packing"
)

// A drafterCheckpoint has the weights of a drafter that reads the target model's hidden states. Such a drafter may
// borrow the target model's embeddings and LM head, or have an LM head that scores only the commonest tokens.
type drafterCheckpoint struct {
	target *Model
	// weights is nil for random weights.
	weights *checkpoint.Weights
	formats *quant.Config
	// width is the drafter's hidden size, and lmHeadSize is the number of tokens that its LM head scores.
	width, lmHeadSize int
	// columns is as in graph.ExpandVocab, or nil if the vocabulary is not reduced.
	columns []int32
}

// has reports whether the checkpoint has a tensor whose name starts with a prefix.
func (c *drafterCheckpoint) has(prefix string) bool {
	hasPrefix := func(name string) bool { return strings.HasPrefix(name, prefix) }
	return c.weights != nil && slices.ContainsFunc(c.weights.Names(), hasPrefix)
}

// embeddings returns the drafter's embedding table. That is the target model's, if it fits and the drafter has none.
func (c *drafterCheckpoint) embeddings(s nn.Scope) *graph.Weight {
	table := c.target.trunk.vocabulary.Table()
	if !c.has("embed_tokens.") && table.Shape[1] == c.width {
		return table
	}
	return s.Param("embed_tokens.weight", graph.ColumnParallel, table.Shape[0], c.width)
}

// lmHead returns the drafter's LM head, by the rule of embeddings.
func (c *drafterCheckpoint) lmHead(s nn.Scope) *graph.Weight {
	shape := []int{c.lmHeadSize, c.width}
	if matrix := c.target.trunk.vocabulary.LMHead(); !c.has("lm_head.") && slices.Equal(matrix.Shape, shape) {
		return matrix
	}
	return s.Param("lm_head.weight", graph.ColumnParallel, shape...)
}

// readColumns sets columns, if the vocabulary is reduced. It inverts the tensor d2t, in which entry i is what must be
// added to i to get the target model's token id. With random weights, the reduced vocabulary is the first tokens.
func (c *drafterCheckpoint) readColumns() error {
	vocab := c.target.Program.Vocab()
	if c.lmHeadSize == vocab {
		return nil
	}
	offsets := make([]int64, c.lmHeadSize)
	if c.weights != nil {
		t, err := c.binder().take("d2t", []int{c.lmHeadSize})
		if err != nil {
			return err
		}
		if t.DType != "I64" {
			return packing.WrongType(t)
		}
		if err := binary.Read(io.NewSectionReader(t, 0, t.Size()), binary.LittleEndian, offsets); err != nil {
			return err
		}
	}
	c.columns = slices.Repeat([]int32{-1}, vocab)
	for i, offset := range offsets {
		if offset < int64(-i) || offset >= int64(vocab-i) {
			return fmt.Errorf("tensor d2t puts token %d outside the vocabulary; %s", i, mismatchRemedy)
		}
		c.columns[i+int(offset)] = int32(i)
	}
	return nil
}

func (c *drafterCheckpoint) binder() *binder {
	drafter := Model{Program: c.target.Program, quantization: c.formats, formats: map[string]bool{}}
	return drafter.binder(c.weights)
}

// bind binds the drafter's own weights, and then gives their names the drafterPrefix. kind names the drafter in errors.
// The checkpoint may have tensors that are not used, if their names start with one of the dispensable prefixes.
func (c *drafterCheckpoint) bind(own []*graph.Weight, kind string, dispensable ...string) error {
	defer func() {
		for _, w := range own {
			w.Name = drafterPrefix + w.Name
		}
	}()
	if c.weights == nil {
		(&graph.Program{Weights: own}).Randomize(arith.BF16)
		return nil
	}
	b := c.binder()
	for _, w := range own {
		if err := b.bind(w); err != nil {
			return err
		}
	}
	// t2d and the verifier's tensors serve only in training.
	dispensable = append(dispensable, "d2t", "t2d", "verifier_")
	return b.checkUsed(kind, func(name string) bool {
		return !slices.ContainsFunc(dispensable, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	})
}
