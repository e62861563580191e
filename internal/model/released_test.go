package model_test

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
)

type tensor struct {
	DType   string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
}

var (
	notFP8 = regexp.MustCompile(`mlp\.gate\.|weights_proj|hc_|kpool|self_attn\.([qkvb]|[fg]_[ab])_proj`)
	sizes  = map[string]int{"F8_E4M3": 1, "U8": 1, "BF16": 2, "F32": 4, "I64": 8}
)

// releasedTensors unfolds what tools/model_layouts.py wrote, and adds tensors that text has no use for.
func releasedTensors(name string, fp8 bool, unused ...string) map[string]tensor {
	var layouts map[string][]struct {
		Name          string
		Shape, Layers []int
		Parts         int
		Integers      bool
	}
	if err := json.Unmarshal(must(os.ReadFile("testdata/layouts.json")), &layouts); err != nil {
		panic(err)
	}
	all := map[string]tensor{}
	for _, name := range unused {
		all[name] = tensor{DType: "BF16", Shape: []int{8}}
	}
	for _, group := range layouts[name] {
		quantized := fp8 && len(group.Shape) == 2 && strings.Contains(group.Name, ".layers.") &&
			!notFP8.MatchString(group.Name)
		for _, layer := range group.Layers {
			for part := range group.Parts {
				name := strings.Replace(strings.Replace(group.Name, "{L}", strconv.Itoa(layer), 1), "{N}",
					strconv.Itoa(part), 1)
				all[name] = tensor{DType: "BF16", Shape: group.Shape}
				switch {
				case group.Integers:
					all[name] = tensor{DType: "I64", Shape: group.Shape}
				case quantized:
					all[name] = tensor{DType: "F8_E4M3", Shape: group.Shape}
					all[name+"_scale_inv"] = tensor{DType: "F32",
						Shape: []int{(group.Shape[0] + 127) / 128, (group.Shape[1] + 127) / 128}}
				}
			}
		}
	}
	return all
}

// writeSparse writes a checkpoint whose shards are holes, but for integers, which are ones.
func writeSparse(t *testing.T, config []byte, tensors map[string]tensor) string {
	dir, homes := t.TempDir(), map[string]string{}
	for i, names := range slices.Collect(slices.Chunk(slices.Sorted(maps.Keys(tensors)), len(tensors)/40+1)) {
		shard := fmt.Sprintf("model-%05d.safetensors", i)
		header := map[string]tensor{}
		size := 0
		for _, name := range names {
			entry := tensors[name]
			entry.Offsets[0], size = size, size+sizes[entry.DType]*(&graph.Weight{Shape: entry.Shape}).Len()
			entry.Offsets[1] = size
			header[name], homes[name] = entry, shard
		}
		text, file := must(json.Marshal(header)), must(os.Create(filepath.Join(dir, shard)))
		must(file.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)))
		for _, entry := range header {
			for at := entry.Offsets[0]; entry.DType == "I64" && at < entry.Offsets[1]; at += 8 {
				must(file.WriteAt([]byte{1}, int64(8+len(text)+at)))
			}
		}
		if err := errors.Join(file.Truncate(int64(8+len(text)+size)), file.Close()); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600),
		os.WriteFile(filepath.Join(dir, "model.safetensors.index.json"),
			must(json.Marshal(map[string]any{"weight_map": homes})), 0o600)); err != nil {
		t.Fatal(err)
	}
	return dir
}

// nested returns a config as a multimodal release has it.
func nested(config []byte) []byte {
	var text map[string]any
	if err := json.Unmarshal(config, &text); err != nil {
		panic(err)
	}
	top := map[string]any{"model_type": text["model_type"], "quantization_config": text["quantization_config"],
		"text_config": text}
	text["model_type"], text["quantization_config"] = fmt.Sprint(text["model_type"], "_text"), nil
	return must(json.Marshal(top))
}

func TestFullSizeCheckpointsPassTheChecksBeforeLoading(t *testing.T) {
	qwenUnused := []string{"model.visual.blocks.0.norm1.weight", "mtp.fc.weight"}
	for name, want := range map[string]struct {
		billions             float64
		keyBytes, indexBytes int
		recurrentMiB         int
		unused               []string
	}{
		"glm-5.3": {743.4, 89856, 5376, 0, []string{"model.layers.78.eh_proj.weight"}},
		"glm-5.3-flash": {313.3, 11264, 704, 136,
			[]string{"model.language_model.layers.45.enorm.weight", "model.visual.merger.proj.weight"}},
		"qwen3.6-35b-a3b":    {34.7, 20480, 0, 60, qwenUnused},
		"qwen3.8-27b":        {26.9, 65536, 0, 144, qwenUnused},
		"qwen3.8-flash-next": {176.9, 24576, 768, 108, qwenUnused},
	} {
		t.Run(name, func(t *testing.T) {
			config, fp8 := shapes.Config(name, ""), strings.HasPrefix(name, "glm")
			if name != "glm-5.3" {
				config = nested(config)
			}
			m, err := open(t, writeSparse(t, config, releasedTensors(name, fp8, want.unused...)))
			if err != nil {
				t.Fatal(err)
			}
			parameters := 0
			recurrent := 0
			w := m.Program.Work()
			for _, w := range m.Program.Weights {
				parameters += w.Len()
			}
			for _, op := range m.Program.Ops {
				if op, ok := op.(*graph.GatedDeltaRule); ok {
					recurrent += 4 * op.State.Heads * op.State.Width
				}
			}
			if math.Round(float64(parameters)/1e8)/10 != want.billions || 2*w.TokenState != want.keyBytes ||
				2*w.IndexState != want.indexBytes || recurrent != want.recurrentMiB<<20 {
				t.Errorf("got %d parameters, %d and %d bytes a token, and %d bytes of recurrent state", parameters,
					2*w.TokenState, 2*w.IndexState, recurrent)
			}
			bytes := m.Program.WeightBytes()
			m.AssumeFormats()
			if fp8 && bytes > parameters*103/100 ||
				math.Abs(float64(m.Program.WeightBytes())/float64(bytes)-1) > 0.001 {
				t.Errorf("the weights take %d bytes, and the config implies %d", bytes,
					m.Program.WeightBytes())
			}
		})
	}
}

