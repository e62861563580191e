package main

import (
	"context"
	"errors"
	"log/slog"
	"os"

	"lathe/internal/checkpoint"
	"lathe/internal/loader"
)

type controlFlags struct {
	EnableSleepMode bool `help:"Add the routes that pause, sleep, wake and reload weights, as VLLM_SERVER_DEV_MODE=1 does. They need an API key."`
}

// development reports whether the development routes are on.
func (f *controlFlags) development() bool {
	return f.EnableSleepMode || os.Getenv("VLLM_SERVER_DEV_MODE") == "1"
}

// controllable reports whether those routes may stop the server or replace its weights. Without a key, they can only
// reset the prefix cache.
func (c *serveCommand) controllable() bool { return c.development() && len(c.keys()) > 0 }

func (c *serveCommand) checkControl() error {
	if c.EnableSleepMode && len(c.keys()) == 0 {
		return errors.New("--enable-sleep-mode adds routes that can stop the server or " +
			"replace its weights, so they need a key; set --api-key or VLLM_API_KEY")
	}
	return nil
}

// load loads the model. VLLM_SERVER_DEV_MODE is often set only for /reset_prefix_cache, which needs no copy of the
// weights. So a lack of room for that copy stops the start only under --enable-sleep-mode.
func (f *controlFlags) load(ctx context.Context, config loader.Config, log *slog.Logger) (*loader.Model, error) {
	m, err := loader.Load(ctx, config, log)
	if f.EnableSleepMode || !errors.Is(err, checkpoint.ErrNoCopy) {
		return m, err
	}
	log.Warn("serving without the routes that pause, sleep and reload weights", "cause", err)
	config.Controllable = false
	return loader.Load(ctx, config, log)
}
