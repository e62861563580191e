package main

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

// plantFaults gives the wgmma attention kernel faults that the environment switches on, so that one compilation serves
// them all. The emulator runs a kernel as host code. If PLANTED_PARENT is set, only that process's children fail.
func plantFaults(t *testing.T) {
	cudatest.Emulate(t)
	replaceKernel(t, "paged_attention_sm90.cu", "  release_next();\n", `  release_next();
  const auto planted = [](const char* fault) {
    const char* parent = host_getenv("PLANTED_PARENT");
    return host_getenv(fault) && (!parent || host_atoi(parent) == host_getppid());
  };
  if (planted("PLANTED_BITS")) scale *= 1.01f;
  if (planted("PLANTED_TRAP")) trap();
  if (planted("PLANTED_CRASH")) __builtin_trap();
  for (volatile bool hang = planted("PLANTED_HANG"); hang;) host_usleep(1000);
`)
	file := filepath.Join(os.Getenv(kernel.SourceVariable), "paged_attention_sm90.cu")
	source, err := os.ReadFile(file)
	must(t, err)
	must(t, os.WriteFile(file, append([]byte(`const char* host_getenv(const char*) asm("getenv");
int host_atoi(const char*) asm("atoi");
int host_getppid() asm("getppid");
int host_usleep(unsigned) asm("usleep");
`), source...), 0o600))
	forgetVerdicts(t)
}

// forgetVerdicts changes the kernels' source, which the cached verdicts and tunings depend on. No kernel includes the
// changed file, so none is compiled again.
func forgetVerdicts(t *testing.T) {
	must(t, os.WriteFile(filepath.Join(os.Getenv(kernel.SourceVariable), "unused.cuh"), []byte(rand.Text()), 0o600))
}

// wgmmaFlags give the tiny Llama heads that suit the wgmma attention kernel, on two ranks.
var wgmmaFlags = []string{"--load-format", "dummy", "--hf-overrides", `{"head_dim": 64, "num_hidden_layers": 1}`,
	"-tp", "2", "--max-num-batched-tokens", "8", "--max-num-seqs", "1", "--max-model-len", "40",
	"--speculative-config.method", "none"}

const (
	probedLine    = "in a child process"
	refusedLine   = `its slower twin serves instead; replies are unchanged family="wgmma attention"`
	restartedLine = "restarting with its slower twin"
)

// expectLog wants each of some texts exactly once, or not at all if it starts with an exclamation mark.
func expectLog(t *testing.T, log string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		text, absent := strings.CutPrefix(text, "!")
		if count := strings.Count(log, text); count > 1 || (count == 0) != absent {
			t.Errorf("%q appears %d times in\n%s", text, count, log)
		}
	}
}