func TestBrokenFullSizeCheckpointsAreRefusedByName(t *testing.T) {
	const layer = "model.language_model.layers.1."
	for cause, spoil := range map[string]func(map[string]tensor){
		"lacks tensor " + layer + "ple.ple_embedding.ngram_embedding.shard_77.weight": func(all map[string]tensor) {
			delete(all, layer+"ple.ple_embedding.ngram_embedding.shard_77.weight")
		},
		`"model.audio.weight" has no place`: func(all map[string]tensor) { all["model.audio.weight"] = all["lm_head.weight"] },
		"lacks its scales, " + layer + "mlp.experts.down_proj_scale_inv": func(all map[string]tensor) {
			all[layer+"mlp.experts.down_proj"] = tensor{DType: "F8_E4M3",
				Shape: all[layer+"mlp.experts.down_proj"].Shape}
		},
		"has type F8_E4M3, which is not supported there": func(all map[string]tensor) {
			all[layer+"linear_attn.A_log"] = tensor{DType: "F8_E4M3", Shape: all[layer+"linear_attn.A_log"].Shape}
		},
	} {
		all := releasedTensors("qwen3.8-flash-next", false)
		spoil(all)
		_, err := open(t, writeSparse(t, nested(shapes.Config("qwen3.8-flash-next", "")), all))
		wantError(t, err, cause)
	}
}

// Each block of a fused tensor's scales has its own number, which every weight under it must get.
func TestFusedFP8ExpertsGetTheirOwnScales(t *testing.T) {
	const name, experts, width, hidden = "model.language_model.layers.0.mlp.experts.gate_up_proj", 3, 160, 200
	config := shapes.Config("qwen3.6-35b-a3b", fmt.Sprintf(`"num_hidden_layers": 1, "vocab_size": 8, "hidden_size": %d,
		"num_experts": %d, "num_experts_per_tok": 1, "moe_intermediate_size": %d`, hidden, experts, width))
	all := map[string]tensor{}
	for _, w := range must(model.Build(config)).Program.Weights {
		for _, p := range slices.Concat([][]graph.Piece{{graph.Whole(w.Name, w.Shape...)}}, w.Layouts)[len(w.Layouts)] {
			all[strings.Replace(p.Tensor, "model.", "model.language_model.", 1)] = tensor{DType: "BF16", Shape: p.Shape}
		}
	}
	all[name], all[name+"_scale_inv"] = tensor{DType: "F8_E4M3", Shape: all[name].Shape},
		tensor{DType: "F32", Shape: []int{experts, 3, 2}}
	dir := writeSparse(t, config, all)
	for _, path := range must(filepath.Glob(filepath.Join(dir, "*.safetensors"))) {
		file := must(os.ReadFile(path))
		var header map[string]tensor
		end := 8 + int(binary.LittleEndian.Uint64(file))
		_ = json.Unmarshal(file[8:end], &header)
		if header[name+"_scale_inv"].Shape != nil {
			for i := range experts * 3 * 2 {
				arith.F32.Store(file[end+header[name+"_scale_inv"].Offsets[0]:], i, float32(i))
			}
			must(0, os.WriteFile(path, file, 0o600))
		}
	}

	expertWeights := slices.DeleteFunc(must(open(t, dir)).Program.Weights,
		func(w *graph.Weight) bool { return w.Scales == nil })
	if len(expertWeights) != 2 {
		t.Fatalf("%d weights are FP8", len(expertWeights))
	}
	for part, w := range expertWeights {
		scales := must(w.Scales.Floats())
		grid := w.ScaleGrid()
		for n := range experts * width * hidden {
			e := n / hidden / width
			row := n / hidden % width
			column := n % hidden
			if got, want := scales[grid.Index(e, row, column)],
				(e*3+(part*width+row)/128)*2+column/128; got != float32(want) {
				t.Fatalf("part %d of expert %d has scale number %v at [%d, %d], want %d", part, e, got, row,
					column, want)
			}
		}
	}
}
