package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// quantizedFormats has the formats in each checkpoint that tools/quantized_reference.py wrote.
var quantizedFormats = map[string]string{
	"compressed-mla": "FP8 per row, INT4 in groups of 16 with zero points, MXFP4, NVFP4",
	"compressed-hybrid": "FP8 in blocks of 16x32, FP8 per tensor, INT4 in groups of 16, INT8 per row, " +
		"INT8 per row with zero points",
	"awq-moe":               "AWQ INT4 in groups of 32 with zero points",
	"gptq-int4":             "GPTQ INT4 in groups of 32",
	"gptq-int4-zero-points": "GPTQ INT4 in groups of 32 with zero points",
	"gptq-int8":             "GPTQ INT8 per row with zero points",
	"mxfp4-blocks":          "MXFP4",
	"modelopt-mixed":        "FP8 per tensor, NVFP4",
	"modelopt-nvfp4-moe":    "NVFP4",
	"modelopt-fp8":          "FP8 in blocks of 128x128, FP8 per row",
}

// eachQuantized runs a subtest on each of those checkpoints. A model has its MTP head if the checkpoint does.
func eachQuantized(t *testing.T, test func(t *testing.T, m *model.Model, want reference)) {
	var names []string
	for _, name := range slices.Sorted(maps.Keys(quantizedFormats)) {
		names = append(names, "quantized/"+name)
	}
	eachOf(t, names, func(t *testing.T, m *model.Model, want reference, _ bool) {
		name := path.Base(t.Name())
		if got := strings.Join(m.Formats(), ", "); got != quantizedFormats[name] {
			t.Errorf("the formats are %s", got)
		}
		if want.Drafts != nil {
			m = withMTP(t, "quantized/"+name)
		}
		test(t, m, want)
	})
}

func wantMatch(t *testing.T, s setup, m *model.Model, want reference) {
	s.rows = 64
	s.pages = 20
	s.cache = arith.F32
	found := compare(t, s.start(t, m), want)
	t.Logf("%d threads, %+v: %v", s.threads, s.layout, found)
	if !(found.worst <= 1e-3) {
		t.Error("the error is too large")
	}
}

func TestQuantizedCheckpointsMatchTransformers(t *testing.T) {
	eachQuantized(t, func(t *testing.T, m *model.Model, want reference) {
		wantMatch(t, setup{}, m, want)
		for _, l := range []parallel.Layout{{Ranks: 1}, {Ranks: 2}, {Ranks: 2, WholeExperts: true, Context: 1}} {
			wantMatch(t, setup{threads: 1, layout: l}, m, want)
		}
		if want.Drafts != nil {
			checkDrafts(t, setup{threads: 1}, m, want.Tokens, want.Drafts)
		}
	})
}

// wantSameBits checks in 16 bits that batching and drafting do not change replies.
func wantSameBits(t *testing.T, s setup, m *model.Model, text reference) {
	if text.Drafts == nil {
		m.Program.RecordSelfDrafter()
	}
	selfdraft.QuantizeDrafter(m.Program)
	s.rows = 7
	s.pages = 20
	s.states = 3
	alone := s.start(t, m)
	var requests []engine.Request
	var want []engine.Update
	for i := range 3 {
		requests = append(requests, engine.Request{Prompt: text.Tokens[i : 3+13*i], MaxTokens: 5, Logprobs: true,
			Sampling: sample.Params{Temperature: float32(i % 2), Seed: 1}})
		want = append(want, enginetest.Generate(t, alone, requests[i])...)
	}
	s.rows = 64
	s.drafts = &spec.Config{Depth: 2, FlopsPerByte: 50}
	together := s.start(t, m)
	for i, got := range enginetest.Generate(t, together, requests...) {
		if !reflect.DeepEqual(got.Tokens, want[i].Tokens) {
			t.Errorf("request %d differs from its run alone", i)
		}
	}
	if together.Stats().Drafts.Tokens == 0 {
		t.Error("nothing was drafted")
	}
}

func TestQuantizedCheckpointsKeepTheirBits(t *testing.T) {
	eachQuantized(t, func(t *testing.T, m *model.Model, text reference) { wantSameBits(t, setup{threads: 2}, m, text) })
}

