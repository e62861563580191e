// Package server is the HTTP server. It owns the routes, the API keys, CORS, the probes and shutdown.
//
// Each dialect has its own package: openai, responses and anthropic. A dialect translates a request body to a
// frontend.Request, and that request's deltas to its reply. The dialects read and write HTTP through package httpcall.
//
// These always hold:
//   - A request is fully checked and queued before a byte of its reply is sent, so a refusal always has its own HTTP
//     status. Only keep-alives are sent before the first token.
//   - An unstreamed reply equals the streamed reply joined together.
//   - When a handler returns, the engine does no more work for its request.
//   - Nothing that a client wrote reaches the log, except its request id.
package server

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/intake"
	"lathe/internal/server/metrics"
	"lathe/internal/server/responses"
)

// object is a JSON object whose order does not matter.
type object = map[string]any

const maxHeaderBytes = 64 << 10

var (
	errLoading  = apierror.Unavailable("the model is still loading")
	errShutdown = apierror.Unavailable("the server is shutting down")
)

// Options are the operator's settings.
type Options struct {
	// Keys are the API keys. If there are any, every route needs one, except the probes and the metrics.
	Keys []string
	// Origins, Methods and Headers are the CORS settings, in which * allows all. Without Origins, CORS is off.
	Origins, Methods, Headers []string
	Credentials               bool
	// RootPath, unless it is empty, is the prefix under which a proxy offers the routes. They answer without it too.
	RootPath string
	// Drain is how long open requests may keep running after Serve's context has ended.
	Drain time.Duration
	// KeepAlive is how long a stream may be silent before it gets a keep-alive. Zero means that none is sent.
	KeepAlive time.Duration
	// AccessLog logs every request, except those for the probes and the metrics.
	AccessLog bool
	// SummaryInterval is how often a busy server logs a summary. Zero means never.
	SummaryInterval time.Duration
	// Tracer, if set, gets the spans of each request to generate.
	Tracer trace.Tracer
	// Development adds the routes that reset the prefix cache, pause, sleep and reload weights.
	Development bool
	// ForgetResponses keeps no stored response, for a caller that cannot ask for one later. The replies do not change.
	ForgetResponses bool
	Version         string
}

// Server is an http.Handler for one model.
type Server struct {
	log      *slog.Logger
	options  Options
	keys     keyring
	mux      *http.ServeMux
	handler  http.Handler
	intake   *intake.Intake
	timeouts httpcall.Timeouts
	model    atomic.Pointer[readyModel]

	httpMetrics *metrics.HTTP
	// controlled is read only once model is set.
	controlled Controlled
}

// New returns a server that answers 503 until Ready is called.
func New(log *slog.Logger, o Options) *Server {
	s := &Server{log: log, options: o, keys: newKeyring(o.Keys), mux: http.NewServeMux(), intake: intake.New(),
		timeouts: httpcall.DefaultTimeouts, httpMetrics: metrics.NewHTTP()}
	s.addRoutes()
	s.handler = s.mux
	if len(o.Origins) > 0 {
		s.handler = allowBrowsers(o).Handler(s.mux)
	}
	return s
}

// readyModel holds the parts of the server that exist only once the model has been loaded.
type readyModel struct {
	*frontend.Frontend
	metrics   *metrics.Metrics
	responses *responses.Store
}

// Ready starts serving a model.
func (s *Server) Ready(model frontend.Model) {
	fe := frontend.New(model)
	store := responses.NewStore(fe.Memory)
	store.Forgets = s.options.ForgetResponses
	s.model.Store(&readyModel{Frontend: fe, metrics: metrics.New(fe, s.httpMetrics), responses: store})
}

// ServeHTTP implements http.Handler.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.handler.ServeHTTP(w, s.withoutRootPath(r))
}

// Serve answers requests on l until ctx ends. It then stops accepting connections, gives open requests Options.Drain to
// finish, ends the remaining requests with an error, and returns nil.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	requests, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(errShutdown)
	if s.options.SummaryInterval > 0 {
		go s.logSummaries(requests)
	}
	// There is no WriteTimeout, because a reply may take any time. Each write sets its own deadline.
	srv := &http.Server{
		Handler:           s,
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: s.timeouts.Header,
		ReadTimeout:       s.timeouts.Request,
		IdleTimeout:       s.timeouts.Idle,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
	defer srv.Close()
	failed := make(chan error, 1)
	go func() { failed <- srv.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	defer time.AfterFunc(s.options.Drain, func() { abort(errShutdown) }).Stop()
	// The extra second lets aborted requests send their clients the error.
	limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.options.Drain+time.Second)
	defer cancel()
	if srv.Shutdown(limit) != nil {
		s.log.Warn("closing connections that did not finish in time")
	}
	return nil
}
