package server

import (
	"crypto/rand"
	"net/http"
)

func health(x *exchange) error {
	if err := x.model.Engine.Err(); err != nil {
		return unavailable(err.Error())
	}
	x.w.WriteHeader(http.StatusOK)
	return nil
}

func showLoad(x *exchange) error {
	return x.reply(http.StatusOK, object{"server_load": x.server.load.Load()})
}

func showVersion(x *exchange) error {
	return x.reply(http.StatusOK, object{"version": x.server.options.Version})
}

// showServer tells sglang-router the model's name, which it would otherwise list as "unknown".
func showServer(x *exchange) error {
	return x.reply(http.StatusOK, object{"served_model_name": x.model.Names[0], "model_path": x.model.Root})
}

// resetPrefixCache hides what is cached from all later requests. It is evicted as any unused context is.
func resetPrefixCache(x *exchange) error {
	x.model.epoch.Store(new(rand.Text()))
	return x.reply(http.StatusOK, object{"success": true})
}