func TestQuantizedCheckpointsOnTheEmulatedGPU(t *testing.T) {
	eachQuantized(t, func(t *testing.T, m *model.Model, want reference) {
		if path.Base(t.Name()) != "compressed-mla" && !testenv.Long() {
			t.Skip("only the long tests compile the kernels of every checkpoint")
		}
		cudatest.EmulateQuickly(t)
		gpu := must(cuda.Open())
		t.Cleanup(gpu.Close)
		wantMatch(t, setup{gpu: gpu}, m, want)
		if !testenv.Long() {
			return
		}
		if want.Drafts != nil {
			checkDrafts(t, setup{gpu: gpu}, m, want.Tokens, want.Drafts)
		}
		// A few rounded rows may choose other experts, so only the median is sure to be small.
		found := compare(t, setup{gpu: gpu, rows: 64, pages: 20}.start(t, m), want)
		t.Log("on the tensor cores:", found)
		if !(found.median <= 0.03) {
			t.Error("the error is too large")
		}
		wantSameBits(t, setup{gpu: gpu}, m, want)
	})
}

func TestQuantizedCheckpointsOnEmulatedRanks(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile the kernels of every checkpoint")
	}
	eachQuantized(t, func(t *testing.T, m *model.Model, want reference) {
		wantMatch(t, setup{gpus: emulatedRanks(t, 2), layout: parallel.Layout{Ranks: 2}}, m, want)
	})
}

func TestTheConfigPredictsEachWeightsFormat(t *testing.T) {
	eachQuantized(t, func(t *testing.T, m *model.Model, _ reference) {
		var bound []graph.Weight
		for _, w := range m.Program.Weights {
			bound = append(bound, *w)
		}
		m.Randomize()
		for i, w := range m.Program.Weights {
			if w.Scheme != bound[i].Scheme {
				t.Errorf("%s has the scheme %+v, and the config implies %+v", w.Name, bound[i].Scheme, w.Scheme)
			}
		}
	})
}

// A storedTensor is a tensor together with its bytes.
type storedTensor struct {
	tensor
	data []byte
}

// writeEdited returns the folder of a copy of a checkpoint whose config and tensors have been changed.
func writeEdited(t *testing.T, name, changes string, edit func(map[string]storedTensor)) string {
	file := must(os.ReadFile(filepath.Join("testdata", name, "model.safetensors")))
	end := 8 + binary.LittleEndian.Uint64(file)
	var header map[string]tensor
	must(0, json.Unmarshal(file[8:end], &header))
	delete(header, "__metadata__")
	all := map[string]storedTensor{}
	for name, entry := range header {
		all[name] = storedTensor{entry, file[end:][entry.Offsets[0]:entry.Offsets[1]]}
	}
	if edit != nil {
		edit(all)
	}

	clear(header)
	var data []byte
	for name, stored := range all {
		stored.Offsets = [2]int{len(data), len(data) + len(stored.data)}
		header[name] = stored.tensor
		data = append(data, stored.data...)
	}
	text := must(json.Marshal(header))
	dir := t.TempDir()
	must(0, os.WriteFile(filepath.Join(dir, "config.json"), edited(name, changes), 0o600))
	must(0, os.WriteFile(filepath.Join(dir, "model.safetensors"),
		slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data), 0o600))
	return dir
}

// loadEdited changes a quantized checkpoint's config and tensors, binds the result and reads all its weights.
func loadEdited(t *testing.T, name, changes string, edit func(map[string]storedTensor)) (*model.Model, error) {
	m, err := open(t, writeEdited(t, "quantized/"+name, changes, edit))
	if err != nil {
		return nil, err
	}
	for _, w := range m.Program.Stored() {
		if err := w.Read(make([]byte, w.Bytes()), 0); err != nil {
			return nil, err
		}
	}
	return m, nil
}

const firstLayer = "model.layers.0."

func TestInvalidScalesAreRefusedByName(t *testing.T) {
	for _, c := range []struct{ name, tensor, start, cause string }{
		{"modelopt-mixed", "mlp.up_proj.weight_scale", "\x7f", "NaN or negative"},
		{"modelopt-mixed", "mlp.up_proj.weight_scale", "\x81", "NaN or negative"},
		{"modelopt-mixed", "mlp.up_proj.weight_scale_2", "\x00\x00\x80\x7f", "infinite"},
		{"modelopt-mixed", "self_attn.q_proj.weight_scale", "\x00\x00\xc0\x7f", "NaN"},
		{"modelopt-mixed", "self_attn.q_proj.weight_scale", "\x00\x00\x00\x7f", "too large"},
		{"modelopt-mixed", "self_attn.q_proj.weight", "\xff", "NaN"},
		{"compressed-mla", "self_attn.kv_b_proj.weight_global_scale", "\x00\x00\x00\x00", "divisor of zero"},
		{"compressed-mla", "mlp.up_proj.weight_scale", "\xfd", "too large"},
		{"mxfp4-blocks", "mlp.experts.gate_up_proj_scales", "\x7f\xff", "NaN"},
		{"awq-moe", "mlp.experts.3.up_proj.scales", "\x00\x7c", "infinite"},
		{"gptq-int4", "mlp.up_proj.g_idx", "\x01", "activation order"},
		{"gptq-int4", "mlp.up_proj.qzeros", "\x75", "says that the weights are symmetric"},
	} {
		_, err := loadEdited(t, c.name, "", func(all map[string]storedTensor) {
			copy(all[firstLayer+c.tensor].data, c.start)
		})
		wantError(t, err, firstLayer+c.tensor)
		wantError(t, err, c.cause)
	}
}

