package model

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
)

// untieIfNeeded records the model again with a separate LM head, if the config ties the LM head to the embeddings but
// the checkpoint holds a different one. Fine-tuning tools write such checkpoints, and vLLM uses their LM head.
func (m *Model) untieIfNeeded(weights *checkpoint.Weights) error {
	i := slices.IndexFunc(m.Program.Weights, func(w *graph.Weight) bool { return w.Alias != "" })
	if i < 0 {
		return nil
	}
	tied := m.Program.Weights[i]
	b := m.binder(weights)
	embeddings, hasEmbeddings := weights.Tensor(b.onDisk(tied.Name))
	lmHead, hasLMHead := b.source.Find(b.onDisk(tied.Alias))
	if !hasEmbeddings || !hasLMHead {
		return nil
	}
	if same, err := equalTensors(embeddings, lmHead); same || err != nil {
		return err
	}

	var settings map[string]json.RawMessage
	if err := decode(m.config, &settings); err != nil {
		return err
	}
	settings["tie_word_embeddings"] = json.RawMessage("false")
	config, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	untied, err := Build(config)
	if err != nil {
		return err
	}
	untied.Untied = true
	*m = *untied
	return nil
}

func equalTensors(a, b *checkpoint.Tensor) (bool, error) {
	if a.DType != b.DType || !slices.Equal(a.Shape, b.Shape) {
		return false, nil
	}
	const chunk = 256 << 10
	x := make([]byte, chunk)
	y := make([]byte, chunk)
	for at := int64(0); at < a.Size(); at += chunk {
		n := min(chunk, a.Size()-at)
		_, errA := io.ReadFull(io.NewSectionReader(a, at, n), x[:n])
		_, errB := io.ReadFull(io.NewSectionReader(b, at, n), y[:n])
		if err := errors.Join(errA, errB); err != nil || !bytes.Equal(x[:n], y[:n]) {
			return false, err
		}
	}
	return true, nil
}
