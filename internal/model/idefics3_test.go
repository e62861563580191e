package model_test

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/model"
	"lathe/internal/testenv"
)

const asSmolVLM = `"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"]`

// tools/vision_reference.py checks that transformers gives the two architectures the same results.
func TestSmolVLMIsIdefics3(t *testing.T) {
	smolVLM := must(buildAll(withSetting("smolvlm", "", "")))
	if !reflect.DeepEqual(smolVLM, must(buildAll(withSetting("idefics3", "", "")))) {
		t.Error("the models differ")
	}
}

func TestUnservableIdefics3ConfigsAreRefusedByName(t *testing.T) {
	for _, c := range [][3]string{
		{"vision_config.image_size", `3`, "image_size / patch_size is 0"},
		{"vision_config.hidden_act", `"quick_gelu"`, "quick_gelu"},
		{"vision_config.num_attention_heads", `3`, "multiple of num_attention_heads"},
		{"scale_factor", `5`, "multiple of scale_factor"},
	} {
		_, err := buildAll(withSetting("idefics3", c[0], c[1]))
		wantError(t, err, c[2])
	}
	_, err := model.Build(edited("idefics3-images", `"text_config": {"model_type": "granite"}`))
	wantError(t, err, `text_config.model_type is "granite"`)
}

func TestEverySettingOfTheReleasedSmolVLMIsDecided(t *testing.T) {
	if os.Getenv(largeModelsVariable) == "" {
		t.Skipf("set %s=1 to download it", largeModelsVariable)
	}
	dir := testenv.Model(t, "HuggingFaceTB/SmolVLM-256M-Instruct")
	settings := settingsOf(must(os.ReadFile(filepath.Join(dir, "config.json"))))
	// An old transformers wrote the settings that every config has into vision_config too. Those of the whole
	// checkpoint have no meaning there, and other tests cover them at the top level.
	isCommon := func(setting string) bool {
		name, inTower := strings.CutPrefix(setting, "vision_config.")
		ofCheckpoint := slices.Contains([]string{"architectures", "torch_dtype", "tie_word_embeddings"}, name)
		return ofCheckpoint || inTower && isInert("llama", name)
	}
	wantDecisions(t, "idefics3", slices.DeleteFunc(settings, isCommon))
}