func TestTensorsThatDoNotFitTheConfigAreRefusedByName(t *testing.T) {
	without := func(name string) func(map[string]storedTensor) {
		return func(all map[string]storedTensor) { delete(all, firstLayer+name) }
	}
	with := func(name string, fill byte, shape ...int) func(map[string]storedTensor) {
		data := bytes.Repeat([]byte{fill}, 2*(&graph.Weight{Shape: shape}).Len())
		return func(all map[string]storedTensor) {
			all[firstLayer+name] = storedTensor{tensor{DType: "BF16", Shape: shape}, data}
		}
	}
	const gptq = `"quantization_config": {"quant_method": "gptq", "bits": %d, "group_size": %d}`
	for _, c := range []struct {
		name, changes string
		edit          func(map[string]storedTensor)
		cause         string
	}{
		{"gptq-int4", fmt.Sprintf(gptq, 4, 16), nil, "q_proj.scales in model.safetensors has shape [2 64]"},
		{"gptq-int4", fmt.Sprintf(gptq, 8, 32), nil, "q_proj.qweight in model.safetensors has shape [8 64]"},
		{"gptq-int4", `"quantization_config": null`, nil, "q_proj.qweight in model.safetensors has type I32"},
		{"gptq-int4", "", with("mlp.up_proj.bias", 0, 64), ""},
		{"gptq-int4", "", with("mlp.up_proj.bias", 1, 64), `up_proj.bias" has no place`},
		{"awq-moe", fmt.Sprintf(gptq, 4, 32), nil, "q_proj.qweight in model.safetensors has shape [64 8]"},
		{"awq-moe", "", without("mlp.experts.2.up_proj.qzeros"), "lacks its zero points"},
		{"awq-moe", "", without("mlp.experts.2.up_proj.qweight"), "lacks tensor " + firstLayer + "mlp.experts.2"},
		{"awq-moe", "", func(all map[string]storedTensor) {
			without("mlp.experts.2.up_proj.qweight")(all)
			with("mlp.experts.2.up_proj.weight", 0, 32, 64)(all)
		}, "they must have the same format"},
		{"modelopt-mixed", "", without("mlp.up_proj.weight_scale_2"), "lacks its global scale"},
		{"modelopt-mixed", "", with("mlp.up_proj.pre_quant_scale", 0, 64), `pre_quant_scale" has no place`},
	} {
		_, err := loadEdited(t, c.name, c.changes, c.edit)
		if c.cause != "" {
			wantError(t, err, c.cause)
		} else if err != nil {
			t.Error(err)
		}
	}
}

func TestAQuantizedLMHeadIsUsedAlthoughTheConfigTiesIt(t *testing.T) {
	for _, name := range []string{"compressed-mla", "modelopt-mixed"} {
		m := must(loadEdited(t, name, `"tie_word_embeddings": true`, nil))
		if !m.Untied || !m.ActivationScales {
			t.Errorf("%s: Untied is %v, and ActivationScales is %v", name, m.Untied, m.ActivationScales)
		}
	}
}

// toPlainZeroPoints turns GPTQ's version 1 into version 2 as GPTQModel does. It adds a one in each position of each
// word of zero points.
func toPlainZeroPoints(all map[string]storedTensor) {
	for name, stored := range all {
		for at := 0; strings.HasSuffix(name, ".qzeros") && at < len(stored.data); at += 4 {
			binary.LittleEndian.PutUint32(stored.data[at:], binary.LittleEndian.Uint32(stored.data[at:])+0x11111111)
		}
	}
}

