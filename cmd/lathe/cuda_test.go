package main

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

// The emulator is slow, so steps are small.
var smallSteps = []string{"--max-num-batched-tokens", "16", "--max-num-seqs", "2"}

// replaceKernel makes one edit to a kernel, for the programs that the test starts.
func replaceKernel(t *testing.T, file, old, replacement string) {
	source, err := os.ReadFile(filepath.Join(testenv.Root(), "internal", "backend", "cuda", "kernel", "src", file))
	if err != nil || !strings.Contains(string(source), old) {
		t.Fatalf("%s no longer has %q (%v)", file, old, err)
	}
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, file), []byte(strings.Replace(string(source), old, replacement, 1)), 0o600))
	t.Setenv(kernel.SourceVariable, dir)
}

// withOnlyLibraries hides the emulator's other libraries from the programs that the test starts.
func withOnlyLibraries(t *testing.T, libraries ...string) {
	emulator, dir := cudatest.Emulate(t), t.TempDir()
	for _, name := range libraries {
		must(t, os.Symlink(filepath.Join(emulator, name), filepath.Join(dir, name)))
	}
	t.Setenv(driver.LibrariesVariable, dir)
	t.Setenv(kernel.CacheVariable, dir)
}

func TestAGPUIsUsedWhereThereIsOneAndGivesTheCPUsRepliesInFloat32(t *testing.T) {
	cudatest.Emulate(t)
	dir, flags := tinyModel(t, "qwen3"), slices.Concat(smallSteps, []string{"--dtype", "float32"})
	request := object{"prompt": strings.Repeat("to be or not ", 3), "seed": 7, "logprobs": 3, "ignore_eos": true,
		"n": 2, "top_p": 0.9}
	_, want := serve(t, dir, append(flags, "--device", "cpu")...).complete(t, request)
	p := serve(t, dir, flags...)
	for range 2 { // the second copies a cached page
		if _, got := p.complete(t, request); got.Get("choices").Raw != want.Get("choices").Raw ||
			!got.Get("choices.1.logprobs").Exists() {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	for _, words := range []string{`kernels="emulated GPU, sm_90`, "exact but slow"} {
		if !strings.Contains(p.log, words) {
			t.Errorf("no %q in %s", words, p.log)
		}
	}
}

func TestTheCacheTakesWhatIsLeftOfTheGPUsShare(t *testing.T) {
	withOnlyLibraries(t, cudatest.Libraries[:2]...)
	t.Setenv("EMULATOR_MEGABYTES", "1000")
	t.Setenv("EMULATOR_CAPABILITY", "120")
	p := serve(t, tinyModel(t, "llama"), "--gpu-memory-utilization", "0.145", "--max-num-batched-tokens", "8",
		"--max-num-seqs", "8", "--max-model-len", "500")
	if !regexp.MustCompile(`(?s)only been emulated.*without cuBLASLt.*cache="BF16, 4096 tokens`).MatchString(p.log) {
		t.Errorf("the cache is not that of eight contexts: %s", p.log)
	}
	if _, reply := p.complete(t,
		object{"prompt": "hello", "max_tokens": 5, "ignore_eos": true}); reply.Get("usage.total_tokens").Int() != 10 {
		t.Errorf("got %s", reply)
	}
	// Of 129 MiB, 128 are allowed for the driver.
	expectStartRefused(t, []string{tinyModel(t, "llama"), "--gpu-memory-utilization", "0.129",
		"--max-num-batched-tokens", "8", "--kv-cache-memory-bytes", "1M"},
		"leaves only", "KiB")
}

func TestAnUnusableGPUEndsInOneMessage(t *testing.T) {
	dir := tinyModel(t, "llama")
	cuda := []string{dir, "--device", "cuda"}
	expectStartRefused(t, cuda, "no NVIDIA GPU", "driver")
	expectStartRefused(t, []string{dir, "--gpu-memory-utilization", "90"}, "at most 1")

	for _, c := range []struct {
		variable, value string
		args, words     []string
	}{
		{"EMULATOR_INIT_STATUS", "100", cuda, []string{"no NVIDIA GPU", "CUDA_VISIBLE_DEVICES"}},
		{"EMULATOR_INIT_STATUS", "803", []string{dir}, []string{"803", "reboot", "--device cpu"}},
		{"EMULATOR_VERSION", "12020", cuda, []string{"12.2", "driver 550"}},
		{"EMULATOR_VERSION", "12080", cuda, []string{"libnvrtc.so.12", "cuda-nvrtc"}},
		{"EMULATOR_CAPABILITY", "75", []string{dir}, []string{"7.5", "Ampere", "--device cpu"}},
		{"EMULATOR_CAPABILITY", "130", cuda, []string{"sm_130", "install a later one"}},
		{"EMULATOR_MEGABYTES", "100", cuda,
			[]string{"does not fit", "raise --gpu-memory-utilization", "smaller model"}},
		{kernel.SourceVariable, dir, cuda, []string{kernel.SourceVariable, "no .cu"}},
	} {
		t.Run(c.variable, func(t *testing.T) {
			cudatest.Emulate(t)
			t.Setenv(c.variable, c.value)
			expectStartRefused(t, c.args, c.words...)
		})
	}
	withOnlyLibraries(t, cudatest.Libraries[0])
	expectStartRefused(t, []string{dir}, "libnvrtc.so.13", "not found", driver.LibrariesVariable, "--device cpu")
}

func TestADeviceFaultFailsEveryRequestAndTheProcess(t *testing.T) {
	cudatest.Emulate(t)
	replaceKernel(t, "embed.cu", "  if (column >= width)",
		"  if (token == 99 && index == 0) out[1000][0] = {};\n  if (column >= width)")
	p := serve(t, tinyModel(t, "llama"), smallSteps...)
	bystander := p.post(t, object{"prompt": []int{5}, "max_tokens": 500, "ignore_eos": true, "stream": true})
	defer bystander.Body.Close()
	p.awaitMetric(t, "vllm:num_requests_running", "1")

	if status, reply := p.complete(t, object{"prompt": []int{99}}); status < 500 ||
		!reply.Get("error.message").Exists() {
		t.Errorf("got %d %s", status, reply)
	}
	if events, _ := io.ReadAll(bystander.Body); !strings.Contains(string(events), `"error"`) {
		t.Errorf("the other stream ended with %s", events[max(0, len(events)-300):])
	}
	if health, err := http.Get(p.url + "/health"); err == nil && health.Body.Close() == nil &&
		health.StatusCode == http.StatusOK {
		t.Error("the server is still healthy")
	}
	log := p.laterLog()
	if err := p.Wait(); err == nil || !strings.Contains(log, "the device failed") ||
		!strings.Contains(log, "embed.cu") {
		t.Errorf("the server ended with %v: %s", err, log)
	}
}

// runCheck returns what lathe check printed and wrote, and whether it passed.
func runCheck(t *testing.T, args ...string) (string, gjson.Result, bool) {
	path := filepath.Join(t.TempDir(), "report.json")
	out, err := exec.CommandContext(t.Context(), binary,
		append([]string{"check", "--out", path}, args...)...).CombinedOutput()
	report, _ := os.ReadFile(path)
	return string(out), gjson.ParseBytes(report), err == nil
}

func TestCheckPassesOnTheCPU(t *testing.T) {
	out, report, passed := runCheck(t, "--only", "conformance/f16,invariance")
	if !passed || report.Get("[format_version,device.kind,checks.#.passed]").Raw != `[1,"cpu",[true,true,true]]` {
		t.Errorf("got %s and %s", out, report)
	}
	if out, _, passed := runCheck(t, "--only", "conform"); passed ||
		!strings.Contains(out, "choose from conformance/float32") {
		t.Errorf("got %s", out)
	}
}

func TestCheckSkipsChecksAndGroups(t *testing.T) {
	out, report, passed := runCheck(t, "--only", "conformance/f16,invariance", "--skip", "invariance")
	if !passed || report.Get("checks.#.name").Raw != `["conformance/f16"]` {
		t.Errorf("got %s and %s", out, report)
	}
	for skip, want := range map[string]string{"invariant": `no check "invariant"`, "invariance": "no check to run"} {
		out, _, passed := runCheck(t, "--only", "invariance", "--skip", skip)
		if passed || !strings.Contains(out, want) {
			t.Errorf("got %s", out)
		}
	}
}

func TestCheckGoesOnAfterAFaultAndAHang(t *testing.T) {
	cudatest.Emulate(t)
	replaceKernel(t, "paged_attention_plain.cu", "  await_inputs();\n", "  await_inputs();\n  out[-1][0] = {};\n")
	out, report, passed := runCheck(t, "--quick", "--only", "conformance/float32,kernels",
		"--skip", "kernels/prefill,kernels/key-gather")
	matmul := report.Get(`checks.1.steps.#(name%"prefill*").kernels.#(name%"gated*")`)
	if passed || report.Get("[device.nvrtc,checks.#.passed]").Raw != `["13.0",[false,true,true]]` ||
		!strings.Contains(out, "paged_attention_plain.cu:") ||
		matmul.Get("us").Num <= 0 || matmul.Get("cublas_us").Num <= 0 ||
		!strings.Contains(out, "1 of 3 checks failed") {
		t.Errorf("got %s and %s", out, report)
	}

	replaceKernel(t, "upload.cu", "  const Patch patch", "  for (volatile int i = 0; !i;) {}\n  const Patch patch")
	if out, report, passed := runCheck(t, "--quick", "--only", "invariance", "--timeout", "3s"); passed ||
		!strings.Contains(report.Get("checks.0.error").Str, "within 3s") {
		t.Errorf("got %s and %s", out, report)
	}
}

func TestEnginesOfSeveralRanksStartAlthoughTheirHostTierCannotBePinned(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_STUB", "1")
	t.Setenv("EMULATOR_GPUS", "4")
	t.Setenv("EMULATOR_PINNED_BYTES", "700000000")
	p := serve(t, tinyModel(t, "llama"),
		slices.Concat(smallSteps, []string{"-tp", "2", "-dp", "2", "--kv-offloading-size", "1"})...)
	if !strings.Contains(p.log, "going on with a smaller host tier") ||
		!strings.Contains(p.log, ` pinned of 1.0 GiB"`) {
		t.Errorf("the log has %s", p.log)
	}
}

func TestRanksWithoutAnyPinnedHostTierServeWithoutTheDiskCache(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "2")
	t.Setenv("EMULATOR_PINNED_BYTES", "60000000") // enough to load the model, but not for one block of the tier
	p := serve(t, tinyModel(t, "llama"), slices.Concat(smallSteps,
		[]string{"-tp", "2", "--kv-offloading-size", "1", "--kv-disk-cache", t.TempDir()})...)
	if !strings.Contains(p.log, `host_tier="0 B pinned of`) ||
		!strings.Contains(p.log, "serving without the disk cache") || strings.Contains(p.log, "disk_cache=") {
		t.Errorf("the log has %s", p.log)
	}
	if status, reply := p.complete(t, object{"prompt": "hello", "max_tokens": 2}); status != http.StatusOK {
		t.Errorf("got %s", reply)
	}
}

func TestTheCustomAllReduceChangesNoReply(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "2")
	dir := tinyModel(t, "llama")
	flags := slices.Concat(smallSteps, []string{"-tp", "2", "--speculative-config", `{"method": "ngram"}`})
	custom := slices.Concat(flags, []string{"--enable-custom-all-reduce"})
	request := object{"prompt": "to be or not", "seed": 7, "logprobs": 3, "ignore_eos": true, "max_tokens": 6}
	_, want := serve(t, dir, flags...).complete(t, request)
	_, got := serve(t, dir, custom...).complete(t, request)
	if got.Get("choices").Raw != want.Get("choices").Raw || !got.Get("choices.0.logprobs").Exists() {
		t.Errorf("got  %s\nwant %s", got, want)
	}

	expectStartRefused(t, slices.Concat([]string{dir, "--disable-custom-all-reduce"}, custom), "contradicts")
	t.Setenv("EMULATOR_PEER_ACCESS", "0")
	expectStartRefused(t, append([]string{dir}, custom...), "no peer-to-peer access", "leave out --enable-custom")
}
