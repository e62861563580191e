package main

import (
	"errors"
	"os"
)

type controlFlags struct {
	EnableSleepMode bool `help:"Add the routes that pause, sleep, wake and reload weights, as VLLM_SERVER_DEV_MODE=1 does. They need an API key."`
}

// development reports whether the development routes are on.
func (f *controlFlags) development() bool {
	return f.EnableSleepMode || os.Getenv("VLLM_SERVER_DEV_MODE") == "1"
}

func (c *serveCommand) checkControl() error {
	if c.development() && len(c.keys()) == 0 {
		return errors.New("--enable-sleep-mode and VLLM_SERVER_DEV_MODE=1 add routes that can stop the server or " +
			"replace its weights, so they need a key; set --api-key or VLLM_API_KEY")
	}
	return nil
}
