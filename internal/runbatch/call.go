package runbatch

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"runtime/debug"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"lathe/internal/frontend/apierror"
	"lathe/internal/server/httpcall"
)

// A call passes one request to the handler, and is the http.ResponseWriter for its reply.
type call struct {
	request    *http.Request
	customID   json.RawMessage
	lineNumber int64

	header http.Header
	status int
	body   []byte
	// problem, unless it is nil, takes the place of the handler's reply.
	problem *apierror.Error

	// The call holds a unit of buffering from its first write until it is closed.
	buffering *semaphore.Weighted
	buffers   bool
}

func newCall(ctx context.Context, r request, lineNumber int64, buffering *semaphore.Weighted, queued func()) *call {
	post := newRequest(httpcall.WithQueuedHook(ctx, queued), http.MethodPost, r.url)
	post.Header.Set("Content-Type", "application/json")
	post.ContentLength = int64(len(r.body))
	post.Body = &requestBody{rest: r.body}
	return &call{request: post, customID: slices.Clone(r.customID), lineNumber: lineNumber, header: http.Header{},
		status: http.StatusOK, buffering: buffering}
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

func (c *call) Header() http.Header    { return c.header }
func (c *call) WriteHeader(status int) { c.status = status }

func (c *call) Write(p []byte) (int, error) {
	// The server reads more spellings of stream than parseRequest does.
	if strings.HasPrefix(c.header.Get("Content-Type"), "text/event-stream") {
		c.problem = errStream
		return 0, errStream
	}
	if !c.buffers {
		if err := c.buffering.Acquire(c.request.Context(), 1); err != nil {
			return 0, err
		}
		c.buffers = true
	}
	c.body = append(c.body, p...)
	return len(p), nil
}

func (c *call) result() result {
	body := bytes.TrimSpace(c.body)
	if c.problem == nil && (!json.Valid(body) || bytes.ContainsRune(body, '\n')) {
		c.problem = errNoReply
	}
	if c.problem != nil {
		return refusal(request{customID: c.customID}, c.lineNumber, c.problem)
	}
	return result{customID: c.customID, status: c.status, requestID: c.header.Get(httpcall.RequestIDHeader), body: body}
}

func (c *call) close() {
	if c.buffers {
		c.buffering.Release(1)
	}
}

// healthy tells an engine that has failed, which fails every request, from a failure of one request.
func healthy(ctx context.Context, handler http.Handler) bool {
	probe := &call{request: newRequest(ctx, http.MethodGet, "/health"), header: http.Header{}, status: http.StatusOK,
		buffering: semaphore.NewWeighted(1)}
	probe.run(handler)
	return probe.status == http.StatusOK && probe.problem == nil
}
