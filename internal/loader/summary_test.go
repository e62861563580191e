package loader

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lathe/internal/model"
)

func TestTheSummaryNamesTheTypesOfQuantizedWeights(t *testing.T) {
	for name, want := range map[string]string{
		"awq-moe": "BF16, INT4, ", "gptq-int8": "BF16, INT8, ", "modelopt-mixed": "BF16, F8_E4M3, FP4, ",
	} {
		config, err := os.ReadFile(filepath.Join("..", "model", "testdata", "quantized", name, "config.json"))
		if err != nil {
			t.Fatal(err)
		}
		m, err := model.Build(config)
		if err != nil {
			t.Fatal(err)
		}
		m.AssumeFormats()
		if got := (&Config{}).describeWeights(m.Program); !strings.HasPrefix(got, want) {
			t.Errorf("%s has the weights %q, want %q and a size", name, got, want)
		}
	}
}
