package httpcall

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"lathe/internal/frontend/apierror"
	"lathe/internal/server/intake"
)

var errSlowBody = apierror.New(http.StatusRequestTimeout, "the request body took too long to arrive")

// Receive reads the request's body and returns the result of prepare, which runs under the intake's permits. All work
// that grows with the size of the body belongs in prepare, and its result should not keep the body alive.
func Receive[T any](hc *Call, prepare func(hc *Call, body []byte) (T, error)) (none T, err error) {
	defer hc.fetcher.Release()
	defer hc.ReleaseWorker()
	scale := int64(1)
	if hc.Frontend.Vision != nil {
		scale = intake.ImageScale
	}
	limit := scale * intake.MaxBodyBytes
	if hc.Request.ContentLength > limit {
		return none, tooLarge(limit)
	}
	source := http.MaxBytesReader(hc.Writer, hc.Request.Body, limit)
	body := new(partialBody)
	if err := hc.readSmallPart(body, source); err != nil {
		return none, err
	}

	// A permit is taken only once the whole body has arrived, so that a slow upload holds none.
	in := hc.config.Intake
	switch {
	case body.size > intake.LargeBody:
		share := in.Uploads.Open()
		defer in.Uploads.Close(share)
		if err := hc.readLargePart(body, source, share, scale); err != nil {
			return none, err
		}
		err = hc.takeWorker(in.Workers)
	case body.size > intake.SmallBody:
		err = hc.takeWorker(in.Parsers)
	}
	if err != nil {
		return none, err
	}
	return prepare(hc, body.join())
}

// A partialBody is the part of a body that has arrived. It is kept in pieces, because a growing buffer would take more
// memory than has been received.
type partialBody struct {
	pieces [][]byte
	size   int
	ended  bool
}

// join returns the whole body, and releases the pieces.
func (b *partialBody) join() []byte {
	pieces := b.pieces
	b.pieces = nil
	if len(pieces) == 1 {
		return pieces[0]
	}
	return bytes.Join(pieces, nil)
}

// uploadPiece is how much of a body is read and charged at a time. One piece per Timeouts.Stall is 1.6 KiB/s, which is
// slower than any large body must arrive to meet Timeouts.Request.
const uploadPiece = 32 << 10

// readSmallPart reads a body until it has ended or is known to be large, and charges the memory budget for each piece.
func (hc *Call) readSmallPart(body *partialBody, source io.Reader) error {
	for !body.ended && body.size <= intake.LargeBody {
		if err := hc.Memory.HoldBody(body.size + hc.nextPieceSize(body)); err != nil {
			body.pieces = nil
			hc.Memory.Release()
			// Many clients read no reply until they have sent their whole request, and would see a connection reset in
			// place of the 429.
			_, _ = io.Copy(io.Discard, source) // the request is refused whether or not this fails
			return err
		}
		if err := hc.readPiece(body, source); err != nil {
			return err
		}
	}
	return nil
}

// readLargePart reads the rest of a large body. It charges the upload budget the body's size divided by scale.
func (hc *Call) readLargePart(body *partialBody, source io.Reader, share *intake.Upload, scale int64) error {
	mayWait := hc.config.Timeouts.PermitWait // the total wait for all pieces
	for {
		began := time.Now()
		ctx, cancel := context.WithTimeoutCause(hc.Context(), mayWait, intake.ErrBusy)
		err := hc.config.Intake.Uploads.GrowTo(ctx, share, int64(body.size)/scale)
		cancel()
		if err != nil || body.ended {
			return err
		}
		mayWait -= time.Since(began)
		if err := hc.readPiece(body, source); err != nil {
			return err
		}
	}
}

// nextPieceSize returns how much to read next. The last piece has one spare byte, so that reading it also finds the
// EOF.
func (hc *Call) nextPieceSize(body *partialBody) int {
	left := hc.Request.ContentLength - int64(body.size)
	if left < 0 { // the length is unknown
		return uploadPiece
	}
	return int(min(left+1, uploadPiece))
}

// readPiece adds the next piece to body. The deadline is for the whole piece, so that a trickle
// does not count as progress.
func (hc *Call) readPiece(body *partialBody, source io.Reader) (err error) {
	bodyDeadline := hc.Arrived.Add(hc.config.Timeouts.Request)
	hc.setReadDeadline(time.Now().Add(min(hc.config.Timeouts.Stall, time.Until(bodyDeadline))))
	piece := make([]byte, hc.nextPieceSize(body))
	filled := 0
	for filled < len(piece) && err == nil {
		var n int
		n, err = source.Read(piece[filled:])
		filled += n
	}
	switch {
	case err == nil:
		hc.setReadDeadline(bodyDeadline) // waiting for the budget must not count as the client's stall
	case errors.Is(err, io.EOF):
		// net/http keeps reading to notice a disconnect, and would cancel the request if a read deadline passed.
		hc.setReadDeadline(time.Time{})
		body.ended = true
	default:
		return bodyReadError(err)
	}
	body.pieces = append(body.pieces, piece[:filled])
	body.size += filled
	return nil
}

func (hc *Call) setReadDeadline(deadline time.Time) {
	// The error is ignored: a writer without a connection has no deadlines, and a broken connection fails the next
	// read.
	_ = hc.control.SetReadDeadline(deadline)
}

func tooLarge(limit int64) error {
	return apierror.New(http.StatusRequestEntityTooLarge, "the request body exceeds %d MiB", limit>>20)
}

func bodyReadError(err error) error {
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return tooLarge(over.Limit)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errSlowBody
	}
	return apierror.Malformed("the request body could not be read: %v", err)
}
