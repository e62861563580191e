package model_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/testenv"
)

// largeModelsVariable turns on the test below, which downloads 9 GB and takes 7 GB of memory.
const largeModelsVariable = "LATHE_TEST_LARGE_MODELS"

func TestLargeReleasedModelsMatchTransformers(t *testing.T) {
	if os.Getenv(largeModelsVariable) == "" {
		t.Skipf("set %s=1 to download and run them", largeModelsVariable)
	}
	for name, release := range map[string]string{
		"smollm3-3b":           "HuggingFaceTB/SmolLM3-3B",
		"granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
	} {
		t.Run(name, func(t *testing.T) {
			var want reference
			must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", name+".json"))), &want))
			theirs, _ := transformersBF16Error(t)
			dir := testenv.Model(t, release)
			m := must(open(t, dir))
			wantDecisions(t, m.Type, settingsOf(must(os.ReadFile(filepath.Join(dir, "config.json")))))

			for _, cache := range []arith.DType{arith.F32, arith.BF16} {
				t.Run(cache.String(), func(t *testing.T) { // so that each engine's memory is freed before the next
					found := compare(t, setup{threads: 2, rows: 128, pages: 10, cache: cache}.start(t, m), want)
					t.Logf("%d tokens: %v; transformers in BF16 has a mean of %.1e", len(want.Tokens), found, theirs)
					if cache == arith.F32 && !(found.worst <= 1e-3) {
						t.Error("the error is too large")
					}
					if !(found.mean < theirs) {
						t.Error("the mean error is not below that of transformers in BF16")
					}
				})
			}
		})
	}
}

// quantizedModelsVariable turns on the test below. It names a folder that has the subfolders nvfp4 and int4, in which
// tools/quantize_checkpoint.py has quantized HuggingFaceTB/SmolLM2-1.7B-Instruct.
const quantizedModelsVariable = "LATHE_TEST_QUANTIZED_MODELS"

func TestAQuantizedReleaseMatchesTransformers(t *testing.T) {
	root := os.Getenv(quantizedModelsVariable)
	if root == "" {
		t.Skipf("set %s to the folder of the quantized models", quantizedModelsVariable)
	}
	for _, format := range []string{"nvfp4", "int4"} {
		var want reference
		path := filepath.Join("testdata", "quantized", "smollm2-1.7b-"+format+".json")
		must(0, json.Unmarshal(must(os.ReadFile(path)), &want))
		for _, cache := range []arith.DType{arith.F32, arith.BF16} {
			t.Run(format+"/"+cache.String(), func(t *testing.T) {
				m := must(open(t, filepath.Join(root, format)))
				found := compare(t, setup{threads: 2, rows: 128, pages: 10, cache: cache}.start(t, m), want)
				t.Logf("%d tokens: %v", len(want.Tokens), found)
				if cache == arith.F32 && !(found.worst <= 1e-3) || !(found.mean <= 0.03) {
					t.Error("the error is too large")
				}
			})
		}
	}
}
