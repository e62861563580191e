package model

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant/packing"
)

// An eagle is an EAGLE-3 drafter. It drafts as an MTP head does, with three differences. Its first hidden state is a
// projection of several of the target model's. Its first layer attends from the embedding and the hidden state side by
// side. Its LM head may score only the commonest tokens.
type eagle struct {
	*eagleConfig
	target *Model
	// tensors has the names in the drafter's checkpoint. It is nil for random weights.
	tensors []string
	// columns is as in graph.ExpandVocab, or nil if the vocabulary is not reduced.
	columns []int32
}

// addEAGLE3 records an EAGLE-3 drafter into the program, and binds its weights.
func (m *Model) addEAGLE3(d SeparateDrafter) error {
	c, err := readEAGLE3(d.Config, m)
	if err != nil {
		return inConfigFile(err)
	}
	e := &eagle{eagleConfig: c, target: m}
	if d.Weights != nil {
		e.tensors = d.Weights.Names()
	}
	if c.DraftVocab < c.layers.Vocab {
		if e.columns, err = e.readColumns(d.Weights); err != nil {
			return err
		}
	}
	intake, err := e.intake()
	if err != nil {
		return err
	}
	known := len(m.Program.Weights)
	m.Program.RecordMTP(intake, e.forward)
	own := m.Program.Weights[known:]
	if err := e.bind(own, d.Weights); err != nil {
		return err
	}
	for _, w := range own {
		w.Name = drafterPrefix + w.Name
	}
	return checkCacheGroups(m.Program)
}

// has reports whether the checkpoint has a tensor whose name starts with a prefix.
func (e *eagle) has(prefix string) bool {
	return slices.ContainsFunc(e.tensors, func(name string) bool { return strings.HasPrefix(name, prefix) })
}

// intake returns a function that records the drafter's first hidden state for every row.
func (e *eagle) intake() (func() *graph.Value, error) {
	if e.AuxLayers == nil {
		targetOps := e.target.Program.Ops
		return func() *graph.Value { return e.target.Program.AllRows(targetOps, graph.LMHeadInput(targetOps)) }, nil
	}
	auxStates, err := e.target.auxHiddenStates(e.AuxLayers)
	return func() *graph.Value {
		s := nn.Scope{Program: e.target.Program}
		norm := nn.Norm{Eps: e.layers.Eps}
		x := concat(s, auxStates()) // [tokens, aux layers, target hidden]
		if e.NormBeforeFC {
			x = norm.Of(s.In("input_norm"), x)
		}
		if e.NormEachAux {
			x = norm.Parts(s.In("fc_norm"), x, e.TargetHidden)
		}
		return nn.Linear(s.In("fc"), x, e.layers.Hidden, graph.Replicated, false)
	}, err
}

// forward is as in mtpHead.
func (e *eagle) forward(hidden *graph.Value) (logits, next *graph.Value) {
	s := nn.Scope{Program: e.target.Program}
	norm := nn.Norm{Eps: e.layers.Eps}
	x := e.firstLayer(s, hidden)
	for i := 1; i < e.layers.Layers; i++ {
		_, mlp := e.layers.mlp(i)
		x = decoderLayer(s.In("layers."+strconv.Itoa(i)), x, norm, "self_attn", e.layers.attention(i), mlp)
	}
	next = s.GatherOutputRows(x)
	normed := norm.Of(s.In("norm"), next)
	if e.NormOutput {
		next = normed
	}
	logits = s.Linear(normed, e.lmHead(s), nil)
	if e.columns != nil {
		logits = s.ExpandVocab(logits, e.columns)
	}
	return s.Scale(logits, float32(*e.LogitScale)), next
}

func (e *eagle) firstLayer(root nn.Scope, hidden *graph.Value) *graph.Value {
	s := root.In("layers.0")
	if e.has("midlayer.") {
		s = root.In("midlayer")
	}
	norm := nn.Norm{Eps: e.layers.Eps}
	// The drafter was trained on tokens alone, and without any scale that the target model puts on its embeddings.
	embedding := norm.Of(s.In("input_layernorm"), s.EmbedTokens(e.embeddings(root)))
	normed := norm.Of(s.In("hidden_norm"), hidden)
	residual := hidden
	if *e.NormBeforeResidual {
		residual = normed
	}
	attention := e.layers.attention(0)
	attention.OutWidth = hidden.Width
	x := s.Add(residual, attention.Forward(s.In("self_attn"), s.Concat(embedding, normed, 1)))
	_, mlp := e.layers.mlp(0)
	return s.Add(x, mlp.Forward(s.In("mlp"), norm.Of(s.In("post_attention_layernorm"), x)))
}

// embeddings returns the drafter's embedding table. That is the target model's, if it fits and the drafter has none.
func (e *eagle) embeddings(s nn.Scope) *graph.Weight {
	if table := e.target.trunk.vocabulary.Table(); !e.has("embed_tokens.") && table.Shape[1] == e.layers.Hidden {
		return table
	}
	return s.Param("embed_tokens.weight", graph.ColumnParallel, e.layers.Vocab, e.layers.Hidden)
}

// lmHead returns the drafter's LM head, by the rule of embeddings.
func (e *eagle) lmHead(s nn.Scope) *graph.Weight {
	shape := []int{e.DraftVocab, e.layers.Hidden}
	if matrix := e.target.trunk.vocabulary.LMHead(); !e.has("lm_head.") && slices.Equal(matrix.Shape, shape) {
		return matrix
	}
	return s.Param("lm_head.weight", graph.ColumnParallel, shape...)
}

// readColumns inverts the tensor d2t, in which entry i is what must be added to i to get the target model's token id.
// With random weights, the reduced vocabulary is the first tokens.
func (e *eagle) readColumns(weights *checkpoint.Weights) ([]int32, error) {
	offsets := make([]int64, e.DraftVocab)
	if weights != nil {
		t, err := e.binder(weights).take("d2t", []int{e.DraftVocab})
		if err != nil {
			return nil, err
		}
		if t.DType != "I64" {
			return nil, packing.WrongType(t)
		}
		if err := binary.Read(io.NewSectionReader(t, 0, t.Size()), binary.LittleEndian, offsets); err != nil {
			return nil, err
		}
	}
	columns := slices.Repeat([]int32{-1}, e.layers.Vocab)
	for i, offset := range offsets {
		if offset < int64(-i) || offset >= int64(len(columns)-i) {
			return nil, fmt.Errorf("tensor d2t puts token %d outside the vocabulary; %s", i, mismatchRemedy)
		}
		columns[i+int(offset)] = int32(i)
	}
	return columns, nil
}

func (e *eagle) binder(weights *checkpoint.Weights) *binder {
	drafter := Model{Program: e.target.Program, quantization: e.quantization, formats: map[string]bool{}}
	return drafter.binder(weights)
}

// bind binds the drafter's own weights to its checkpoint, or to random numbers if that is nil.
func (e *eagle) bind(own []*graph.Weight, weights *checkpoint.Weights) error {
	if weights == nil {
		(&graph.Program{Weights: own}).Randomize(arith.BF16)
		return nil
	}
	b := e.binder(weights)
	for _, w := range own {
		if err := b.bind(w); err != nil {
			return err
		}
	}
	// t2d and the verifier's tensors serve only in training. Some tools save fc and input_norm even if they are unused.
	dispensable := []string{"d2t", "t2d", "verifier_", "fc.weight", "input_norm."}
	return b.checkUsed("EAGLE-3", func(name string) bool {
		return !slices.ContainsFunc(dispensable, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	})
}
