package loader

import (
	"context"
	"fmt"
	"log/slog"

	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/model"
)

// openDrafter opens the checkpoint that --speculative-config names as its model. A drafter that does not suit the
// target model, whose config is given, is refused before its weights are downloaded. The caller must close any weights.
func (c *Config) openDrafter(ctx context.Context, targetConfig []byte,
	log *slog.Logger) (*model.SeparateDrafter, error) {
	asked := c.Sizing.Speculation
	var drafter model.SeparateDrafter
	var files *checkpoint.Checkpoint
	vet := func(dir string) (err error) {
		files, err = checkpoint.Open(dir)
		if err != nil {
			return err
		}
		drafter.Config = files.Config
		target, err := model.Build(targetConfig)
		if err == nil {
			_, err = target.AddDrafter(drafter)
		}
		return err
	}
	dir, err := c.Source.fetch(ctx, asked.Model, hub.Options{
		Revision:    asked.Revision,
		SkipWeights: c.Source.RandomWeights,
		Vet:         vet,
	})
	if err == nil {
		err = vet(dir)
	}
	if err == nil && !c.Source.RandomWeights {
		drafter.Weights, err = c.openWeights(ctx, checkpointFiles{Checkpoint: files}, log)
	}
	if err != nil {
		return nil, fmt.Errorf("the drafter %s: %w", asked.Model, err)
	}
	return &drafter, nil
}