func TestAFaultyFastKernelEndsInItsTwin(t *testing.T) {
	plantFaults(t)
	t.Setenv("EMULATOR_GPUS", "2")
	dir := tinyModel(t, "llama")
	// start returns the log of a server that has given a reply.
	start := func(t *testing.T, flags ...string) (log, reply string) {
		p := serve(t, dir, slices.Concat(wgmmaFlags, flags)...)
		defer p.stop(t)
		_, body := p.complete(t, object{"prompt": "to be or not", "seed": 7, "logprobs": 3, "max_tokens": 2})
		if !body.Get("choices.0.logprobs").Exists() {
			t.Errorf("got %s", body)
		}
		return p.log, body.Get("choices").Raw
	}
	var want string
	expect := func(t *testing.T, flags []string, texts ...string) string {
		t.Helper()
		log, reply := start(t, flags...)
		if reply != want {
			t.Errorf("got  %s\nwant %s", reply, want)
		}
		expectLog(t, log, texts...)
		return log
	}
	const onlyTwin = "prefill_attention=mma.sync\n"

	t.Run("off", func(t *testing.T) {
		t.Setenv("PLANTED_TRAP", "1")
		var log string
		log, want = start(t, "--no-fast-kernels")
		expectLog(t, log, onlyTwin, "!wgmma")
	})
	t.Run("correct", func(t *testing.T) {
		expect(t, nil, probedLine, "prefill_attention=", "!slower twin")
		expect(t, nil, "!"+probedLine, "!slower twin")

		// Whatever the tuner has chosen and cached, the flag must rule the kernel out.
		t.Setenv("PLANTED_TRAP", "1")
		expect(t, []string{"--no-fast-kernels"}, onlyTwin, "!wgmma")
	})
	for fault, cause := range map[string]string{"BITS": "gave different bits", "TRAP": "failed: ",
		"CRASH": "crashed the child", "HANG": "did not end within 2s"} {
		var flags []string
		if fault == "HANG" {
			flags = []string{"--fast-kernel-timeout", "2s"}
		}
		t.Run(fault, func(t *testing.T) {
			forgetVerdicts(t)
			t.Setenv("PLANTED_"+fault, "1")
			log := expect(t, flags, probedLine, refusedLine, cause, onlyTwin, "!"+restartedLine)
			if fault != "BITS" {
				return
			}
			expect(t, nil, "!"+probedLine, refusedLine, cause, onlyTwin, "!"+restartedLine)

			// The damage leaves valid JSON, which says that the kernel was not refused.
			file := regexp.MustCompile(`to_retry_delete=(\S+)`).FindStringSubmatch(log)[1]
			text, err := os.ReadFile(file)
			must(t, err)
			must(t, os.WriteFile(file, []byte(strings.Replace(string(text), "Refusal", "Refusa1", 1)), 0o600))
			expect(t, nil, probedLine, refusedLine, onlyTwin)
		})
		if fault == "CRASH" || fault == "HANG" && !testenv.Long() {
			continue
		}
		t.Run(fault+" after the probe", func(t *testing.T) {
			forgetVerdicts(t)
			t.Setenv("PLANTED_"+fault, "1")
			t.Setenv("PLANTED_PARENT", fmt.Sprint(os.Getpid()))
			log := expect(t, flags, probedLine, refusedLine, onlyTwin)
			if !strings.Contains(log, restartedLine) {
				t.Errorf("the server did not restart: %s", log)
			}
		})
	}
	t.Run("no compilation", func(t *testing.T) {
		replaceKernel(t, "paged_attention_sm90.cu", "#include", "#include \"missing.cuh\"\n#include")
		forgetVerdicts(t)
		expect(t, nil, refusedLine, "could not be compiled", onlyTwin)
	})
}

// A probingServer is a server whose child is about to hang in a kernel.
type probingServer struct {
	*exec.Cmd
	log   *bufio.Reader
	child *ps.Process
}

func startProbing(t *testing.T, dir string) probingServer {
	s := probingServer{Cmd: exec.CommandContext(t.Context(), binary,
		slices.Concat([]string{"serve", dir, "--port", "0", "--fast-kernel-timeout", "10m"}, wgmmaFlags)...)}
	pipe, err := s.StderrPipe()
	must(t, err)
	must(t, s.Start())
	t.Cleanup(func() { _ = s.Wait() }) // the test's context has killed it
	s.log = bufio.NewReader(pipe)
	s.readUntil(t, probedLine)
	server, err := ps.NewProcess(int32(s.Process.Pid))
	must(t, err)
	await(t, "the child has started", func() bool {
		children, _ := server.Children()
		if len(children) > 0 {
			s.child = children[0]
		}
		return s.child != nil
	})
	// The emulator maps a kernel when it loads it, and a child loads nothing before it has read its job.
	await(t, "the child has loaded a kernel", func() bool {
		mappings, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", s.child.Pid))
		return strings.Contains(string(mappings), "memfd:kernel")
	})
	return s
}

