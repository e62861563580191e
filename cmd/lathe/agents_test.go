package main

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"lathe/internal/backend/cuda/cudatest"
)

// ask completes a prompt that starts with letter. It returns the reply's choices, and the number of
// prompt tokens that came from the cache.
func (p *process) ask(t *testing.T, letter string, more object) (string, int64) {
	request := object{"prompt": strings.Repeat(letter+" or not ", 18), "seed": 7, "logprobs": 3, "ignore_eos": true,
		"max_tokens": 4}
	maps.Copy(request, more)
	status, reply := p.complete(t, request)
	if status != http.StatusOK {
		t.Fatalf("got %s", reply)
	}
	return reply.Get("choices").Raw, reply.Get("usage.prompt_tokens_details.cached_tokens").Int()
}

func TestAnEvictedContextComesBackFromTheHostWithTheSameBits(t *testing.T) {
	for _, device := range []string{"cpu", "cuda"} {
		t.Run(device, func(t *testing.T) {
			if device == "cuda" {
				cudatest.Emulate(t)
			}
			// The cache has 12 pages, and a prompt takes 11.
			p := serve(t, tinyModel(t, "qwen3"), append(smallSteps, "--device", device, "--max-model-len", "192",
				"--kv-cache-memory-bytes", map[string]string{"cpu": "60K", "cuda": "48K"}[device],
				"--kv-offloading-size", "0.001")...)
			want, _ := p.ask(t, "a", nil)
			p.ask(t, "b", nil)
			if got, cached := p.ask(t, "a", nil); got != want || cached != 160 {
				t.Errorf("%d tokens were reused; got %s, want %s", cached, got, want)
			}
			p.awaitMetric(t, "lathe_prefix_cache_restored_total", `1\d\d`)
			if _, cached := p.ask(t, "b", object{"cache_salt": "other"}); cached != 0 {
				t.Errorf("another tenant reused %d tokens", cached)
			}
		})
	}
}

func TestTheDiskCacheSurvivesARestartAndItsErrorsCostOnlyTime(t *testing.T) {
	model, dir := tinyModel(t, "qwen3"), t.TempDir()
	plain, _ := serve(t, model).ask(t, "a", nil)
	restart := func(why string, want int64, flags ...string) {
		t.Helper()
		p := serve(t, model, append(flags, "--kv-disk-cache", dir)...)
		defer p.stop(t)
		if got, cached := p.ask(t, "a", nil); cached != want || got != plain && len(flags) == 0 {
			t.Errorf("%s: %d tokens were reused, want %d; got %s", why, cached, want, got)
		}
		hits := regexp.MustCompile(fmt.Sprintf(`cached_by_source_total\{.*source="disk"\} %d\n`, want))
		if !hits.Match(p.get(t, "/metrics")) || want > 0 && p.metric(t, "lathe_disk_cache_used_bytes") == 0 {
			t.Errorf("%s: the metrics are %s", why, p.get(t, "/metrics"))
		}
	}
	restart("at first", 0)
	restart("after a restart", 160)
	restart("with another format", 0, "--dtype", "float32")

	files, _ := filepath.Glob(filepath.Join(dir, "*", "*"))
	for _, file := range files {
		must(t, os.Truncate(file, 1000))
	}
	restart("after damage", 0)

	// A server that is killed has written what it had when it was last idle.
	must(t, os.RemoveAll(dir))
	p := serve(t, model, "--kv-disk-cache", dir)
	p.ask(t, "a", nil)
	for files = nil; len(files) < 10; files, _ = filepath.Glob(filepath.Join(dir, "*", "*[0-9a-f]")) {
		time.Sleep(time.Millisecond)
	}
	if other := serve(t, model, "--kv-disk-cache", dir); !strings.Contains(other.log, "another server") {
		t.Errorf("a second server logged %s", other.log)
	}
	must(t, p.Process.Signal(syscall.SIGKILL))
	_ = p.Wait()
	restart("after a kill", 160)

	weights := filepath.Join(model, "model.safetensors")
	data, err := os.ReadFile(weights)
	must(t, err)
	data[len(data)-9000] ^= 1
	must(t, os.WriteFile(weights, data, 0o600))
	restart("with one bit of the weights changed", 0, "--threads", "1")

	dir = weights // no folder can be made there
	restart("with nowhere to write", 0, "--threads", "1")
}

func TestAFullQueueAnswers429(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type": "llama", "vocab_size": 300,
		"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
		"max_position_embeddings": 400000}`), 0o600))
	p := serve(t, dir, "--load-format", "dummy", "--max-num-queued-reqs", "1")
	endless := p.post(t, object{"prompt": "x", "max_tokens": 300_000, "stream": true})
	refusal := p.post(t, object{"prompt": "x", "stream": true})
	defer refusal.Body.Close()
	if refusal.StatusCode != http.StatusTooManyRequests || refusal.Header.Get("Retry-After") == "" {
		t.Errorf("got %v", refusal)
	}
	must(t, endless.Body.Close())
	p.awaitMetric(t, "vllm:num_requests_running", "0")
	p.ask(t, "a", object{"priority": -3, "prompt_cache_key": "k"})
}

func TestPlanTimesThisMachine(t *testing.T) {
	out, _ := exec.Command(binary, "plan", tinyModel(t, "qwen3_5"), "--gpu", "cpu", "--workload", "fixed",
		"--input-len", "99", "--output-len", "9").CombinedOutput()
	if !regexp.MustCompile(`Lathe +[1-9]\d*\.\d`).Match(out) {
		t.Errorf("got %s", out)
	}
}

func TestPlanNeedsOnlyAConfig(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type": "qwen3", "hidden_size": 5120,
		"intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8,
		"max_position_embeddings": 40960}`), 0o600))
	for args, want := range map[string]string{
		"--duration 2m --ablation":                                      `(?s)^Estimates for 1 × H100.*fits: 61 GiB of weights.*without holding +\d+\.\d.*baseline +\d+\.\d`,
		"--gpu b200 --gpus 8 --tensor-parallel-size 8 --workload fixed": `(?s)fits: 7\.\d GiB.*64 requests of 1024 input and 1024 output tokens, 32 at a time`,
		"--gpu-memory-utilization 0.7":                                  `does not fit.*raise --gpu-memory-utilization`,
		"--max-model-len 4096":                                          `needs a context of 5612.*lower --scale`,
		"--workload trace --dataset-path nothing.json":                  `nothing\.json`,
		"--gpus 8 -tp 4 -dcp=1 -ep --workload none":                     `(?s)fits: 15 GiB`,
		"--gpu t4": `must be one of .*"h100".*"cpu"`,
		"--gpu a100 --host-memory 20Gi --workload none":         `(?s)1 × A100.*offloaded to 5\.0 GiB.*taken to have 20 GiB`,
		"--gpu l40s --gpus 2 --host-memory 0.5 --workload none": `(?s)2 × L40S.*taken to have 512 MiB`,
		"--host-memory 256GB":                                   `"256GB" is not a positive number of GiB`,
		"--gpu cpu --host-memory 8":                             `do not go with --gpu cpu`,
		"--calibration nothing.json":                            `--calibration: open nothing\.json`,
	} {
		out, _ := exec.Command(binary, append([]string{"plan", dir}, strings.Fields(args)...)...).CombinedOutput()
		if !regexp.MustCompile(want).Match(out) {
			t.Errorf("%s: got %s", args, out)
		}
	}
}