// These checkpoints are relabelled, and were not written by the tools that their new configs name.
func TestOtherMethodsThatStoreTheSameWeights(t *testing.T) {
	const (
		gptq      = "gptq-int4-zero-points"
		int4      = `"bits": 4, "group_size": 32, "sym": false, `
		autoRound = int4 + `"quant_method": "auto-round", `
		early     = int4 + `"quant_method": "intel/auto-round", `
	)
	for _, c := range []struct {
		name, settings string
		edit           func(map[string]storedTensor)
	}{
		{gptq, int4 + `"quant_method": "gptq", "checkpoint_format": "gptq_v2"`, toPlainZeroPoints},
		{gptq, autoRound + `"packing_format": "auto_round:auto_gptq", "backend": "auto_round:tritonv2"`, nil},
		{gptq, autoRound + `"packing_format": "auto_round"`, toPlainZeroPoints},
		{gptq, early + `"backend": "auto_round:exllamav2"`, toPlainZeroPoints},
		{gptq, early + `"backend": "auto_round:gptq:exllamav2"`, nil},
		{"gptq-int4", autoRound + `"sym": true`, nil},
		{"awq-moe", autoRound + `"packing_format": "auto_round:auto_awq"`, nil},
		{"awq-moe", early + `"backend": "auto_round:awq"`, nil},
	} {
		eachOf(t, []string{"quantized/" + c.name}, func(t *testing.T, _ *model.Model, want reference, _ bool) {
			t.Log(c.settings)
			m, err := loadEdited(t, c.name, `"quantization_config": {`+c.settings+`}`, c.edit)
			if err != nil {
				t.Fatal(err)
			}
			wantMatch(t, setup{threads: 1}, m, want)
		})
	}
}

// With one scale for each matrix, the same weights can be stored per block, per row or per tensor.
func TestFP8PerTensorAndFBGEMMsRowsMatchModelOpts(t *testing.T) {
	eachOf(t, []string{"quantized/modelopt-fp8"}, func(t *testing.T, _ *model.Model, text reference, _ bool) {
		logprobs := func(changes string, shape func(scales, codes []int) []int) (all []float32) {
			m := must(loadEdited(t, "modelopt-fp8", changes, func(all map[string]storedTensor) {
				for name, stored := range all {
					if weight, isScale := strings.CutSuffix(name, ".weight_scale"); isScale {
						stored.Shape = shape(stored.Shape, all[weight+".weight"].Shape)
						stored.data = bytes.Repeat(stored.data[:4], (&graph.Weight{Shape: stored.Shape}).Len())
						all[name] = stored
					}
				}
			}))
			e := setup{threads: 1, rows: 64, pages: 20, cache: arith.F32}.start(t, m)
			request := engine.Request{Prompt: text.Tokens[:20], MaxTokens: 5, Logprobs: true}
			for _, token := range enginetest.Generate(t, e, request)[0].Tokens {
				all = append(all, token.Logprob)
			}
			return all
		}
		want := logprobs("", func(scales, _ []int) []int { return scales })
		for method, shape := range map[string]func(_, codes []int) []int{
			"fp8":        func(_, _ []int) []int { return []int{} },
			"fbgemm_fp8": func(_, codes []int) []int { return []int{codes[0], 1} },
		} {
			got := logprobs(fmt.Sprintf(`"quantization_config": {"quant_method": %q}`, method), shape)
			if len(got) == 0 || !slices.EqualFunc(got, want, func(a, b float32) bool { return max(a-b, b-a) <= 1e-4 }) {
				t.Errorf("%s: got the logprobs %v, want %v", method, got, want)
			}
		}
	})
}

// towerToFP8 stores a vision tower's matrices without loss. Each code is a power of two, and has a scale of its own.
func towerToFP8(all map[string]storedTensor) {
	for name, stored := range maps.Clone(all) {
		if !strings.HasPrefix(name, "model.visual.") || len(stored.Shape) != 2 || strings.Contains(name, "pos_embed") {
			continue
		}
		dtype := map[string]arith.DType{"BF16": arith.BF16, "F16": arith.F16, "F32": arith.F32}[stored.DType]
		codes := make([]byte, stored.Shape[0]*stored.Shape[1])
		scales := make([]byte, 4*len(codes))
		for i := range codes {
			arith.FP8.Store(codes, i, float32(int(1)<<(i%7)))
			arith.F32.Store(scales, i, dtype.Load(stored.data, i)/arith.FP8.Load(codes, i))
		}
		all[name] = storedTensor{tensor{DType: "F8_E4M3", Shape: stored.Shape}, codes}
		all[name+"_scale_inv"] = storedTensor{tensor{DType: "F32", Shape: stored.Shape}, scales}
	}
}

func TestAQuantizedVisionTowerMatchesTransformers(t *testing.T) {
	const changes = `"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 1]}`
	names := []string{"qwen3_5-images", "glm5_next-images"}
	eachOf(t, names, func(t *testing.T, _ *model.Model, want reference, _ bool) {
		dir := writeEdited(t, path.Base(t.Name()), changes, towerToFP8)
		m := must(open(t, dir))
		s := setup{threads: 2, rows: 64, pages: 20, cache: arith.F32}.seeingWith(t, dir, m, 0)
		if found := compare(t, s.start(t, m), want); !(found.worst <= 1e-3) || len(m.Formats()) != 1 {
			t.Errorf("%v, with the formats %v", found, m.Formats())
		}
	})
}
