package httpcall

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/membudget"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/metrics"
)

// A Responder is a dialect's checked request to generate. The dialect's type embeds *frontend.Request, which has the
// first two methods, and adds Respond.
type Responder interface {
	DecodeImages(ctx context.Context) error
	Admit(memory *membudget.Reservation, optionBytes int) error
	// Respond runs the request with Call.Generate, and writes the reply.
	Respond(hc *Call) error
}

// ServeGeneration serves a request to generate. It reads the body, has prepare translate it, decodes the images, admits
// the request to the memory budget, and then responds.
func ServeGeneration[C Responder](hc *Call, prepare func(hc *Call, body []byte) (C, error)) error {
	hc.generates = true
	var optionBytes int
	c, err := Receive(hc, func(hc *Call, body []byte) (C, error) {
		c, err := prepare(hc, body)
		if err != nil {
			return c, err
		}
		optionBytes = wire.SizeOfOptions(body)
		hc.ReleaseWorker() // the image decoder bounds its own use of processors
		return c, c.DecodeImages(hc.Context())
	})
	if err != nil {
		return err
	}
	if err := c.Admit(hc.Memory, optionBytes); err != nil {
		return err
	}
	return c.Respond(hc)
}

// Generate runs a request and passes each delta to emit, as frontend.Generation.Stream does. Meanwhile it sends
// keep-alives and records the metrics. Until Generate returns, only emit may write to the reply.
func (hc *Call) Generate(req *frontend.Request, emit func(*frontend.Delta) error) (frontend.Usage, error) {
	recorder := hc.config.Metrics
	recorder.Load.Add(1)
	defer recorder.Load.Add(-1)
	submitted := time.Now()
	generation, err := req.Submit(hc.Context())
	if err != nil {
		if hc.Context().Err() != nil {
			hc.recordOutcome(req.AbandonedOutcome(submitted), err)
		}
		return frontend.Usage{}, err
	}
	hc.callQueuedHook()
	emit, stopKeepAlive := hc.startKeepAlive(emit)
	defer stopKeepAlive()

	watches := slices.Repeat([]metrics.Stopwatch{recorder.NewStopwatch(hc.Arrived)}, req.NumChoices())
	usage, err := generation.Stream(func(d *frontend.Delta) error {
		watches[d.Choice].Observe(d)
		return emit(d)
	})
	hc.recordOutcome(generation.Outcome(), err)
	return usage, err
}

// recordOutcome counts a request that has ended with err, which may be nil, and keeps its outcome for the log.
func (hc *Call) recordOutcome(outcome frontend.Outcome, err error) {
	recorder := hc.config.Metrics
	if outcome.Unfinished > 0 {
		reason := "error"
		if hc.Context().Err() != nil || errors.Is(err, ErrDisconnected) {
			reason = "abort"
		}
		recorder.CountEnded(reason, outcome.Unfinished)
		outcome.FinishReasons = append(outcome.FinishReasons, reason)
	} else {
		recorder.ObserveRequest(&outcome)
	}
	hc.outcome = &outcome
}

// WriteBlocks runs a request with one choice, passes its reply to w, and returns the last delta. After each delta it
// sends the events that w has queued.
func (hc *Call) WriteBlocks(req *frontend.Request, w frontend.BlockWriter) (last frontend.Delta, err error) {
	splitter := req.NewBlockSplitter(w)
	_, err = hc.Generate(req, func(d *frontend.Delta) error {
		if d.Finish == engine.FinishAbort {
			return engine.ErrAborted // the dialects that write blocks have no stop reason for it
		}
		last = *d
		if err := splitter.Add(d); err != nil {
			return err
		}
		return hc.FlushEvents()
	})
	return last, err
}

// ReplyWithinBudget sends v, which keeps valueBytes in memory for as long as the client takes to read it.
func (hc *Call) ReplyWithinBudget(v any, valueBytes int) error {
	err := hc.Memory.Admit(
		membudget.Share{Bytes: membudget.RequestBytes + membudget.EncoderBytes, What: "its connection"},
		membudget.Share{Bytes: valueBytes, What: "its reply; send a shorter text"},
	)
	if err != nil {
		return err
	}
	return hc.Reply(http.StatusOK, v)
}
