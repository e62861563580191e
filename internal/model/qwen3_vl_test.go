package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/spec"
	"lathe/internal/testenv"
)

func TestRanksAddDeepStackFeaturesOnceAndKeepTheirBits(t *testing.T) {
	eachOf(t, []string{"qwen3_vl_moe-images"}, func(t *testing.T, m *model.Model, want reference, _ bool) {
		setups := []setup{{threads: 1, layout: parallel.Layout{Ranks: 4, WholeExperts: true}}}
		if testenv.Long() {
			setups = append(setups, setup{threads: 1, gpus: emulatedRanks(t, 2), layout: parallel.Layout{Ranks: 2}})
		}
		m.Program.RecordSelfDrafter()
		r := engine.Request{Prompt: want.Tokens[:138], Images: promptImages(want.Images), MaxTokens: 8, Logprobs: true}
		for _, s := range setups {
			s.rows, s.pages, s.cache = 64, 20, arith.F32
			plain := s.seeing(t, m, 0).start(t, m)
			if found := compare(t, plain, want); !(found.worst <= 1e-3) {
				t.Errorf("%+v: %v", s.layout, found)
			}
			reply := enginetest.Generate(t, plain, r)[0].Tokens

			s.rows, s.reuse, s.drafts = 23, true, &spec.Config{Depth: 3}
			e := s.seeing(t, m, 0).start(t, m)
			for range 2 {
				if !reflect.DeepEqual(enginetest.Generate(t, e, r)[0].Tokens, reply) {
					t.Errorf("%+v: chunks, the prefix cache or drafts change the reply", s.layout)
				}
			}
		}
	})
}

func TestDeepStackSettingsAreChecked(t *testing.T) {
	for value, cause := range map[string]string{
		`[1, 0]`: "must rise", `[1, 1]`: "must rise", `[-1]`: "must rise", `[3]`: "below depth",
		`[0, 1, 2]`: "fewer than num_hidden_layers",
	} {
		_, err := buildAll(withSetting("qwen3_vl", "vision_config.deepstack_visual_indexes", value))
		wantError(t, err, cause)
	}
}

// fusedFP8Experts writes a Qwen3-VL MoE of one layer, and returns its experts' codes and scales as they are bound. The
// checkpoint has the same experts in either orientation.
func fusedFP8Experts(t *testing.T, transposed bool) (bound [][]byte) {
	const experts, width, hidden = 3, 160, 200
	config := []byte(`{"model_type": "qwen3_vl_moe", "quantization_config": {"quant_method": "fp8",
		"weight_block_size": [128, 128]}, "text_config": {"num_hidden_layers": 1, "vocab_size": 8, "hidden_size": 200,
		"head_dim": 8, "num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 160}}`)
	header := map[string]tensor{}
	var data []byte
	add := func(name, dtype string, shape ...int) []byte {
		start := len(data)
		data = append(data, make([]byte, sizes[dtype]*(&graph.Weight{Shape: shape}).Len())...)
		name = strings.Replace(name, "model.", "model.language_model.", 1)
		header[name] = tensor{DType: dtype, Shape: shape, Offsets: [2]int{start, len(data)}}
		return data[start:]
	}
	addExperts := func(name, dtype string, outputs, inputs int) {
		shape, outputStep, inputStep := []int{experts, outputs, inputs}, inputs, 1
		if transposed {
			shape, outputStep, inputStep = []int{experts, inputs, outputs}, 1, outputs
		}
		stored := add("model.layers.0.mlp.experts."+name, dtype, shape...)
		for n := range experts * outputs * inputs {
			at := n - n%(outputs*inputs) + n/inputs%outputs*outputStep + n%inputs*inputStep
			if dtype == "F32" {
				arith.F32.Store(stored, at, float32(n+1))
			} else {
				stored[at] = byte(n * n % 113)
			}
		}
	}
	for _, w := range must(model.Build(config)).Program.Weights {
		if len(w.Shape) < 3 {
			add(w.Name, "BF16", w.Shape...)
		}
	}
	addExperts("gate_up_proj", "F8_E4M3", 2*width, hidden)
	addExperts("gate_up_proj_scale_inv", "F32", 3, 2)
	addExperts("down_proj", "F8_E4M3", hidden, width)
	addExperts("down_proj_scale_inv", "F32", 2, 2)

	dir, text := t.TempDir(), must(json.Marshal(header))
	file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data)
	must(0, os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600))
	must(0, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	for _, w := range must(open(t, dir)).Program.Weights {
		if w.Scales == nil {
			continue
		}
		for _, w := range []*graph.Weight{w, w.Scales} {
			stored := make([]byte, w.Bytes())
			must(0, w.Read(stored, 0))
			bound = append(bound, stored)
		}
	}
	return bound
}

func TestTransposedFP8ExpertsKeepTheirCodesAndScales(t *testing.T) {
	got, want := fusedFP8Experts(t, true), fusedFP8Experts(t, false)
	if len(want) != 6 || !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("the orientation changes the %d tensors that are bound", len(want))
	}
}
