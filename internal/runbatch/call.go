package runbatch

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"runtime/debug"
	"slices"
	"strings"

	"lathe/internal/frontend/apierror"
	"lathe/internal/server/httpcall"
)

// A call passes one request to the handler, and is the http.ResponseWriter for its reply.
type call struct {
	request    *http.Request
	customID   json.RawMessage
	lineNumber int64

	statusRecorder
	body spool
	// problem, unless it is nil, takes the place of the handler's reply.
	problem *apierror.Error
}

// A statusRecorder is an http.ResponseWriter that drops the body.
type statusRecorder struct {
	header http.Header
	status int
}

func newStatusRecorder() statusRecorder {
	return statusRecorder{header: http.Header{}, status: http.StatusOK}
}

func (r *statusRecorder) Header() http.Header         { return r.header }
func (r *statusRecorder) WriteHeader(status int)      { r.status = status }
func (r *statusRecorder) Write(p []byte) (int, error) { return len(p), nil }

func newCall(ctx context.Context, r request, lineNumber int64, spools spoolPool, queued func()) *call {
	post := newRequest(httpcall.WithQueuedHook(ctx, queued), http.MethodPost, r.url)
	post.Header.Set("Content-Type", "application/json")
	post.ContentLength = int64(len(r.body))
	post.Body = &requestBody{rest: r.body}
	return &call{request: post, customID: slices.Clone(r.customID), lineNumber: lineNumber,
		statusRecorder: newStatusRecorder(), body: spool{pool: spools}}
}

func newRequest(ctx context.Context, method, path string) *http.Request {
	r := &http.Request{Method: method, URL: &url.URL{Path: path}, Header: http.Header{}, Body: http.NoBody}
	return r.WithContext(ctx)
}

// A requestBody lets go of its line once it has been read, so that a queued request holds only what the memory budget
// has counted.
type requestBody struct{ rest []byte }

func (b *requestBody) Read(p []byte) (int, error) {
	n := copy(p, b.rest)
	b.rest = b.rest[n:]
	if len(b.rest) == 0 {
		b.rest = nil
		return n, io.EOF
	}
	return n, nil
}

func (b *requestBody) Close() error { return nil }

var errNoReply = apierror.New(http.StatusInternalServerError, "the server gave no valid reply")

// run confines a panic to its request, as net/http does.
func (c *call) run(handler http.Handler) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("a request panicked", "line", c.lineNumber, "cause", cause, "stack", string(debug.Stack()))
			c.problem = errNoReply
		}
	}()
	handler.ServeHTTP(c, c.request)
}

func (c *call) Write(p []byte) (int, error) {
	// The server reads more spellings of stream than parseRequest does.
	if strings.HasPrefix(c.header.Get("Content-Type"), "text/event-stream") {
		c.problem = errStream
		return 0, errStream
	}
	return c.body.write(c.request.Context(), p)
}

// result is valid until the call's body is closed.
func (c *call) result() result {
	body := c.body.reply()
	if c.problem == nil && body == nil {
		c.problem = errNoReply
	}
	if c.problem != nil {
		return refusal(request{customID: c.customID}, c.lineNumber, c.problem)
	}
	return result{customID: c.customID, status: c.status, requestID: c.header.Get(httpcall.RequestIDHeader), body: body}
}

// healthy tells an engine that has failed, which fails every request, from a failure of one request.
func healthy(ctx context.Context, handler http.Handler) bool {
	probe := newStatusRecorder()
	handler.ServeHTTP(&probe, newRequest(ctx, http.MethodGet, "/health"))
	return probe.status == http.StatusOK
}
