package model_test

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/testenv"
)

// A checkpoint with more than manyTensors takes several seconds to write and to open.
const manyTensors = 100_000

func releasedConfig(t *testing.T, release string) []byte {
	return must(checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))).Config
}

func (t tensor) bytes() int { return sizes[t.DType] * (&graph.Weight{Shape: t.Shape}).Len() }

// publishedTensors unfolds a release's list of tensors, and checks it against the published totals.
func publishedTensors(t *testing.T, release string) map[string]tensor {
	var list struct {
		Count   int
		Bytes   int `json:"total_size"`
		Tensors []struct {
			tensor
			Name   string
			Layers []int
			Parts  int
		}
	}
	path := testenv.Data(t, filepath.Join("released", release, "tensors.json"))
	must(0, json.Unmarshal(must(os.ReadFile(path)), &list))
	all := map[string]tensor{}
	total := 0
	for _, group := range list.Tensors {
		if group.Layers == nil {
			group.Layers = []int{0}
		}
		for _, layer := range group.Layers {
			name := strings.Replace(group.Name, "{L}", strconv.Itoa(layer), 1)
			for part := range max(group.Parts, 1) {
				all[strings.Replace(name, "{N}", strconv.Itoa(part), 1)] = group.tensor
				total += group.bytes()
			}
		}
	}
	if len(all) != list.Count || total != list.Bytes {
		t.Fatalf("the list has %d tensors of %d bytes", len(all), total)
	}
	return all
}

// withQuantizationConfig declares block FP8 in a BF16 release's config. It excludes the modules that the list of
// tensors leaves in BF16, as Qwen's configs do.
func withQuantizationConfig(config []byte, tensors map[string]tensor) []byte {
	var excluded []string
	for name, entry := range tensors {
		if module, ok := strings.CutSuffix(name, ".weight"); ok && entry.DType == "BF16" {
			excluded = append(excluded, module)
		}
	}
	var settings map[string]any
	must(0, json.Unmarshal(config, &settings))
	settings["quantization_config"] = map[string]any{"quant_method": "fp8", "weight_block_size": []int{128, 128},
		"modules_to_not_convert": excluded}
	return must(json.Marshal(settings))
}

func TestPublishedFP8ListsBindAndHaveThePredictedSizes(t *testing.T) {
	for release, configOf := range map[string]string{
		"zai-org--GLM-5.3":             "zai-org--GLM-5.2-FP8",
		"zai-org--GLM-5.3-Flash":       "zai-org--GLM-5.3-Flash",
		"Qwen--Qwen3.8-27B-FP8":        "Qwen--Qwen3.8-27B",
		"Qwen--Qwen3.6-35B-A3B-FP8":    "Qwen--Qwen3.6-35B-A3B",
		"Qwen--Qwen3.8-Flash-Next-FP8": "Qwen--Qwen3.8-Flash-Next",
	} {
		t.Run(release, func(t *testing.T) {
			tensors := publishedTensors(t, release)
			if len(tensors) > manyTensors && !testenv.Long() {
				t.Skip("only the long tests bind so many tensors")
			}
			config := releasedConfig(t, configOf)
			if strings.HasPrefix(release, "Qwen") {
				config = withQuantizationConfig(config, tensors)
			}
			weights := must(must(checkpoint.Open(writeSparse(t, config, tensors))).Weights())
			defer weights.Close()
			m := must(model.Build(config))
			must(0, m.Bind(weights))
			must(0, m.AddMTP(weights))
			loaded := func() float64 { return float64(m.Program.WeightBytes() + m.Program.DraftBytes()) }
			tower := 0
			if m.HasTower() {
				tower = must(m.Vision(weights)).Program.WeightBytes()
			}
			files := 0
			for _, entry := range tensors {
				files += entry.bytes()
			}
			bound := loaded()
			m.AssumeFormats()
			t.Logf("%d bytes in the files, %.0f bound and %.0f predicted", files-tower, bound, loaded())
			if math.Abs(bound/float64(files-tower)-1) > 0.001 || math.Abs(loaded()/bound-1) > 0.001 {
				t.Error("the sizes differ")
			}
		})
	}
}

