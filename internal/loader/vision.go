package loader

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"

	"lathe/internal/backend"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
	"lathe/internal/model"
	"lathe/internal/vision/preprocess"
)

// Vision is what a model needs in order to take images.
type Vision struct {
	// Token is the placeholder that the chat template writes once for each image.
	Token     int32
	Processor *preprocess.Processor

	tower *model.Vision
	// maxPatches bounds the patches of one image, or of one tile if the processor cuts images.
	maxPatches int
}

// openVision binds the vision tower and sets up its image processor. If the model has a tower that is left out, it
// returns nil and the reason. Nil weights are random.
func (c *Config) openVision(files checkpointFiles, m *model.Model, weights *checkpoint.Weights,
	log *slog.Logger) (_ *Vision, whyNot string, _ error) {
	const textOnly = "serving text only, without the vision tower"
	if m.UnimplementedTower {
		cause := "the vision tower of " + m.Type + " is not implemented"
		log.Warn(textOnly, "cause", cause)
		return nil, cause, nil
	}
	if !m.HasTower() {
		return nil, "", nil
	}
	if c.Images.DisabledBecause != "" {
		log.Info(textOnly, "cause", c.Images.DisabledBecause)
		return nil, c.Images.DisabledBecause, nil
	}
	v, missing, err := c.loadTower(files, m, weights)
	if err != nil {
		return nil, "", fmt.Errorf("%w; or serve text alone, with --language-model-only", err)
	}
	if v != nil {
		return v, "", nil
	}
	// The overrides were checked on the assumption that the tower would be loaded.
	if c.Source.Overrides != "" {
		if _, err := c.Source.override(files.originalConfig, true); err != nil {
			return nil, "", err
		}
	}
	log.Warn(textOnly, "cause", missing)
	return nil, missing, nil
}

// loadTower returns nil, and says what is missing, if the checkpoint lacks the processor's settings or the tower's
// weights.
func (c *Config) loadTower(files checkpointFiles, m *model.Model, weights *checkpoint.Weights) (_ *Vision,
	missing string, _ error) {
	settings, err := files.ImageProcessor()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, "the checkpoint has no preprocessor_config.json", nil
	} else if err != nil {
		return nil, "", err
	}
	tower, err := m.Vision(weights)
	if errors.Is(err, model.ErrNoTower) {
		return nil, err.Error(), nil
	} else if err != nil {
		return nil, "", err
	}
	processor, err := c.Images.newProcessor(m.Type, tower, settings)
	if err != nil {
		return nil, "", err
	}
	maxTokens := min(processor.MaxTileTokens(), cmp.Or(c.Sizing.MaxModelLen, m.MaxLen))
	side := tower.Program.Tower.Side
	return &Vision{
		Token:      tower.Token,
		Processor:  processor,
		tower:      tower,
		maxPatches: maxTokens * side * side,
	}, "", nil
}

func (c ImageConfig) newProcessor(modelType string, tower *model.Vision,
	settings []byte) (*preprocess.Processor, error) {
	kind := preprocess.Qwen
	if strings.HasPrefix(modelType, "glm") {
		kind = preprocess.GLM
	} else if tower.Tile > 0 {
		kind = preprocess.Idefics3
	}
	var overrides []byte
	if c.ProcessorOverrides != "" {
		overrides = []byte(c.ProcessorOverrides)
	}
	geometry := preprocess.Geometry{Patch: tower.Patch, Frames: tower.Frames, Merge: tower.Program.Tower.Side,
		Tile: tower.Tile}
	return preprocess.NewProcessor(kind, geometry, settings, overrides, c.CacheBytes/2)
}

// towerLimits returns the tower's limits, given those of the language model.
func (v *Vision) towerLimits(text backend.Limits, d sizing.Device) backend.Limits {
	return backend.TowerLimits(d.Defaults().BatchedTokens, v.maxPatches, text.Cache)
}

// withTower returns d with the tower's memory added to every demand, or d itself if v is nil. Only an engine's first
// rank holds the tower, but all ranks must have KV caches of the same size.
func withTower(d sizing.Device, v *Vision) sizing.Device {
	if v == nil {
		return d
	}
	return towerDevice{d, v}
}

type towerDevice struct {
	sizing.Device
	vision *Vision
}

func (d towerDevice) Measure(p *graph.Program, limits backend.Limits, demand *capacity.Demand) (int, error) {
	var tower capacity.Demand
	towerLimits := d.vision.towerLimits(limits, d.Device)
	if _, err := d.Device.Measure(d.vision.tower.Program, towerLimits, &tower); err != nil {
		return 0, err
	}
	available, err := d.Device.Measure(p, limits, demand)
	demand.Weights += tower.Weights
	demand.Working += tower.Working + towerLimits.Pages*tower.Page
	return available, err
}
