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
	"time"

	"golang.org/x/sync/semaphore"
)

// intake rations the memory and the processors that large requests take on their way to becoming
// token ids. Small requests wait for it only to fetch images.
type intake struct {
	bytes             *uploadBudget
	workers, fetchers *semaphore.Weighted
}

func newIntake() *intake {
	return &intake{
		bytes:    newUploadBudget(maxIntakeBytes, maxBodyBytes),
		workers:  semaphore.NewWeighted(intakeWorkers()),
		fetchers: semaphore.NewWeighted(maxFetchers),
	}
}

var (
	errSlowBody = &failure{status: http.StatusRequestTimeout, message: "the request body took too long to arrive"}
	errBusy     = unavailable("too many large requests or remote images are being read; try again shortly")
)

// receive reads the body and returns what prepare makes of it. All work that grows with the size
// of the body belongs in prepare, and the result should not keep the body alive.
func receive[T any](x *exchange, prepare func(x *exchange, body []byte) (T, error)) (none T, err error) {
	defer x.fetcher.release()
	scale := int64(1)
	if x.model.Vision != nil {
		scale = imageScale
	}
	limit := scale * maxBodyBytes
	if x.r.ContentLength > limit {
		return none, tooLarge(limit)
	}
	source := http.MaxBytesReader(x.w, x.r.Body, limit)
	var body bytes.Buffer
	if _, err := body.ReadFrom(io.LimitReader(source, largeBody+1)); err != nil {
		return none, readFailure(err)
	}
	if body.Len() <= largeBody {
		return prepare(x, body.Bytes())
	}

	in := x.server.intake
	share := in.bytes.open()
	defer in.bytes.close(share)
	pieces, err := x.readLarge(body.Bytes(), source, share, scale)
	if err != nil {
		return none, err
	}
	// A worker is taken only now, so that a slow upload holds none.
	if err := x.take(&x.worker, in.workers); err != nil {
		return none, err
	}
	defer x.worker.release()
	return prepare(x, bytes.Join(pieces, nil))
}

// uploadPiece is how much of a large body is read, and charged, at a time. A piece in each timeouts.stall is
// 1.6 KiB/s, less than any large body needs to arrive within timeouts.request.
const uploadPiece = 32 << 10

// readLarge returns head and the rest of a large body, in pieces, because a growing buffer would take more memory
// than has been received. It charges share one byte for every scale that arrive.
func (x *exchange) readLarge(head []byte, rest io.Reader, share *upload, scale int64) ([][]byte, error) {
	pieces := [][]byte{head}
	received := int64(len(head))
	mayWait := x.server.timeouts.turn // for all pieces together
	for ended := false; ; {
		began := time.Now()
		ctx, cancel := context.WithTimeoutCause(x.r.Context(), mayWait, errBusy)
		err := x.server.intake.bytes.growTo(ctx, share, received/scale)
		cancel()
		if err != nil {
			return nil, err
		}
		if ended {
			return pieces, nil
		}
		mayWait -= time.Since(began)

		var piece []byte
		piece, ended, err = x.readPiece(rest)
		if err != nil {
			return nil, readFailure(err)
		}
		pieces = append(pieces, piece)
		received += int64(len(piece))
	}
}

// readPiece reads the next piece of a large body. The deadline is for the whole piece, so that a trickle
// does not count as progress.
func (x *exchange) readPiece(body io.Reader) (piece []byte, ended bool, err error) {
	bodyDeadline := x.arrived.Add(x.server.timeouts.request)
	x.limitRead(time.Now().Add(min(x.server.timeouts.stall, time.Until(bodyDeadline))))
	piece = make([]byte, uploadPiece)
	filled := 0
	for filled < len(piece) && err == nil {
		var n int
		n, err = body.Read(piece[filled:])
		filled += n
	}
	switch {
	case err == nil:
		x.limitRead(bodyDeadline) // a wait for the budget is not the client's stall
		return piece, false, nil
	case errors.Is(err, io.EOF):
		// net/http reads on to notice a disconnect, and would cancel the request at a deadline.
		x.limitRead(time.Time{})
		return piece[:filled], true, nil
	default:
		return nil, false, err
	}
}

func (x *exchange) limitRead(deadline time.Time) {
	// Only a writer without a connection has no deadlines, and a broken one fails the next read.
	_ = x.control.SetReadDeadline(deadline)
}

// A place is one unit of a semaphore, or none. A request gives up its worker early if it has to wait for images.
type place struct{ in *semaphore.Weighted }

func (x *exchange) take(p *place, s *semaphore.Weighted) error {
	ctx, cancel := context.WithTimeoutCause(x.r.Context(), x.server.timeouts.turn, errBusy)
	defer cancel()
	if s.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	p.in = s
	return nil
}

func (p *place) release() {
	if p.in != nil {
		p.in.Release(1)
		p.in = nil
	}
}

func tooLarge(limit int64) error {
	return &failure{status: http.StatusRequestEntityTooLarge, message: fmt.Sprintf("the request body exceeds %d MiB", limit>>20)}
}

func readFailure(err error) error {
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return tooLarge(over.Limit)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errSlowBody
	}
	return malformed("the request body could not be read: %v", err)
}

func intakeWorkers() int64 { return int64(max(1, min(4, runtime.GOMAXPROCS(0)/2))) }