// unquantizedTensors returns the tensors that a config's text model would have in BF16.
func unquantizedTensors(m *model.Model) map[string]tensor {
	all := map[string]tensor{}
	for _, w := range m.Program.Weights {
		pieces := []graph.Piece{graph.Whole(w.Name, w.Shape...)}
		if w.Layouts != nil {
			pieces = w.Layouts[0]
		}
		for _, p := range pieces {
			all[p.Tensor] = tensor{DType: "BF16", Shape: p.Shape}
		}
	}
	return all
}

// The patterns say which modules each release quantizes. They were written from the configs, which say it differently.
func TestQuantizedConfigsGiveTheTrueSizes(t *testing.T) {
	const (
		none      = `^$`
		every     = `layers.*_proj\.`
		attention = `self_attn\.._proj|in_proj_(qkv|z)|out_proj`
	)
	for release, c := range map[string]struct{ blockFP8, tensorFP8, nvfp4 string }{
		"Qwen--Qwen3-32B-FP8":                  {every, none, none},
		"Qwen--Qwen3-32B-FP8-Static-PerTensor": {none, every, none},
		"nvidia--Llama-3.1-70B-Instruct-FP8":   {none, every, none},
		"nvidia--Qwen3-235B-A22B-NVFP4":        {none, none, every},
		"nvidia--Qwen3.5-397B-A17B-NVFP4":      {none, none, `\.experts\.`},
		"nvidia--GLM-5.2-NVFP4":                {none, none, `\.experts\.`},
		"nvidia--Qwen3.6-27B-NVFP4":            {none, attention, `mlp.*_proj|lm_head`},
		"nvidia--Qwen3.6-35B-A3B-NVFP4":        {none, attention, `mlp.*_proj|lm_head`},
	} {
		t.Run(release, func(t *testing.T) {
			blockFP8 := regexp.MustCompile(c.blockFP8)
			tensorFP8 := regexp.MustCompile(c.tensorFP8)
			nvfp4 := regexp.MustCompile(c.nvfp4)
			config := releasedConfig(t, release)
			m := must(model.Build(config))
			stored := map[string]tensor{}
			want := 0 // In memory, a tensor's single scale is repeated for each output.
			for name, entry := range unquantizedTensors(m) {
				outputs := entry.Shape[0]
				inputs := entry.Shape[len(entry.Shape)-1]
				scalar := tensor{DType: "F32", Shape: []int{}}
				switch {
				case blockFP8.MatchString(name):
					entry.DType = "F8_E4M3"
					stored[name+"_scale_inv"] = tensor{DType: "BF16", Shape: []int{outputs / 128, inputs / 128}}
					want += outputs / 128 * inputs / 128 * 4
				case tensorFP8.MatchString(name):
					entry.DType = "F8_E4M3"
					stored[name+"_scale"] = scalar
					want += 4 * outputs
				case nvfp4.MatchString(name):
					entry = tensor{DType: "U8", Shape: []int{outputs, inputs / 2}}
					stored[name+"_scale"] = tensor{DType: "F8_E4M3", Shape: []int{outputs, inputs / 16}}
					stored[name+"_scale_2"] = scalar
					want += outputs*inputs/16 + 4*outputs
				}
				stored[name] = entry
				want += entry.bytes()
			}
			m.AssumeFormats()
			got := []int{m.Program.WeightBytes()}
			if len(stored) <= manyTensors || testenv.Long() {
				got = append(got, must(open(t, writeSparse(t, config, stored))).Program.WeightBytes())
			}
			t.Logf("%d bytes", want)
			if slices.Min(got) != want || slices.Max(got) != want {
				t.Errorf("the predicted and the bound sizes are %d", got)
			}
		})
	}
}
