package model

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// An mtpHead is a multi-token prediction (MTP) head. From the target model's hidden state for one token and the
// embedding of the next token, it predicts the token after that.
type mtpHead struct {
	// prefix starts the names of the MTP head's tensors.
	prefix string
	// targetHidden records the target model's hidden state for every row.
	targetHidden func() *graph.Value
	// forward records the MTP head. It returns the logits of the output rows, and the hidden state for the next draft.
	forward func(hidden *graph.Value) (logits, next *graph.Value)
	// reusesSelection is as in graph.Program.ReuseFirstSelection.
	reusesSelection bool
}

// ErrNoMTP says that the architecture or the checkpoint has no MTP head.
var ErrNoMTP = errors.New("the checkpoint has no MTP head")

// HasMTP reports whether the architecture has an MTP head and, unless weights is nil, the checkpoint holds it.
func (m *Model) HasMTP(weights *checkpoint.Weights) bool {
	inHead := func(name string) bool { return strings.HasPrefix(unnested(name), m.mtp.prefix) }
	return m.mtp != nil && (weights == nil || slices.ContainsFunc(weights.Names(), inHead))
}

// AddMTP makes the checkpoint's MTP head the program's drafter. If weights is nil, the whole model gets random weights.
// After any error other than ErrNoMTP, the program must not be used.
func (m *Model) AddMTP(weights *checkpoint.Weights) error {
	if !m.HasMTP(weights) {
		return ErrNoMTP
	}
	known := len(m.Program.Weights)
	knownStates := len(m.Program.States)
	m.Program.RecordMTP(m.mtp.targetHidden, m.mtp.forward)
	if m.mtp.reusesSelection {
		m.Program.ReuseFirstSelection()
	}
	m.applyKVScales(m.Program.States[knownStates:])
	if weights == nil {
		m.Randomize()
		return nil
	}
	b := m.binder(weights)
	for _, w := range m.Program.Weights[known:] {
		if err := b.bind(w); err != nil {
			return err
		}
	}
	return nil
}

// appendedLayers returns the prefixes of the tensors of MTP heads that a checkpoint stores as layers after its last.
func appendedLayers(layers, heads int) (prefixes []string) {
	for i := range min(heads, 16) {
		prefixes = append(prefixes, fmt.Sprintf("model.layers.%d.", layers+i))
	}
	return prefixes
}

// appendedMTP returns an MTP head of DeepSeek's design, which a checkpoint stores as the layer after its last. The
// caller sets targetHidden.
func (c *commonConfig) appendedMTP(root nn.Scope, vocabulary *nn.Vocabulary, attention, mlp nn.Block) *mtpHead {
	forward := func(hidden *graph.Value) (logits, next *graph.Value) {
		s := layerScope(root, c.Layers)
		norm := nn.Norm{Eps: c.Eps}
		y := fuseMTPInputs(s, norm, [3]string{"enorm", "hnorm", "eh_proj"}, vocabulary.EmbedNext(s, true), hidden)
		y = decoderLayer(s, y, norm, "self_attn", attention, mlp)
		next = norm.Of(s.In("shared_head.norm"), s.GatherOutputRows(y))
		return vocabulary.Logits(s, next), next
	}
	return &mtpHead{prefix: appendedLayers(c.Layers, 1)[0], forward: forward}
}

// fuseMTPInputs normalises the embedding and the hidden state, concatenates them, and projects the result to the hidden
// size. names has the modules of the two norms and of the projection, in that order.
func fuseMTPInputs(s nn.Scope, norm nn.Norm, names [3]string, embedding, hidden *graph.Value) *graph.Value {
	both := s.Concat(norm.Of(s.In(names[0]), embedding), norm.Of(s.In(names[1]), hidden), 1)
	return nn.Linear(s.In(names[2]), both, hidden.Width, graph.Replicated, false)
}
