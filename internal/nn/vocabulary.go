package nn

import (
	"cmp"

	"lathe/internal/graph"
)

// Vocabulary is a model's embedding table and LM head.
type Vocabulary struct {
	Size, Hidden int
	// Tied makes the embedding table serve as the LM head.
	Tied bool
	// These multiply the embeddings and the logits. Zero means one.
	EmbeddingScale, LogitScale float32
	// LogitCap, unless it is zero, is a soft-cap on the logits.
	LogitCap float32

	table, lmHead *graph.Weight
}

// Embed begins a program with the embedding of each token.
func (v *Vocabulary) Embed(s Scope) *graph.Value {
	v.table = s.Param("model.embed_tokens.weight", graph.ColumnParallel, v.Size, v.Hidden)
	return v.lookUp(s, false)
}

// EmbedNext gives an MTP head the embedding of the token after each row. zeroFirstToken is as in graph.Embed.
func (v *Vocabulary) EmbedNext(s Scope, zeroFirstToken bool) *graph.Value {
	return v.lookUp(s, zeroFirstToken)
}

// Table returns the embedding table, which Embed has declared.
func (v *Vocabulary) Table() *graph.Weight { return v.table }

// LMHead returns the LM head's matrix, which Sample has declared.
func (v *Vocabulary) LMHead() *graph.Weight { return v.lmHead }

func (v *Vocabulary) lookUp(s Scope, zeroFirstToken bool) *graph.Value {
	return s.Scale(s.Embed(v.table, zeroFirstToken), cmp.Or(v.EmbeddingScale, 1))
}

// Sample ends a program. It applies the LM head to the output rows x, and samples from the logits.
func (v *Vocabulary) Sample(s Scope, x *graph.Value) {
	v.lmHead = v.table
	if v.Tied {
		v.table.Alias = "lm_head.weight"
	} else {
		v.lmHead = s.Param("lm_head.weight", graph.ColumnParallel, v.Size, v.Hidden)
	}
	s.Sample(v.Logits(s, x))
}

// Logits applies the LM head, which Sample has declared, to the output rows x.
func (v *Vocabulary) Logits(s Scope, x *graph.Value) *graph.Value {
	logits := s.Scale(s.Linear(x, v.lmHead, nil), cmp.Or(v.LogitScale, 1))
	return s.SoftCap(logits, v.LogitCap)
}
