package loader

import (
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"lathe/internal/loader/sizing"
	"lathe/internal/parallel"
)

func folderWith(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func configFor(dir, overrides string) Config {
	return Config{
		Source:  Source{Model: dir, Overrides: overrides},
		Text:    TextConfig{GenerationConfig: "auto"},
		Sizing:  sizing.Options{Layout: parallel.Layout{Ranks: 1}, CacheBytes: 1 << 20},
		Device:  "cpu",
		Engines: 1,
		Threads: 1,
	}
}

// wantRefusal loads a model, which must fail with an error that matches pattern.
func wantRefusal(t *testing.T, c Config, pattern string) {
	t.Helper()
	m, err := Load(t.Context(), c, slog.New(slog.DiscardHandler))
	if err == nil {
		m.Close()
	}
	if err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Errorf("with the overrides %s, got the error %v, want %s", c.Source.Overrides, err, pattern)
	}
}

func TestOverridesAreBlamedOnlyForTheirOwnObstacles(t *testing.T) {
	other := folderWith(t, map[string]string{"config.json": `{"model_type": "nemotron_h"}`})
	wantRefusal(t, configFor(other, `{"sliding_window": 8}`), `^config.json: the architecture`)
	glm := folderWith(t, map[string]string{"config.json": `{"model_type": "glm_moe_dsa", "scoring_func": "softmax"}`})
	wantRefusal(t, configFor(glm, `{"rope_interleave": false}`),
		`\(1\) config.json: scoring_func.*\(2\) with --hf-overrides, config.json: rope_interleave`)
}

// An unsupported tower makes every override look as if it were read, however the tower then comes to be left out.
func TestAnUnreadOverrideIsRefusedBesideATowerThatIsLeftOut(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join("..", "model", "testdata", "qwen3_5", name))
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	const unsupported = `"vision_config": {"deepstack_visual_indexes": [8]}`
	textOnly := read("config.json")
	withTower := strings.TrimSuffix(strings.TrimSpace(textOnly), "}") + ", " + unsupported + "}"
	weights := read("model.safetensors")

	for name, c := range map[string]struct {
		files    map[string]string
		disabled string
		// more is a further override, which is read.
		more string
	}{
		"by choice": {files: map[string]string{"config.json": withTower},
			disabled: "a flag is set"},
		"no processor config": {files: map[string]string{"config.json": withTower}},
		"no tower weights": {files: map[string]string{"config.json": withTower,
			"preprocessor_config.json": "{}"}},
		"made unsupported by the overrides": {files: map[string]string{"config.json": textOnly},
			more: ", " + unsupported},
	} {
		t.Run(name, func(t *testing.T) {
			c.files["model.safetensors"] = weights
			config := configFor(folderWith(t, c.files), `{"nonsense": 1`+c.more+`}`)
			config.Images.DisabledBecause = c.disabled
			wantRefusal(t, config, `changing nonsense.* would have no effect here`)
		})
	}
}

func TestOnlyWindowsAndRecurrentStateWantAStablePrefix(t *testing.T) {
	for name, want := range map[string]bool{"llama": false, "mistral": true, "qwen3_5": true} {
		c := configFor(filepath.Join("..", "model", "testdata", name), "")
		c.Source.RandomWeights = true // which needs no tokenizer
		c.PrefixCaching = true
		m, err := Load(t.Context(), c, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		if m.WantsStablePrefix != want {
			t.Errorf("%s wants a stable prefix: %t", name, m.WantsStablePrefix)
		}
		m.Close()
	}
}
