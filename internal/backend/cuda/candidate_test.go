package cuda

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// A planted candidate is a real one, compiled from a copy of its source file.
type (
	plantedMatmul      struct{ matmulKernel }
	plantedGroupedGEMM struct{ groupedGEMMKernel }
	plantedAttention   struct{ attentionKernel }
)

func (p plantedMatmul) kernel(m *matmul) kernel.Spec { return copyOf(p.matmulKernel.kernel(m)) }

func (p plantedGroupedGEMM) kernel(g *groupedGEMM) kernel.Spec {
	return copyOf(p.groupedGEMMKernel.kernel(g))
}

func (p plantedAttention) kernel(a *attentionLaunch) kernel.Spec {
	return copyOf(p.attentionKernel.kernel(a))
}

func copyOf(spec kernel.Spec) kernel.Spec {
	spec.Name = "planted_" + spec.Name
	return spec
}

// plant copies a kernel's source into dir. If wrong, one of each thread's sums starts a little above zero.
func plant(t *testing.T, dir, name, sums string, wrong bool) (file string) {
	source, err := os.ReadFile(filepath.Join("kernel", "src", name+".cu"))
	if err != nil || !strings.Contains(string(source), sums+" = {}") {
		t.Fatalf("%s.cu no longer has %s (%v)", name, sums, err)
	}
	file = "planted_" + name
	text := strings.Replace(string(source), "KERNEL("+name, "KERNEL("+file, 1)
	if wrong {
		text = strings.Replace(text, sums+" = {}", sums+" = {1e-3f}", 1)
	}
	must(t, os.WriteFile(filepath.Join(dir, file+".cu"), []byte(text), 0o600))
	return file
}

func setList[C any](t *testing.T, list *[]C, only ...C) {
	usual := *list
	*list = only
	t.Cleanup(func() { *list = usual })
}

// compileMoE compiles a model with one attention layer and one MoE layer.
func compileMoE(t *testing.T, log *slog.Logger) (*Executor, error) {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 16, Hidden: 16}
	x := vocabulary.Embed(s)
	x = s.Add(x, nn.Attention{Heads: 2, KVHeads: 1, HeadDim: 16,
		Rope: &graph.Rope{HeadDim: 16, Freqs: []float64{1}}}.Forward(s, x))
	x = s.Add(x, nn.MoE{Experts: 4, TopK: 2, Width: 16, Shared: 16, RoutedScale: 1}.Forward(s, x))
	vocabulary.Sample(s, s.GatherOutputRows(x))
	s.Randomize(arith.BF16)

	g, err := Open()
	must(t, err)
	t.Cleanup(g.Close)
	e, err := g.Compile(s.Program, backend.Limits{Rows: 16, Outputs: 1, Slots: 1, Pages: 20}, Options{Log: log})
	if err == nil {
		t.Cleanup(e.Close)
	}
	return e, err
}

// chosenFiles returns the source file that serves each bucket of each choice.
func chosenFiles(e *Executor) (files []string) {
	for _, c := range e.choices {
		switch c := c.(type) {
		case *matmulChoice:
			files = appendFiles(files, c.layers[0], c.chosen)
		case *groupedGEMMChoice:
			files = appendFiles(files, c.layers[0], c.chosen)
		case *attentionChoice:
			files = appendFiles(files, c.layers[0], c.chosen)
		}
	}
	return files
}

func appendFiles[S any, C candidate[S]](files []string, layer S, chosen []C) []string {
	for _, k := range chosen {
		files = append(files, k.kernel(layer).Name)
	}
	return files
}

// Each stage is offered a new source file. A true copy must be chosen, and a wrong one refused.
func TestACandidateIsAdmittedOnlyWithItsBaselinesBits(t *testing.T) {
	for name, wrong := range map[string]bool{"right": false, "wrong": true} {
		t.Run(name, func(t *testing.T) {
			cudatest.Emulate(t)
			dir := t.TempDir()
			t.Setenv(kernel.SourceVariable, dir)
			files := []string{
				plant(t, dir, "matmul", "chains[CHAINS][OUT_TILES][ROW_TILES][4]", wrong),
				plant(t, dir, "moe_grouped_gemm", "chain[OUT_TILES][ROW_TILES][4]", wrong),
				plant(t, dir, "paged_attention", "s[KEYS / 8][4]", wrong),
			}
			setList[matmulKernel](t, &matmulKernels, plantedMatmul{matmulTiling{64, 16, 4, 1, 64, 5}})
			setList[groupedGEMMKernel](t, &groupedGEMMKernels, plantedGroupedGEMM{groupedGEMMKernels[0]})
			setList[attentionKernel](t, &attentionKernels,
				plantedAttention{registerAttention(64)})

			var log strings.Builder
			e, err := compileMoE(t, slog.New(slog.NewTextHandler(&log, nil)))
			must(t, err)
			chosen := chosenFiles(e)
			for _, file := range files {
				if slices.Contains(chosen, file) == wrong ||
					strings.Contains(log.String(), "kernel="+file+" ") != wrong {
					t.Errorf("for %s, the tuner chose %q and logged %q", file, chosen, &log)
				}
			}
		})
	}
}

// Here the source is wrong for one tile height, so there is no telling which height is right.
func TestAKernelThatDisagreesWithItselfStopsTheStart(t *testing.T) {
	cudatest.Emulate(t)
	const sums = "chain[OUT_TILES][ROW_TILES][4] = {"
	source, err := os.ReadFile(filepath.Join("kernel", "src", "moe_grouped_gemm.cu"))
	must(t, err)
	dir := t.TempDir()
	wrong := strings.Replace(string(source), sums, sums+"ROW_TILES == 1 ? 1e-3f : 0", 1)
	must(t, os.WriteFile(filepath.Join(dir, "moe_grouped_gemm.cu"), []byte(wrong), 0o600))
	t.Setenv(kernel.SourceVariable, dir)
	setList(t, &matmulKernels, matmulBaseline)
	if _, err := compileMoE(t, nil); err == nil || !strings.Contains(err.Error(), "give different bits") {
		t.Errorf("got error %v", err)
	}
}