func (s probingServer) readUntil(t *testing.T, text string) (log string) {
	t.Helper()
	for !strings.Contains(log, text) {
		line, err := s.log.ReadString('\n')
		log += line
		if err != nil {
			t.Fatalf("the log ended without %q: %s", text, log)
		}
	}
	return log
}

// Each start must probe again, which shows that no interruption has left a verdict.
func TestAnInterruptedProbeLeavesNoChildAndNoVerdict(t *testing.T) {
	plantFaults(t)
	t.Setenv("EMULATOR_GPUS", "2")
	t.Setenv("PLANTED_HANG", "1")
	dir := tinyModel(t, "llama")

	s := startProbing(t, dir)
	must(t, s.child.Kill()) // as the kernel does when memory runs out
	expectLog(t, s.readUntil(t, "address="), "could not be probed", "prefill_attention=mma.sync\n", "!"+refusedLine)

	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		s := startProbing(t, dir)
		began := time.Now()
		must(t, s.Process.Signal(signal))
		_ = s.Wait() // a start that is interrupted fails
		if took := time.Since(began); took > 5*time.Second {
			t.Errorf("after %v, the server took %v to end", signal, took)
		}
		await(t, "the child has ended", func() bool {
			status, err := s.child.Status()
			return err != nil || slices.Contains(status, ps.Zombie)
		})
	}
}

func TestCheckReportsEachFamilyOfFastKernels(t *testing.T) {
	plantFaults(t)
	t.Setenv("PLANTED_TRAP", "1")
	expect := func(instruction, attention, groupedGEMM string) string {
		t.Helper()
		out, report, passed := runCheck(t, "--quick", "--only", "fast-kernels")
		for family, want := range map[string]string{" attention": attention, " grouped GEMM": groupedGEMM} {
			family = instruction + family
			got := report.Get(`checks.0.fast_kernels.#(family=="` + family + `").status`).Str
			if !passed || got != want || !strings.Contains(out, family+": "+want) {
				t.Errorf("%s should be %s in %s and %s", family, want, out, report)
			}
		}
		return out
	}
	if out := expect("wgmma", "refused", "in use"); !strings.Contains(out, "rows of the attention 2/1×128 failed") {
		t.Errorf("got %s", out)
	}
	t.Setenv("EMULATOR_MEGABYTES", "32") // cuBLASLt's workspace takes it all
	expect("wgmma", "not probed", "not probed")

	// The emulator cannot load Triton's PTX, and neither can an old driver.
	t.Setenv("EMULATOR_MEGABYTES", "4096")
	t.Setenv("EMULATOR_CAPABILITY", "100")
	out := expect("tcgen05", "refused", "refused")
	expectLog(t, out, "wgmma attention: not for this card", "tcgen05 attention: refused: it could not be compiled or loaded")
}

// Only the tower has heads that suit the kernel.
func TestTheTowersOfAllEnginesFallBackTogether(t *testing.T) {
	if !testenv.Long() {
		t.Skip("it compiles many kernels; set LATHE_TEST_LONG")
	}
	plantFaults(t)
	t.Setenv("EMULATOR_GPUS", "2")
	t.Setenv("PLANTED_TRAP", "1")
	dir, reference := visionModel(t, "qwen3_5")
	look := func(flags ...string) (log, reply string) {
		p := serve(t, dir, slices.Concat(smallSteps, flags, []string{"-dp", "2", "--load-format", "dummy",
			"--speculative-config.method", "none", "--max-model-len", "500",
			"--hf-overrides", `{"vision_config": {"hidden_size": 64, "num_heads": 1, "depth": 1}}`})...)
		defer p.stop(t)
		_, body := p.nextToken(t, reference.Get("messages").Raw, nil)
		return p.log, body.Get("choices.0.logprobs").Raw
	}
	_, want := look("--no-fast-kernels")
	log, got := look()
	if got != want || got == "" {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	expectLog(t, log, probedLine, refusedLine, "attention 1/1×64", "in the vision tower", "!"+restartedLine)
}
