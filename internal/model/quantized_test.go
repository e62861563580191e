package model_test

import (
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/model"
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

func eachQuantized(t *testing.T, test func(t *testing.T, name string, m *model.Model, want reference)) {
	var names []string
	for name := range quantizedFormats {
		names = append(names, "quantized/"+name)
	}
	slices.Sort(names)
	eachOf(t, names, func(t *testing.T, m *model.Model, want reference, _ bool) {
		test(t, t.Name()[strings.LastIndex(t.Name(), "/")+1:], m, want)
	})
}

func TestQuantizedCheckpointsMatchTransformers(t *testing.T) {
	eachQuantized(t, func(t *testing.T, name string, m *model.Model, want reference) {
		if got := strings.Join(m.Formats(), ", "); got != quantizedFormats[name] {
			t.Errorf("the formats are %s", got)
		}
		found := compare(t, setup{rows: 64, pages: 20, cache: arith.F32}.start(t, m), want)
		t.Log(found)
		if !(found.worst <= 1e-3) {
			t.Error("the error is too large")
		}
	})
}

func TestTheConfigPredictsEachWeightsFormat(t *testing.T) {
	eachQuantized(t, func(t *testing.T, name string, m *model.Model, _ reference) {
		if strings.HasPrefix(name, "compressed") {
			m = withMTP(t, "quantized/"+name)
		}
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
