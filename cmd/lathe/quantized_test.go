package main

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

func TestAQuantizedCheckpointIsServedAndItsFormatsAreLoggedOnce(t *testing.T) {
	dir := tinyModel(t, "quantized/modelopt-mixed")
	for flags, notes := range map[string]int{"--quantization modelopt_fp4": 1, "--load-format dummy": 0} {
		p := serve(t, dir, strings.Fields(flags)...)
		status, reply := p.complete(t, object{"prompt": "a"})
		if status != http.StatusOK || strings.Count(p.log, `formats="FP8 per tensor, NVFP4"`) != 1 ||
			strings.Count(p.log, "scales for quantized activations are not needed") != notes {
			t.Errorf("with %s, the server answered %s after %s", flags, reply, p.log)
		}
		p.stop(t)
	}
	expectStartRefused(t, []string{dir, "--quantization", "awq"}, "--quantization", "modelopt")
}

// The first server runs without speculation, and the later ones draft.
func TestQuantizedCheckpointsKeepTheirRepliesOnTwoRanksAcrossARestart(t *testing.T) {
	devices := []string{"cpu"}
	if testenv.Long() {
		devices = append(devices, "cuda")
	}
	for name, drafter := range map[string]string{"compressed-mla": "mtp", "awq-moe": "self"} {
		for _, device := range devices {
			t.Run(name+"/"+device, func(t *testing.T) {
				if device == "cuda" {
					cudatest.Emulate(t)
					t.Setenv("EMULATOR_GPUS", "2")
				}
				model := tinyModel(t, "quantized/"+name)
				flags := slices.Concat(smallSteps,
					[]string{"--device", device, "-tp", "2", "--kv-disk-cache", t.TempDir(), speculative})
				drafting := append(slices.Clone(flags), `{"method": "`+drafter+`", "num_speculative_tokens": 2}`)
				request := object{"prompt": strings.Repeat("a bad cab ", 10), "max_tokens": 12}

				p := serve(t, model, append(flags, `{"method": "none"}`)...)
				want, _ := p.ask(t, "a", request)
				p.stop(t)
				var cached int64
				for range 2 { // an MTP head has pages of its own, which only the first of these can write
					p = serve(t, model, drafting...)
					var got string
					if got, cached = p.ask(t, "a", request); got != want {
						t.Errorf("got %s, want %s", got, want)
					}
					p.awaitMetric(t, "vllm:spec_decode_num_draft_tokens_total", `[1-9]\d*`)
					p.stop(t)
				}
				if cached == 0 {
					t.Error("the disk cache served nothing")
				}
			})
		}
	}
}
