package server

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"lathe/internal/frontend/apierror"
	"lathe/internal/server/anthropic"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/openai"
	"lathe/internal/server/responses"
)

type route struct {
	methods, pattern string
	handle           func(*httpcall.Call) error
	// probe says that the route needs no API key, and is left out of the access log and the HTTP metrics.
	probe     bool
	sendError func(*httpcall.Call, *apierror.Error) // nil means OpenAI's form
}

// keyHeaders are the headers other than Authorization that may hold an API key. Every route accepts all of them.
var keyHeaders = []string{"x-api-key"}

func (s *Server) addRoutes() {
	const get, post = "GET, HEAD", "POST"
	routes := []route{
		{methods: get, pattern: "/health", handle: health, probe: true},
		{methods: get + ", " + post, pattern: "/ping", handle: health, probe: true},
		{methods: get, pattern: "/metrics", handle: s.scrape, probe: true},
		{methods: get, pattern: "/load", handle: s.showLoad, probe: true},
		{methods: get, pattern: "/version", handle: s.showVersion},
		{methods: get, pattern: "/server_info", handle: showServer},
		{methods: get, pattern: "/v1/models", handle: openai.ListModels, sendError: sendModelsError},
		{methods: get, pattern: "/v1/models/{name...}", handle: openai.ShowModel, sendError: sendModelsError},
		{methods: post, pattern: "/tokenize", handle: openai.Tokenize},
		{methods: post, pattern: "/detokenize", handle: openai.Detokenize},
		{methods: post, pattern: "/invocations", handle: openai.Invoke},
		{methods: post, pattern: "/v1/completions", handle: openai.Complete},
		{methods: post, pattern: "/v1/completions/render", handle: openai.RenderCompletion},
		{methods: post, pattern: "/v1/chat/completions", handle: openai.Chat},
		{methods: post, pattern: "/v1/chat/completions/render", handle: openai.RenderChat},
		{methods: post, pattern: "/v1/responses", handle: s.withStore(responses.Create)},
		{methods: post, pattern: "/v1/responses/compact", handle: s.withStore(responses.Compact)},
		{methods: post, pattern: "/v1/responses/input_tokens", handle: s.withStore(responses.CountInputTokens)},
		{methods: get + ", DELETE", pattern: "/v1/responses/{id}", handle: s.withStore(responses.ShowOrDeleteResponse)},
		{methods: get, pattern: "/v1/responses/{id}/input_items", handle: s.withStore(responses.ListInputItems)},
		{methods: post, pattern: "/v1/messages", handle: anthropic.Messages, sendError: anthropic.SendError},
		{methods: post, pattern: "/v1/messages/count_tokens", handle: anthropic.CountTokens,
			sendError: anthropic.SendError},
		{pattern: "/"},
	}
	if s.options.Development {
		routes = append(routes, s.developmentRoutes()...)
	}
	for _, r := range routes {
		s.mux.HandleFunc(r.pattern, func(w http.ResponseWriter, request *http.Request) { s.serve(&r, w, request) })
	}
}

// withStore turns a handler of the Responses API into a route's handler.
func (s *Server) withStore(handle func(*httpcall.Call, *responses.Store) error) func(*httpcall.Call) error {
	return func(hc *httpcall.Call) error { return handle(hc, s.model.Load().responses) }
}

func (s *Server) serve(r *route, w http.ResponseWriter, request *http.Request) {
	config := httpcall.Config{Log: s.log, Intake: s.intake, Timeouts: s.timeouts, KeepAlive: s.options.KeepAlive}
	if ready := s.model.Load(); ready != nil {
		config.Frontend = ready.Frontend
		config.Metrics = ready.metrics
	}
	sendError := r.sendError
	if sendError == nil {
		sendError = openai.SendError
	}
	hc := httpcall.New(w, request, config, sendError)
	defer hc.Close()
	if err := s.dispatch(r, hc); err != nil {
		hc.Fail(err)
	}
	if s.options.Tracer != nil {
		hc.Trace(s.options.Tracer)
	}
	if r.probe {
		return
	}
	handler := r.pattern
	if r.handle == nil {
		handler = "none"
	}
	s.httpMetrics.Observe(handler, request.Method, hc.Status(), time.Since(hc.Arrived))
	if s.options.AccessLog {
		hc.LogAccess()
	}
}

// dispatch checks the API key and the method, and calls the route's handler. The mux does not check the method, because
// its 405 is plain text and not a dialect's error.
func (s *Server) dispatch(r *route, hc *httpcall.Call) error {
	admitted := r.probe
	if !r.probe {
		hc.KeyID, admitted = s.keys.identify(hc.Request.Header)
	}
	switch {
	case !admitted:
		hc.Writer.Header().Set("WWW-Authenticate", "Bearer")
		return errNoKey
	case r.handle == nil:
		return apierror.NotFound("there is no route %s", apierror.Quote(hc.Request.URL.Path))
	case !slices.Contains(strings.Split(r.methods, ", "), hc.Request.Method):
		hc.Writer.Header().Set("Allow", r.methods)
		return apierror.New(http.StatusMethodNotAllowed, "this route takes %s", r.methods)
	case hc.Frontend == nil:
		return errLoading
	}
	return r.handle(hc)
}

// sendModelsError reports an error of /v1/models in the client's own dialect. Anthropic's clients can be recognized by
// the version header that they send with every request.
func sendModelsError(hc *httpcall.Call, apiErr *apierror.Error) {
	if hc.Request.Header.Get("Anthropic-Version") != "" {
		anthropic.SendError(hc, apiErr)
	} else {
		openai.SendError(hc, apiErr)
	}
}
