package model

import (
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// An eagle is an EAGLE-3 drafter. It drafts as an MTP head does, with three differences. Its first hidden state is a
// projection of several of the target model's. Its first layer attends from the embedding and the hidden state side by
// side. Its LM head may score only the commonest tokens.
type eagle struct {
	*eagleConfig
	drafterCheckpoint
}

// addEAGLE3 records an EAGLE-3 drafter into the program, and binds its weights.
func (m *Model) addEAGLE3(d SeparateDrafter) error {
	c, err := readEAGLE3(d.Config, m)
	if err != nil {
		return inConfigFile(err)
	}
	e := &eagle{c, drafterCheckpoint{target: m, weights: d.Weights, formats: c.quantization, width: c.layers.Hidden,
		lmHeadSize: c.DraftVocab}}
	if err := e.readColumns(); err != nil {
		return err
	}
	intake, err := e.intake()
	if err != nil {
		return err
	}
	known := len(m.Program.Weights)
	m.Program.RecordMTP(intake, e.forward)
	// Some tools save fc and input_norm even if they are unused.
	if err := e.bind(m.Program.Weights[known:], "EAGLE-3", "fc.weight", "input_norm."); err != nil {
		return err
	}
	return checkCacheGroups(m.Program)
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
