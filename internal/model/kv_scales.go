package model

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
)

// A KVScale is a checkpoint's pair of scales for one attention module's FP8 KV cache.
type KVScale struct {
	Module string
	graph.KVScales
}

// These end the names of the scales. Early releases of compressed-tensors store them as the projections' output scales.
var (
	keyScaleNames   = []string{".k_scale", ".kv_scale", ".k_proj.output_scale"}
	valueScaleNames = []string{".v_scale", ".v_proj.output_scale"}
)

func endsInAny(name string, suffixes []string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

// UseKVScales reads the checkpoint's scales for an FP8 KV cache into m.KVScales, and applies them to the program. An
// MTP head that is added later gets its scales too. It must be called only once, and only if the cache is FP8.
func (m *Model) UseKVScales(weights *checkpoint.Weights) error {
	b := m.binder(weights)
	tensors := map[string][]string{} // the names of each module's scales
	for _, name := range weights.Names() {
		module, _, inAttention := strings.Cut(unnested(name), ".self_attn.")
		isScale := endsInAny(name, keyScaleNames) || endsInAny(name, valueScaleNames)
		if inAttention && isScale && !strings.Contains(name, ".indexer.") {
			module += ".self_attn."
			tensors[module] = append(tensors[module], name)
		}
	}
	for _, module := range slices.Sorted(maps.Keys(tensors)) {
		var key, value float32
		for _, name := range tensors[module] {
			scale, err := b.readKVScale(name)
			if err != nil {
				return err
			}
			if endsInAny(name, valueScaleNames) {
				value = scale
			} else {
				key = scale
			}
		}
		// As in vLLM, a module that has only one scale uses it for both.
		scales := graph.KVScales{Key: cmp.Or(key, value), Value: cmp.Or(value, key)}
		m.KVScales = append(m.KVScales, KVScale{module, scales})
	}
	m.applyKVScales(m.Program.States)
	return nil
}

// readKVScale returns a tensor's only number. If it has one for each head, it returns the largest, with which no head
// saturates. FP8 has the same relative precision under any scale, so the other heads lose next to nothing.
func (b *binder) readKVScale(name string) (float32, error) {
	// Beyond these limits, a scaled key or query could leave FP32's range.
	const smallest, largest = 0x1p-60, 0x1p60
	const maxHeads = 1024
	stored, _ := b.Tensor(name)
	t, dtype, err := b.takeFloats(unnested(name), stored.Shape)
	if err != nil {
		return 0, err
	}
	count := int(t.Size()) / dtype.Size()
	if count < 1 || count > maxHeads {
		return 0, fmt.Errorf("tensor %s in %s has shape %v, and should have one scale, or one for each head",
			t.Name, t.File, t.Shape)
	}
	scales, err := (&graph.Weight{Name: t.Name, Shape: []int{count}, DType: dtype, Data: t}).Floats()
	if err != nil {
		return 0, err
	}
	scale := slices.Max(scales)
	if !(scale >= smallest && scale <= largest) {
		return 0, fmt.Errorf("tensor %s in %s is %v, which is not a usable scale; "+
			"download the checkpoint again, or drop --kv-cache-dtype fp8", t.Name, t.File, scale)
	}
	return scale, nil
}

// applyKVScales scales those of some states for which m.KVScales has an entry.
func (m *Model) applyKVScales(states []*graph.State) {
	scales := map[*graph.State]graph.KVScales{}
	for _, state := range states {
		if i := slices.IndexFunc(m.KVScales, func(s KVScale) bool { return s.Module == state.Module }); i >= 0 {
			scales[state] = m.KVScales[i].KVScales
		}
	}
	if len(scales) > 0 {
		m.Program.ScaleKVCache(scales)
	}
}
