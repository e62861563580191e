package server

import (
	"net/http"

	"lathe/internal/frontend/apierror"
	"lathe/internal/server/httpcall"
)

func health(hc *httpcall.Call) error {
	if err := hc.Frontend.Engine.Err(); err != nil {
		return apierror.Unavailable(err.Error())
	}
	hc.Writer.WriteHeader(http.StatusOK)
	return nil
}

func (s *Server) showLoad(hc *httpcall.Call) error {
	return hc.Reply(http.StatusOK, object{"server_load": s.model.Load().metrics.Load.Load()})
}

func (s *Server) showVersion(hc *httpcall.Call) error {
	return hc.Reply(http.StatusOK, object{"version": s.options.Version})
}

// showServer tells sglang-router the model's name. The router would otherwise list the model as "unknown".
func showServer(hc *httpcall.Call) error {
	return hc.Reply(http.StatusOK, object{"served_model_name": hc.Frontend.Names[0], "model_path": hc.Frontend.Root})
}

func (s *Server) scrape(hc *httpcall.Call) error {
	hc.SetWriteDeadline()
	s.model.Load().metrics.ServeHTTP(hc.Writer, hc.Request)
	return nil
}
