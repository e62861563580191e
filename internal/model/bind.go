package model

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
)

const mismatchRemedy = "config.json and the weights must come from the same model; download it again"

// Bind points each weight at its tensor, having checked every name, shape and type. A tensor that
// the model would not use is an error too, since it means mathematics that would be left out.
func (m *Model) Bind(weights *checkpoint.Weights) error {
	used := map[string]bool{}
	for _, w := range m.Program.Weights {
		for _, name := range []string{w.Name, w.Alias} {
			if t, ok := weights.Tensor(name); ok && name != "" {
				used[name] = true
				if err := bind(w, t); err != nil {
					return err
				}
			}
		}
		if w.Data == nil {
			return fmt.Errorf("the checkpoint lacks tensor %s; %s", w.Name, mismatchRemedy)
		}
	}
	for _, name := range weights.Names() {
		// Old releases saved the rotary frequencies, which follow from the config.
		if !used[name] && !strings.HasSuffix(name, ".rotary_emb.inv_freq") {
			return fmt.Errorf("tensor %q has no place in the %s model that config.json describes; %s", name, m.Type, mismatchRemedy)
		}
	}
	return nil
}

func bind(w *graph.Weight, t *checkpoint.Tensor) error {
	if !slices.Equal(t.Shape, w.Shape) {
		return fmt.Errorf("tensor %s in %s has shape %v, but config.json implies %v; %s", t.Name, t.File, t.Shape, w.Shape, mismatchRemedy)
	}
	i := slices.IndexFunc(arith.Formats[:], func(f arith.Format) bool { return f.String() == t.DType })
	if i < 0 {
		return fmt.Errorf("tensor %s in %s has type %s, which is not supported; use the model's BF16, F16 or F32 release", t.Name, t.File, t.DType)
	}
	if w.Data == nil {
		w.Format, w.Data = arith.Formats[i], t
		return nil
	}
	// Servers disagree on which of two tied tensors wins, so neither does unless they are equal.
	same, err := equal(w, &graph.Weight{Name: t.Name, Shape: t.Shape, Format: arith.Formats[i], Data: t})
	if err == nil && !same {
		err = fmt.Errorf("config.json ties %s to %s, but the two differ; set tie_word_embeddings to false to use both", t.Name, w.Name)
	}
	return err
}

func equal(a, b *graph.Weight) (bool, error) {
	if a.Format != b.Format {
		return false, nil
	}
	const step = 256 << 10
	x, y := make([]byte, step), make([]byte, step)
	for at := 0; at < a.Bytes(); at += step {
		n := min(step, a.Bytes()-at)
		if err := errors.Join(a.Read(x[:n], at), b.Read(y[:n], at)); err != nil || !bytes.Equal(x[:n], y[:n]) {
			return false, err
		}
	}
	return true, nil
}

// Randomize binds the weights to random numbers, in the format that the config declares.
func (m *Model) Randomize() { m.Program.Randomize(m.declared) }
