// Package server owns HTTP: the routes, the wire dialects, their limits and the metrics.
//
// A dialect (the openai_ files) translates its request to a job, and the job's deltas to its
// reply. Everything between the two (generate.go, choice.go, stop.go) knows no dialect.
//
// These always hold:
//   - A request is checked whole, and has its first token, before a byte of the reply is sent, so
//     a refusal always has its own status.
//   - An unstreamed reply is the streamed one joined, however the engine cuts its updates.
//   - When a handler returns, the engine does no more work for it.
//   - Nothing that a client wrote reaches the log.
package server

import (
	"context"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/sample"
	"lathe/internal/tokenizer"
)

// Engine generates tokens.
type Engine interface {
	// Submit checks and queues r at once. An error that wraps engine.ErrInvalid is the client's
	// fault. The sequence yields updates until one has Finish set, or one error. Cancelling ctx or
	// leaving the loop cancels the request. The engine never blocks on a slow reader.
	Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error)
	Stats() engine.Stats
	// Err is non-nil once the engine has failed or stopped.
	Err() error
}

// Model is what a Server serves.
type Model struct {
	Names      []string // that requests may use; replies report the first
	Root       string   // where the checkpoint came from
	MaxLen     int      // of prompt and reply together, in tokens
	Vocab      int      // the model's, which may exceed the tokenizer's
	PageTokens int
	// Recurrent says that the engine can reuse a prefix only if it was told where that will end.
	Recurrent bool

	Engine    Engine
	Tokenizer *tokenizer.Tokenizer
	Template  *chat.Template // nil if the checkpoint has none

	// Defaults holds the checkpoint's Temperature, TopK, TopP, MinP and RepetitionPenalty, and its
	// end-of-sequence tokens in Ends.
	Defaults sample.Params
	// MaxNewTokens is the checkpoint's default reply limit. Zero means none.
	MaxNewTokens int
}

// served is a Model once it is ready.
type served struct {
	Model
	since   time.Time
	metrics *metrics
	pieces  *tokenizer.Memo
}

// Server is an http.Handler for one model.
type Server struct {
	log      *slog.Logger
	mux      *http.ServeMux
	intake   *intake
	timeouts timeouts
	model    atomic.Pointer[served]
}

// New returns a server that answers 503 until Ready is called.
func New(log *slog.Logger) *Server {
	s := &Server{log: log, mux: http.NewServeMux(), intake: newIntake(), timeouts: defaultTimeouts}
	s.route(http.MethodGet, "/health", health)
	s.route(http.MethodGet, "/metrics", scrape)
	s.route(http.MethodGet, "/v1/models", listModels)
	s.route(http.MethodGet, "/v1/models/{name...}", showModel)
	s.route(http.MethodPost, "/tokenize", tokenize)
	s.route(http.MethodPost, "/detokenize", detokenize)
	s.route(http.MethodPost, "/v1/completions", completions)
	s.route(http.MethodPost, "/v1/chat/completions", chatCompletions)
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		s.newExchange(w, r).fail(&failure{
			status:  http.StatusNotFound,
			message: "there is no route " + quote(r.URL.Path),
		})
	})
	return s
}

// Ready starts serving m.
func (s *Server) Ready(m Model) {
	s.model.Store(&served{Model: m, since: time.Now(), metrics: newMetrics(m), pieces: m.Tokenizer.NewMemo(memoBytes)})
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.mux.ServeHTTP(w, r) }

// route checks the method itself, because the mux's own 405 is plain text.
func (s *Server) route(method, pattern string, handle func(*exchange) error) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		x := s.newExchange(w, r)
		var err error
		switch {
		case r.Method != method && (r.Method != http.MethodHead || method != http.MethodGet):
			w.Header().Set("Allow", method)
			err = &failure{status: http.StatusMethodNotAllowed, message: "this route takes " + method}
		case x.model == nil:
			err = errLoading
		default:
			err = handle(x)
		}
		if err != nil {
			x.fail(err)
		}
	})
}

// Serve answers requests on l until ctx ends. It then stops accepting, gives open requests a few
// seconds, ends the rest with an error, and returns nil.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	requests, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(errShutdown)
	// There is no WriteTimeout, since a reply takes as long as it takes: each write has its own.
	srv := &http.Server{
		Handler:           s,
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: s.timeouts.header,
		ReadTimeout:       s.timeouts.request,
		IdleTimeout:       s.timeouts.idle,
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

	defer time.AfterFunc(s.timeouts.drain, func() { abort(errShutdown) }).Stop()
	// The extra second lets aborted requests tell their clients why.
	limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.timeouts.drain+time.Second)
	defer cancel()
	if srv.Shutdown(limit) != nil {
		s.log.Warn("closing connections that did not finish in time")
	}
	return nil
}

func health(x *exchange) error {
	if err := x.model.Engine.Err(); err != nil {
		return unavailable(err.Error())
	}
	x.w.WriteHeader(http.StatusOK)
	return nil
}
