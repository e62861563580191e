package loader

import (
	"context"
	"log/slog"

	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/model"
)

// openDrafter opens the checkpoint that --speculative-config names as its model. A drafter that does not suit the
// target model, whose config is given, is refused before its weights are downloaded. The caller must close any weights.
func (c *Config) openDrafter(ctx context.Context, targetConfig []byte,
	log *slog.Logger) (*model.SeparateDrafter, error) {
	var vetted string
	dir, err := c.Source.fetch(ctx, c.Sizing.Speculation.Model, hub.Options{
		Revision:    c.Sizing.Speculation.Revision,
		SkipWeights: c.Source.RandomWeights,
		Vet: func(dir string) error {
			vetted = dir
			return checkDrafter(dir, targetConfig)
		},
	})
	if err == nil && dir != vetted { // only a download is vetted
		err = checkDrafter(dir, targetConfig)
	}
	if err != nil {
		return nil, err
	}
	files, err := checkpoint.Open(dir)
	if err != nil {
		return nil, err
	}
	drafter := &model.SeparateDrafter{Config: files.Config}
	if c.Source.RandomWeights {
		return drafter, nil
	}
	drafter.Weights, err = c.openWeights(ctx, checkpointFiles{Checkpoint: files}, log)
	if err != nil {
		return nil, err
	}
	return drafter, nil
}

// checkDrafter says from the configs alone whether the drafter in dir suits the target model. Adding a drafter changes
// a model, so this builds one to throw away.
func checkDrafter(dir string, targetConfig []byte) error {
	files, err := checkpoint.Open(dir)
	if err != nil {
		return err
	}
	target, err := model.Build(targetConfig)
	if err != nil {
		return err
	}
	_, err = target.AddDrafter(model.SeparateDrafter{Config: files.Config})
	return err
}
