package model

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant/packing"
)

// addBlockDrafter records a block drafter into the program, and binds its weights.
func (m *Model) addBlockDrafter(d SeparateDrafter, family blockFamily) error {
	c, err := readBlockConfig(d.Config, family)
	if err == nil {
		err = c.checkTarget(m.trunk)
	}
	if err != nil {
		return inConfigFile(err)
	}
	auxStates, err := m.auxHiddenStates(c.auxLayers())
	if err != nil {
		return err
	}
	files := &drafterCheckpoint{target: m, weights: d.Weights, formats: c.quantization, width: c.Hidden,
		lmHeadSize: c.DraftVocab}
	if err := files.readColumns(); err != nil {
		return err
	}

	// Unless the config says otherwise, the embeddings and the logits are scaled as the target model's are.
	target := m.trunk.vocabulary
	s := nn.Scope{Program: m.Program}
	known := len(s.Weights)
	c.network().Record(s, nn.BlockEnds{
		Embed: func() *graph.Value {
			return s.Scale(s.EmbedTokens(files.embeddings(s)), cmp.Or(c.EmbeddingScale, target.EmbeddingScale, 1))
		},
		Logits: func(x *graph.Value) *graph.Value {
			logits := s.Scale(s.Linear(x, files.lmHead(s), nil), cmp.Or(c.LogitScale, target.LogitScale, 1))
			logits = s.SoftCap(logits, cmp.Or(c.LogitCap, target.LogitCap))
			if files.columns != nil {
				logits = s.ExpandVocab(logits, files.columns)
			}
			return logits
		},
		TargetHidden: func() *graph.Value { return concat(s, auxStates()) },
	})
	return files.bindBlockDrafter(s.Weights[known:], family)
}

// checkTarget refuses a drafter that was trained for a model of other sizes.
func (c *blockConfig) checkTarget(t *trunk) error {
	switch v := t.vocabulary; {
	case c.Vocab != v.Size:
		return fmt.Errorf("vocab_size is %d, and the target model's is %d", c.Vocab, v.Size)
	case c.TargetWidth == 0 && c.Hidden != v.Hidden:
		return fmt.Errorf("hidden_size is %d, and the target model's is %d", c.Hidden, v.Hidden)
	case c.TargetWidth != 0 && c.TargetWidth != v.Hidden:
		return fmt.Errorf("target_hidden_size is %d, and the target model's is %d", c.TargetWidth, v.Hidden)
	case c.TargetLayerCount != 0 && c.TargetLayerCount != t.layers():
		return fmt.Errorf("num_target_layers is %d, and the target model has %d", c.TargetLayerCount, t.layers())
	}
	return nil
}

// bindBlockDrafter binds a block drafter's own weights. With a reduced vocabulary, the Markov head's second table is
// stored with an entry for each column of the LM head. The program needs one for each of the target model's tokens.
func (c *drafterCheckpoint) bindBlockDrafter(own []*graph.Weight, family blockFamily) error {
	i := slices.IndexFunc(own, func(w *graph.Weight) bool { return w.Name == nn.MarkovSuccessors })
	reduced := i >= 0 && c.columns != nil && c.weights != nil
	if reduced {
		own[i].Shape[0] = c.lmHeadSize
	}
	// A config may turn the confidence head off after training.
	if err := c.bind(own, string(family), "confidence_head."); err != nil || !reduced {
		return err
	}
	own[i].Shape[0] = len(c.columns)
	own[i].Data = expandRows(*own[i], c.columns)
	return nil
}

// expandRows returns a matrix whose row i is row columns[i] of a weight, or zeros if that number is negative.
func expandRows(stored graph.Weight, columns []int32) io.ReaderAt {
	rowBytes := stored.RowBytes()
	read := func(dst []byte, first int) error {
		clear(dst)
		for i, column := range columns[first:][:len(dst)/rowBytes] {
			if column < 0 {
				continue
			}
			if err := stored.Read(dst[i*rowBytes:][:rowBytes], int(column)*rowBytes); err != nil {
				return err
			}
		}
		return nil
	}
	return packing.Rows{RowBytes: rowBytes, Read: read}.Section(0, len(columns))
}
