package loader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/model"
	"lathe/internal/quant"
)

// fetch returns the folder of a checkpoint, which it downloads if name is on the Hub.
func (s Source) fetch(ctx context.Context, name string, o hub.Options) (string, error) {
	o.CacheDir = s.DownloadDir
	o.Token = s.Token
	o.Progress = s.Progress
	return hub.Resolve(ctx, name, o)
}

// ReadConfig returns the checkpoint's config.json, without overrides. It downloads no weights.
func (s Source) ReadConfig(ctx context.Context) ([]byte, error) {
	dir, err := s.fetch(ctx, s.Model, hub.Options{Revision: s.Revision, SkipWeights: true})
	if err != nil {
		return nil, err
	}
	files, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	return files.Config, nil
}

// checkpointFiles is a checkpoint whose Config has the overrides applied.
type checkpointFiles struct {
	*checkpoint.Checkpoint
	originalConfig []byte
}

// openCheckpoint reads a checkpoint's config, applies the overrides and builds the model, without weights. Its error
// lists every obstacle, beginning with the architecture.
func (c *Config) openCheckpoint(dir string) (checkpointFiles, *model.Model, error) {
	opened, err := checkpoint.Open(dir)
	if err != nil {
		return checkpointFiles{}, nil, err
	}
	files := checkpointFiles{opened, opened.Config}
	m, err := model.Build(files.Config)
	if c.Source.Overrides != "" {
		withoutOverrides := err
		textOnly := c.Images.DisabledBecause != ""
		files.Config, err = c.Source.override(files.originalConfig, textOnly)
		if err != nil {
			return files, nil, err
		}
		m, err = model.Build(files.Config)
		err = blameOverrides(err, withoutOverrides)
	}
	if err == nil {
		err = c.reportRouting(m)
	}
	return files, m, ListObstacles(err, c.Source.checkPrecision(files.Config))
}

// reportRouting makes a model that has just been built report its routed experts, if they are wanted.
func (c *Config) reportRouting(m *model.Model) error {
	if !c.RoutedExperts {
		return nil
	}
	if err := m.ReportRouting(); err != nil {
		return fmt.Errorf("--enable-return-routed-experts cannot be used: %w", err)
	}
	return nil
}

// override applies the overrides to a config, and refuses those that nothing reads. textOnly says that the vision
// tower is left out.
func (s Source) override(config []byte, textOnly bool) ([]byte, error) {
	amended, err := checkpoint.Override(config, []byte(s.Overrides), model.Rejects)
	// A setting counts as read if a wrong type in it gets the config rejected. If the tower's config is rejected
	// anyway, every setting would count, and no error would follow from a tower that is left out.
	if textOnly && (model.Rejects(config) || err == nil && model.Rejects(amended)) {
		amended, err = checkpoint.Override(config, []byte(s.Overrides), rejectsTextModel)
	}
	if err != nil {
		return nil, fmt.Errorf("--hf-overrides: %w", err)
	}
	return amended, nil
}

func rejectsTextModel(config []byte) bool {
	_, err := model.Build(config)
	return err != nil
}

// blameOverrides marks the obstacles that the config has only with the overrides.
func blameOverrides(withOverrides, withoutOverrides error) error {
	original := obstacleMessages(withoutOverrides)
	var obstacles []error
	for _, message := range obstacleMessages(withOverrides) {
		if !slices.Contains(original, message) {
			message = "with --hf-overrides, " + message
		}
		obstacles = append(obstacles, errors.New(message))
	}
	return errors.Join(obstacles...)
}

// CanonicalDtype returns a value of vLLM's --dtype as config.json would spell it.
func CanonicalDtype(dtype string) string {
	aliases := map[string]string{"": "auto", "float": "float32", "bf16": "bfloat16", "half": "float16"}
	return cmp.Or(aliases[dtype], dtype)
}

// checkPrecision refuses the settings with which vLLM would convert the weights.
func (s Source) checkPrecision(config []byte) error {
	setting := func(path string) string {
		top := gjson.GetBytes(config, path)
		nested := gjson.GetBytes(config, "text_config."+path)
		return strings.ToLower(cmp.Or(top.String(), nested.String()))
	}
	var badDtype, badMethod error
	stored := cmp.Or(setting("dtype"), setting("torch_dtype"), "bfloat16")
	if asked := CanonicalDtype(s.Dtype); asked != "auto" && asked != "float32" && asked != stored {
		badDtype = fmt.Errorf("--dtype %s would round this checkpoint's %s weights; use auto or float32",
			s.Dtype, stored)
	}
	section := cmp.Or(setting("quantization_config"), setting("compression_config"))
	method := quant.CanonicalMethod(gjson.Get(section, "quant_method").String())
	// Some configs have no quant_method, and the flag may well be right for them.
	unnamed := method == "" && len(gjson.Parse(section).Map()) > 0
	asked := quant.CanonicalMethod(s.Quantization)
	if asked == "moe_wna16" && (method == "gptq" || method == "awq") { // vLLM's kernel for the experts of either
		asked = method
	}
	if asked != "" && asked != method && !unnamed {
		badMethod = fmt.Errorf("--quantization %s is not this checkpoint's own (%s), and weights are never converted; "+
			"drop the flag, or serve a quantized release", s.Quantization, cmp.Or(method, "none"))
	}
	return errors.Join(badDtype, badMethod)
}
