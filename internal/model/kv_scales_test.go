package model_test

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/testenv"
)

// withKVScales opens a copy of a tiny model in which each attention module has some more F32 tensors.
func withKVScales(t *testing.T, name string, tensors map[string][]float32) (*model.Model, *checkpoint.Weights, error) {
	dir := t.TempDir()
	must(0, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", name))))
	path := filepath.Join(dir, "model.safetensors")
	file := must(os.ReadFile(path))
	headerEnd := 8 + binary.LittleEndian.Uint64(file)
	var header map[string]any
	must(0, json.Unmarshal(file[8:headerEnd], &header))
	data := file[headerEnd:]
	for existing := range header {
		module, isAttention := strings.CutSuffix(existing, "self_attn.o_proj.weight")
		for suffix, scales := range tensors {
			if isAttention {
				header[module+"self_attn."+suffix] = map[string]any{"dtype": "F32", "shape": []int{len(scales)},
					"data_offsets": []int{len(data), len(data) + 4*len(scales)}}
				data = must(binary.Append(data, binary.LittleEndian, scales))
			}
		}
	}
	text := must(json.Marshal(header))
	size := binary.LittleEndian.AppendUint64(nil, uint64(len(text)))
	must(0, os.WriteFile(path, slices.Concat(size, text, data), 0o600))

	files := must(checkpoint.Open(dir))
	weights := must(files.Weights())
	t.Cleanup(func() { weights.Close() })
	m := must(model.Build(files.Config))
	must(0, m.Bind(weights))
	return m, weights, m.UseKVScales(weights)
}

// These have the names that ModelOpt, compressed-tensors and older releases give the scales.
var kvScaleCases = map[string]map[string][]float32{
	"llama":       {"k_proj.k_scale": {0.021}, "v_proj.v_scale": {0.013}},
	"qwen3_5":     {"k_scale": {0.001, 0.021}, "v_scale": {0.013, 0.001}},
	"glm_moe_dsa": {"kv_scale": {0.021}},
}

func eachKVScaleCase(t *testing.T, test func(t *testing.T, plain, scaled *model.Model, want reference)) {
	for name, tensors := range kvScaleCases {
		eachOf(t, []string{name}, func(t *testing.T, plain *model.Model, want reference, _ bool) {
			scaled, _, err := withKVScales(t, name, tensors)
			if err != nil || len(scaled.KVScales) == 0 || scaled.KVScales[0].Key != 0.021 {
				t.Fatalf("got the scales %v, and error %v", scaled.KVScales, err)
			}
			test(t, plain, scaled, want)
		})
	}
}

func TestKVScalesCancelOutUnlessTheCacheRounds(t *testing.T) {
	eachKVScaleCase(t, func(t *testing.T, _, scaled *model.Model, want reference) {
		s := setup{threads: 2, rows: 256, pages: 200, cache: arith.F32, layout: parallel.Layout{Ranks: 2}}
		if found := compare(t, s.start(t, scaled), want); !(found.worst <= 1e-3) {
			t.Error(found)
		}
	})
}

// The scales are of the size that calibration gives.
func TestAnFP8CacheIsAsPreciseWithTheCheckpointsScales(t *testing.T) {
	eachKVScaleCase(t, func(t *testing.T, plain, scaled *model.Model, want reference) {
		want.Tokens, want.Logprobs, want.Top = want.Tokens[:49], want.Logprobs[:48], want.Top[:48]
		onCPU := setup{threads: 2, rows: 64, pages: 20, cache: arith.FP8}
		unscaled := compare(t, onCPU.start(t, plain), want)
		setups := []setup{onCPU}
		if plain.Type == "llama" || testenv.Long() {
			cudatest.EmulateQuickly(t)
			setups = append(setups, setup{gpus: emulatedRanks(t, 1), rows: 64, pages: 20, cache: arith.FP8})
		}
		for _, s := range setups {
			found := compare(t, s.start(t, scaled), want)
			t.Logf("%v; without scales, %v", found, unscaled)
			if found == unscaled || !(found.median <= 2*unscaled.median) {
				t.Error("the errors should differ, but not by much")
			}
		}
	})
}

func TestTheTargetAndItsMTPHeadCacheKeysAndValuesDividedByTheirScales(t *testing.T) {
	m, weights, err := withKVScales(t, "qwen3_5", kvScaleCases["qwen3_5"])
	must(0, err)
	must(0, m.AddMTP(weights))
	for _, pass := range []graph.Pass{graph.TargetPass, graph.ExtendPass(0), graph.DraftPass(0)} {
		layers := 0
		factors := map[*graph.Value]float32{}
		for _, op := range m.Program.Pass(pass) {
			switch op := op.(type) {
			case *graph.Attention:
				layers++
				if factors[op.K] != 1/float32(0.021) || factors[op.V] != 1/float32(0.013) {
					t.Errorf("pass %d caches keys times %v, and values times %v", pass, factors[op.K], factors[op.V])
				}
			case *graph.Scale:
				factors[op.Out] = op.Factor
			}
		}
		if layers == 0 {
			t.Errorf("pass %d has no attention layer", pass)
		}
	}
}

func TestTheOutputScalesOfKeysAndValuesAreKVScales(t *testing.T) {
	m, _, err := withKVScales(t, "llama", map[string][]float32{
		"k_proj.output_scale": {0.5}, "v_proj.output_scale": {0.25}, "q_proj.output_scale": {2}})
	if err != nil || len(m.KVScales) == 0 || m.KVScales[0].KVScales != (graph.KVScales{Key: 0.5, Value: 0.25}) {
		t.Errorf("got the scales %v, and error %v", m.KVScales, err)
	}
}

func TestAnUnusableKVScaleIsNamed(t *testing.T) {
	for _, scales := range [][]float32{{0}, {-1}, {float32(math.NaN())}, {1, float32(math.Inf(1))}, {}} {
		_, _, err := withKVScales(t, "llama", map[string][]float32{"k_scale": scales})
		if err == nil || !strings.Contains(err.Error(), "layers.0.self_attn.k_scale") {
			t.Errorf("for %v, got error %v", scales, err)
		}
	}
}
