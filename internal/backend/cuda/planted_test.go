package cuda_test

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/check"
	"lathe/internal/testenv"
)

// Each mistake is made in a copy of the real source, and lathe check must then report its kind.
func TestPlantedBugsAreFound(t *testing.T) {
	for _, c := range []struct{ name, file, right, wrong, check, want string }{
		{name: "no barrier after a write", file: "rows_reduce.cuh", right: "  __syncthreads();\n",
			check: "conformance/float32",
			want:  `race with a \w+ by another thread in rows.* rows_reduce\.cuh:\d+`},
		{name: "no barrier between jobs", file: "softmax.cuh", right: "counter, jobs);\n  __syncthreads();",
			wrong: "counter, jobs);", check: "tensor-cores/attention", want: "race with a .* in paged_attention"},
		{name: "no barrier in the ring of weights", file: "moe_grouped_gemm.cu",
			right: "STAGES - 2>();\n    __syncthreads();", wrong: "STAGES - 2>();", check: "tensor-cores/fp8-heads",
			want: "in moe_grouped_gemm"},
		{name: "no warp barrier", file: "rope_and_cache.cu", right: "columns[i];\n    __syncwarp();",
			wrong: "columns[i];", want: `race with a \w+ by another thread in rope_and_cache`},
		{name: "lax wait for copies", file: "paged_attention.cu", right: "await_copies<0>", wrong: "await_copies<1>",
			want: "asynchronous copy is still filling"},
		{name: "no wait for the kernel ahead", file: "rope_and_cache.cu", right: "  await_inputs();\n",
			want: "before await_inputs in rope_and_cache"},
		{name: "no thread waits", file: "paged_attention_merge.cu", right: "  await_inputs();  // even with no job\n",
			want: "no thread of paged_attention_merge called await_inputs"},
		{name: "blocks share a row", file: "rope_angles.cu", right: "out[blockIdx.x][j]", wrong: "out[0][j]",
			want: "race with a write by another block in rope_angles"},
		{name: "past a global buffer", file: "upload.cu", right: "< patch.words", wrong: "<= patch.words",
			want: "out of the bounds of global memory in upload"},
		{name: "past shared memory", file: "paged_attention.cu", right: "(n + 1) % 2 * STAGE_BYTES",
			wrong: "(n + 3) * STAGE_BYTES", check: "invariance",
			want: "out of the bounds of shared memory"},
		{name: "past an array", file: "rope_and_cache.cu", right: "own[32 * i + lane] = columns[i]",
			wrong: "own[32 * i + lane] = columns[i + lane]", want: "out of the bounds of an array"},
		{name: "misaligned copy", file: "paged_attention.cu", right: "page += 8 * own", wrong: "page += 4 * own",
			want: "misaligned"},
		{name: "null pointer", file: "moe_grouped_gemm.cu", right: "(gemm.bias ? gemm.bias[",
			wrong: "(true ? gemm.bias[", check: "tensor-cores/fp8-heads", want: "not the device's"},
		{name: "exit before a shuffle", file: "rope_and_cache.cu", right: "  non_finite = warp",
			wrong: "  if (lane == 7) return;\n  non_finite = warp", want: "deadlock"},
		{name: "swapped registers", file: "matmul.cu", right: "x[j / 2][j % 2 * 2], x[j / 2][j % 2 * 2 + 1]",
			wrong: "x[j / 2][j % 2 * 2 + 1], x[j / 2][j % 2 * 2]",
			check: "products", want: "should be"},
		{name: "wrong scale", file: "paged_attention.cu", right: "last[1] - key}, scale)",
			wrong: "last[1] - key}, scale * 0.9f)", check: "tensor-cores/attention",
			want: "times the allowed error"},
		{name: "spans merged in another order", file: "softmax.cuh", right: "first[i64(part) * stride]",
			wrong: "first[i64(parts - 1 - part) * stride]", check: "invariance/shared-prefix", want: "differ from"},
		{name: "a tile walks longer spans", file: "softmax.cuh", right: "SPAN_TOKENS : LONG_SPAN_TOKENS)",
			wrong: "SPAN_TOKENS : 2 * LONG_SPAN_TOKENS)", check: "invariance/shared-prefix", want: "differ from"},
		{name: "a wide norm loses a thread", file: "rows_reduce.cuh", right: "lane < LANES ?",
			wrong: "lane < LANES - 1 ?", check: "norms", want: "times the allowed error"},
		{name: "a later NaN spreads", file: "rope_and_cache.cu", right: "non_finite ? 0 : value[i]", wrong: "value[i]",
			check: "conformance/f16", want: "inputs: result 0 differs"},
		{name: "top-k off by one", file: "sampling.cuh", right: "top.top(slot.top_k)",
			wrong: "top.top(slot.top_k + 1)", check: "conformance/float32",
			want: "sampling: result .* differs"},
	} {
		if !strings.HasPrefix(c.want, "race") && strings.HasPrefix(c.check, "conformance/") && !testenv.Long() {
			continue // each takes a whole suite, whereas a race ends it at once
		}
		t.Run(c.name, func(t *testing.T) {
			cudatest.Emulate(t)
			cuda.ReplaceInKernel(t, c.file, c.right, c.wrong)
			_, err := runCheck(t, cmp.Or(c.check, "invariance"))
			if err == nil || !regexp.MustCompile(c.want).MatchString(err.Error()) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

// These mistakes move a whole model's logits so little that a comparison of logits may miss them.
func TestAWrongTensorCoreKernelFailsItsOwnCheckByAWideMargin(t *testing.T) {
	const minMargin = 10
	const scale = "own_ends[1] - key}, scale"
	for _, c := range []struct {
		name, file, right, wrong string
		checks                   []string
	}{
		{"the indexer ignores heads from 16 on", "sparse_indexer.cu", "head >= HEADS ? 0", "head >= min(HEADS, 16) ? 0",
			[]string{"indexer"}},
		{"the indexer has no ReLU", "sparse_indexer.cu", "fmaxf(s[n / 2][2 * r + n % 2], 0)", "s[n / 2][2 * r + n % 2]",
			[]string{"indexer", "pooled-indexer"}},
		{"the scale is too small", "paged_attention_wide.cu", scale, scale + " * 0.9f", []string{"sparse-mla"}},
		{"the scale is too small outside MLA", "paged_attention_wide.cu", scale, scale + " * (LATENT ? 1 : 0.9f)",
			[]string{"wide-attention", "sparse-attention"}},
		{"zero points are ignored", "weight_formats.cuh", "zero_points.at(slice, input)", "8", []string{"awq-matmul"}},
		{"a global divisor multiplies", "weight_formats.cuh", "sum / scale", "sum * scale",
			[]string{"nvfp4-divisor-matmul"}},
		{"a byte's nibbles are swapped", "weight_formats.cuh", "shift = bit % 8;", "shift = bit % 8 ^ 4;",
			[]string{"mxfp4-matmul"}},
		{"up has the gate's biases", "gemm_epilogue.cuh", "first_bias(gemm, 1,", "first_bias(gemm, 0,",
			[]string{"mxfp4-biased-experts"}},
		{"a sink stays in base e", "softmax.cuh", "sinks[head], LOG2_E", "sinks[head], 1.f",
			[]string{"attention-sinks"}},
	} {
		for _, name := range c.checks {
			if slices.Contains([]string{"mxfp4-biased-experts", "attention-sinks"}, name) && !testenv.Long() {
				continue
			}
			t.Run(c.name+"/"+name, func(t *testing.T) {
				cudatest.Emulate(t)
				cuda.ReplaceInKernel(t, c.file, c.right, c.wrong)
				_, err := runCheck(t, "tensor-cores/"+name)
				_, verdict, _ := strings.Cut(fmt.Sprint(err), "; ")
				var margin float64
				_, _ = fmt.Sscanf(verdict, "that is %g times", &margin) // any other text leaves zero
				t.Log(verdict)
				if margin < minMargin {
					t.Errorf("got %v, want an error at least %d times the allowed one", err, minMargin)
				}
			})
		}
	}
}

// runCheck runs the quick form of one of lathe check's checks, and returns its note.
func runCheck(t *testing.T, name string) (note string, _ error) {
	checks := check.List(true, true)
	i := slices.IndexFunc(checks, func(k check.Check) bool { return k.Name == name })
	var result check.Result
	err := checks[i].Run(open(t), &result)
	return result.Note, err
}

func open(t testing.TB) *cuda.GPU {
	t.Helper()
	g, err := cuda.Open()
	must(t, err)
	t.Cleanup(g.Close)
	return g
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
