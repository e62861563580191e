package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"lathe/internal/testenv"
)

// The settings in the file are those of vLLM's recipe for Blackwell. Hopper's lacks only the FP8 cache.
func TestGPTOSSStartsWithTheFlagsOfItsRecipe(t *testing.T) {
	config := filepath.Join(t.TempDir(), "recipe.yaml")
	must(t, os.WriteFile(config, []byte("kv-cache-dtype: fp8\nno-enable-prefix-caching: true\n"+
		"max-cudagraph-capture-size: 2048\nmax-num-batched-tokens: 8192\nstream-interval: 20\n"), 0o600))
	for _, flags := range []string{
		"--config " + config + " --tensor-parallel-size 1 --tool-call-parser openai --enable-auto-tool-choice",
		"--tensor_parallel_size 4 --max-model-len 512 --max-num-batched-tokens 10240 --max-num-seqs 128 " +
			"--gpu-memory-utilization 0.85 --no-enable-prefix-caching",
	} {
		p := serve(t, tinyModel(t, "gpt_oss-mxfp4"), strings.Fields(flags)...)
		if status, reply := p.complete(t, object{"prompt": "a"}); status != http.StatusOK {
			t.Errorf("with %s, the answer is %s after %s", flags, reply, p.log)
		}
		p.stop(t)
	}
}

// A page has 16 tokens of 18 layers, which is 576 KiB. The longest context takes 8,192 pages for the layers with full
// attention, and 9 for the others. So the 16,384 pages of 9 GiB are just short of two contexts.
func TestPlanCountsOnlyTheWindowOfGPTOSSsSlidingLayers(t *testing.T) {
	out, err := exec.Command(binary, "plan", testenv.Data(t, "released/openai--gpt-oss-120b"), "--gpu", "h200",
		"--kv-cache-memory-bytes", "9G", "--workload", "none").CombinedOutput()
	for _, want := range []string{"61 GiB of weights", "holds 261,856 tokens: 2.0 contexts", "in at most 5.1 MiB"} {
		if err != nil || !strings.Contains(string(out), want) {
			t.Errorf("no %q in %s (%v)", want, out, err)
		}
	}
}
