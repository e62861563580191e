package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"runtime"

	"golang.org/x/sync/semaphore"
)

// intake rations the memory and the processors that large requests take on their way to becoming
// token ids. Small requests never wait for it.
type intake struct {
	bytes, workers *semaphore.Weighted
}

func newIntake() *intake {
	return &intake{
		bytes:   semaphore.NewWeighted(maxIntakeBytes),
		workers: semaphore.NewWeighted(intakeWorkers()),
	}
}

var (
	errTooLarge = &failure{
		status:  http.StatusRequestEntityTooLarge,
		message: fmt.Sprintf("the request body exceeds %d MiB", maxBodyBytes>>20),
	}
	errSlowBody = &failure{status: http.StatusRequestTimeout, message: "the request body took too long to arrive"}
	errBusy     = unavailable("too many large requests are being read; try again shortly")
)

// receive reads the body and returns what prepare makes of it. All work that grows with the size
// of the body belongs in prepare, and the result should not keep the body alive.
func receive[T any](x *exchange, prepare func(m *served, body []byte) (T, error)) (none T, err error) {
	if x.r.ContentLength > maxBodyBytes {
		return none, errTooLarge
	}
	source := http.MaxBytesReader(x.w, x.r.Body, maxBodyBytes)
	var body bytes.Buffer
	if _, err := body.ReadFrom(io.LimitReader(source, largeBody+1)); err != nil {
		return none, readFailure(err)
	}
	if body.Len() <= largeBody {
		return prepare(x.model, body.Bytes())
	}

	size := x.r.ContentLength
	if size < 0 {
		size = maxBodyBytes
	}
	in := x.server.intake
	if err := x.await(in.bytes, size); err != nil {
		return none, err
	}
	defer in.bytes.Release(size)
	body.Grow(max(0, int(x.r.ContentLength)-body.Len()) + bytes.MinRead)
	if _, err := body.ReadFrom(source); err != nil {
		return none, readFailure(err)
	}
	// A worker is taken only now, so that a slow upload holds none.
	if err := x.await(in.workers, 1); err != nil {
		return none, err
	}
	defer in.workers.Release(1)
	return prepare(x.model, body.Bytes())
}

func (x *exchange) await(s *semaphore.Weighted, n int64) error {
	ctx, cancel := context.WithTimeoutCause(x.r.Context(), x.server.timeouts.turn, errBusy)
	defer cancel()
	if s.Acquire(ctx, n) != nil {
		return context.Cause(ctx)
	}
	return nil
}

func readFailure(err error) error {
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return errTooLarge
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errSlowBody
	}
	return malformed("the request body could not be read: %v", err)
}

func intakeWorkers() int64 { return int64(max(1, min(4, runtime.GOMAXPROCS(0)/2))) }
