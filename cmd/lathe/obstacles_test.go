package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/model/shapes"
)

// mockHub serves models to the programs that the test starts. Each model also lists weights, which must not be
// requested. The returned function gives the paths requested so far.
func mockHub(t *testing.T, models map[string]map[string]string) (asked func() []string) {
	const commit = "0123456789012345678901234567890123456789"
	var mu sync.Mutex
	var paths []string
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		paths = append(paths, r.URL.Path)
		mu.Unlock()
		for name, files := range models {
			if strings.HasPrefix(r.URL.Path, "/api/models/"+name) {
				siblings := []object{{"rfilename": "model.safetensors"}}
				for file := range files {
					siblings = append(siblings, object{"rfilename": file})
				}
				_ = json.NewEncoder(w).Encode(object{"sha": commit, "siblings": siblings})
				return
			}
			if text, ok := files[path.Base(r.URL.Path)]; ok && strings.HasPrefix(r.URL.Path, "/"+name+"/") {
				w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(text))))
				w.Header().Set("X-Repo-Commit", commit)
				http.ServeContent(w, r, "", time.Time{}, strings.NewReader(text))
				return
			}
		}
		if strings.HasSuffix(r.URL.Path, ".safetensors") {
			t.Errorf("the weights were asked for: %s", r.URL.Path)
		}
		http.NotFound(w, r)
	}))
	t.Cleanup(hub.Close)
	t.Setenv("HF_ENDPOINT", hub.URL)
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	t.Setenv("HF_HUB_OFFLINE", "0")
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(paths)
	}
}

// expectFailure runs a command that must end in an error which matches a pattern.
func expectFailure(t *testing.T, command, pattern string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), binary, strings.Fields(command)...).CombinedOutput()
	if err == nil || !regexp.MustCompile(pattern).Match(out) {
		t.Errorf("%s: want %s, got %v and %s", command, pattern, err, out)
	}
}

func configFolder(t *testing.T, config []byte) string {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	return dir
}

func TestOtherFormatsAreRefusedBeforeTheirWeightsAreFetched(t *testing.T) {
	const llama = `{"model_type": "llama", "num_hidden_layers": 1`
	mockHub(t, map[string]map[string]string{
		"maker/modelopt": {"config.json": llama + "}",
			"hf_quant_config.json": `{"quantization": {"quant_algo": "W4A8_AWQ"}}`},
		"maker/gptq": {"config.json": llama + "}", "quantize_config.json": `{"bits": 3}`},
		"maker/e5m2": {"config.json": llama + `, "quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}`},
		"maker/tower": {"preprocessor_config.json": "{}",
			"config.json": `{"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 1}, "vision_config": {"deepstack_visual_indexes": [8]}}`},
	})
	for _, command := range []string{"serve --port 0 ", "plan "} {
		t.Setenv("HF_HUB_CACHE", t.TempDir()) // so that neither relies on what the other fetched
		expectFailure(t, command+"maker/modelopt", `hf_quant_config.json.*"W4A8_AWQ", which is not supported`)
		expectFailure(t, command+"maker/gptq", `quantize_config.json.*3 bits.*not supported`)
		expectFailure(t, command+"maker/e5m2", `fmt "e5m2"`)
	}
	expectFailure(t, "serve --port 0 maker/tower", `deepstack_visual_indexes.*--language-model-only`)
}

func TestAnUnsupportedArchitectureIsNamedFirstAndThenEveryOtherObstacle(t *testing.T) {
	const config = `{"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "quantization_config": {"quant_method": "quark"}}`
	const flags = " --port 0 --reasoning-parser granite --tool-call-parser pythonic --enable-lora --nonsense 1 --kv-cache-dtype fp8_e5m2 --load-format gguf"
	const first = `^lathe: error: \(1\) config.json: the architecture "NemotronHForCausalLM".* \(2\) .*quark`
	mockHub(t, map[string]map[string]string{"maker/other": {"config.json": config}})
	dir := configFolder(t, []byte(config))
	for _, model := range []string{dir, "maker/other"} {
		expectFailure(t, "serve "+model+flags,
			first+`.*--nonsense.*--enable-lora.*--kv-cache-dtype.*--load-format.*--reasoning-parser.*\(8\) --tool-call-parser.*\n$`)
	}
	expectFailure(t, "serve --port 0 --dtype half "+dir, first+`.*\(3\) --dtype half`)
	expectFailure(t, "plan "+dir, first)
	expectFailure(t, "serve maker/unknown --reasoning-parser granite", `^lathe: error: --reasoning-parser`)

	cudatest.Emulate(t)
	expectFailure(t, "serve --port 0 -tp 8 "+dir, first+`.*\(3\) .*need 8 GPUs`)
	expectFailure(t, "serve --port 0 -tp 8 --enable-lora "+dir, first+`.*--enable-lora.*\(4\) .*need 8 GPUs`)
}

func TestDataParallelCommandsAreToldOfTheLayoutsThatFit(t *testing.T) {
	glm := configFolder(t, shapes.Config("glm-5.3", ""))
	expectFailure(t, "plan "+glm+" --gpu h200 --gpus 8 --tensor-parallel-size 1 --enable-expert-parallel",
		`does not fit[^;]*; each[^;]* use -tp 8, which would fit`)

	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "8")
	serve := "serve " + glm + " --port 0 --load-format dummy -dp 8"
	t.Setenv("EMULATOR_MEGABYTES", "140000")
	expectFailure(t, serve, `does not fit[^;]*; each[^;]* in place of -tp 1 -dp 8 use -tp 8, which would fit\n$`)
	t.Setenv("EMULATOR_MEGABYTES", "280000")
	expectFailure(t, serve, `use -tp 8 or -tp 4 -dp 2, which would fit`)
	// The tokenizer is read after the model has been sized, and stops the start before the weights are made.
	args := strings.Fields(serve + " --enable-expert-parallel --tokenizer ./missing")
	out, _ := exec.Command(binary, args...).CombinedOutput()
	if !regexp.MustCompile(`(?s)asked="-tp 1 -dp 8" layout="-tp 8".*error: .*missing`).Match(out) {
		t.Errorf("with expert parallelism: %s", out)
	}
	t.Setenv("EMULATOR_MEGABYTES", "80000")
	expectFailure(t, serve, `use a smaller model\n$`)
}
