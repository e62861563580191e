package cuda

import (
	"path/filepath"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/checkpoint"
	"lathe/internal/model"
	"lathe/internal/testenv"
)

// smolVLMShape has the widths of SmolVLM-256M.
const smolVLMShape = `{"model_type": "idefics3", "scale_factor": 4, "image_token_id": 1,
	"text_config": {"hidden_size": 576, "num_attention_heads": 9, "num_hidden_layers": 1},
	"vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}}`

func TestReleasedVisionModelsCompileWithoutSpills(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these models")
	}
	const qwen = "Qwen--Qwen3-VL-30B-A3B-Instruct"
	files, err := checkpoint.Open(testenv.Data(t, filepath.Join("released", qwen)))
	must(t, err)
	configs := [][]byte{files.Config, []byte(smolVLMShape)}
	forCards(t, mainCapabilities, func(t *testing.T, card *driver.Device) {
		// Only its row kernels set Qwen3-VL's text model apart from Qwen3.
		specs := slices.DeleteFunc(kernelsOfRelease(t, card, qwen, 4, 1, 4), func(s kernel.Spec) bool {
			return s.Name != "rows"
		})
		for _, config := range configs {
			specs = append(specs, kernelsOfTower(t, card, config)...)
		}
		compileWithoutSpills(t, card.Capability, specs)
	})
}

func kernelsOfTower(t *testing.T, card *driver.Device, config []byte) []kernel.Spec {
	m, err := model.Build(config)
	must(t, err)
	tower, err := m.Vision(nil)
	must(t, err)
	p, err := newPlan(card, tower.Program, backend.TowerLimits(1024, 1024, arith.BF16), Options{})
	must(t, err)
	return p.specs
}
