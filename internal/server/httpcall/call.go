// Package httpcall is the HTTP layer that the dialects share. A Call reads a request's body within the server's limits,
// runs the request through the front end, and writes the reply as JSON or as server-sent events with keep-alives.
//
// A reply is written as it is encoded, so its JSON is never whole in memory. Once a stream has begun, its status is 200
// and an error can only be sent as an event.
package httpcall

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/membudget"
	"lathe/internal/server/intake"
	"lathe/internal/server/metrics"
)

// Config is what a Call needs from its server.
type Config struct {
	// Frontend and Metrics are nil while the model is loading. A Call can then only fail.
	Frontend *frontend.Frontend
	Metrics  *metrics.Metrics

	Log      *slog.Logger
	Intake   *intake.Intake
	Timeouts Timeouts
	// KeepAlive is how long a stream may be silent before it gets a keep-alive. Zero means that none is sent.
	KeepAlive time.Duration
}

// A Call is one HTTP request, from reading its body to writing its reply.
type Call struct {
	Frontend *frontend.Frontend // nil while the model is loading
	Request  *http.Request
	Writer   http.ResponseWriter
	Arrived  time.Time
	ID       string // the request id; see AdoptID
	KeyID    KeyID
	// Memory is the request's part of the memory budget. It is nil while the model is loading.
	Memory *membudget.Reservation

	// SendError tells the client of an error, in the route's dialect.
	SendError func(*Call, *apierror.Error)
	// QueueKeepAlive queues the dialect's keep-alive. A dialect sets it before Generate if the reply is a stream.
	QueueKeepAlive func()

	config  Config
	control *http.ResponseController
	// worker and fetcher are the permits that the request holds while it is prepared.
	worker, fetcher intake.Permit

	// These fields say how the call went, and hold nothing that the client wrote.
	generates bool // it is a request to generate
	status    int
	cause     string            // why the call failed, if it did
	outcome   *frontend.Outcome // nil if the request was refused
	traceID   string            // empty unless the call was traced

	silentSince time.Time // the last flush, or else the request's arrival
	streaming   bool
	out         bytes.Buffer // what the next flush will send
	encoder     *replyEncoder
}

// New starts a call, which the caller must close. sendError is the route's way to report an error.
func New(w http.ResponseWriter, r *http.Request, config Config, sendError func(*Call, *apierror.Error)) *Call {
	now := time.Now()
	hc := &Call{
		Frontend: config.Frontend, Request: r, Writer: w, Arrived: now, SendError: sendError,
		config: config, control: http.NewResponseController(w), status: http.StatusOK, silentSince: now,
	}
	if config.Frontend != nil {
		hc.Memory = config.Frontend.Memory.NewReservation()
	}
	hc.AdoptID("")
	hc.encoder = newReplyEncoder(hc)
	return hc
}

// Close releases the memory of a call whose reply has been sent.
func (hc *Call) Close() {
	if hc.Memory != nil {
		hc.Memory.Release()
	}
}

// Context returns the request's context, which ends when the client leaves or the server shuts down.
func (hc *Call) Context() context.Context { return hc.Request.Context() }

// ErrDisconnected means that the client has closed the connection or stopped reading, so no error can be reported to
// it.
var ErrDisconnected = errors.New("the client has disconnected")

// object is a JSON object whose order does not matter.
type object = map[string]any

// Reply sends v as the whole response.
func (hc *Call) Reply(status int, v any) error { return hc.encoder.replyWithStatus(status, v) }

// Flush sends the buffered output. Each 64 KiB has its own write deadline, which drops a client that has stopped
// reading but not a client that reads a long reply slowly.
func (hc *Call) Flush() error {
	defer hc.out.Reset()
	for piece := range slices.Chunk(hc.out.Bytes(), 64<<10) {
		hc.SetWriteDeadline()
		if _, err := hc.Writer.Write(piece); err != nil {
			return ErrDisconnected
		}
	}
	if err := hc.control.Flush(); err != nil && !errors.Is(err, http.ErrNotSupported) {
		return ErrDisconnected
	}
	hc.silentSince = time.Now()
	return nil
}

// SetWriteDeadline gives the client Timeouts.Write from now to accept the next write.
func (hc *Call) SetWriteDeadline() {
	// The error is ignored: a writer without a connection has no deadlines, and a broken connection fails the next
	// write.
	_ = hc.control.SetWriteDeadline(time.Now().Add(hc.config.Timeouts.Write))
}

// Fail ends the call with an error. It logs and counts the error, and reports it if the client is still connected.
func (hc *Call) Fail(err error) {
	if errors.Is(err, context.Canceled) && hc.Context().Err() != nil {
		err = context.Cause(hc.Context())
		if errors.Is(err, context.Canceled) {
			err = ErrDisconnected
		}
	}
	if errors.Is(err, ErrDisconnected) {
		hc.status = statusClientClosed
		hc.cause = ErrDisconnected.Error()
		return
	}
	apiErr, unexpected := apierror.Classify(err)
	hc.status = apiErr.Status
	hc.cause = apiErr.Cause()
	if unexpected {
		hc.config.Log.Error("request failed", "id", hc.ID, "route", hc.Request.Pattern, "error", err)
	} else {
		hc.config.Log.Debug("request refused", "id", hc.ID, "route", hc.Request.Pattern, "status", apiErr.Status,
			"error", hc.cause)
	}
	if apiErr.Status == http.StatusTooManyRequests {
		hc.Writer.Header().Set("Retry-After", "1")
	}
	switch {
	case apiErr == membudget.ErrFull:
		hc.config.Metrics.CountBudgetFull()
		if !hc.streaming {
			// An idle connection would hold memory that the budget does not count.
			hc.Writer.Header().Set("Connection", "close")
		}
	case apiErr.Code == apierror.CodeOverBudget:
		hc.config.Metrics.CountOverBudget()
	}
	hc.SendError(hc, apiErr)
}

// Status returns the status with which the call is logged and counted. For a stream that has failed, that is the status
// of the error, although the client was sent 200.
func (hc *Call) Status() int { return hc.status }

// statusClientClosed is nginx's status for a client that disconnected before its reply was complete.
const statusClientClosed = 499

// A KeyID is the digest of the API key that a request came with. It is zero on a server without keys.
type KeyID [sha256.Size]byte
