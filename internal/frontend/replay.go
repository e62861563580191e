package frontend

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"

	"lathe/internal/frontend/apierror"
)

// Replay is what a client needs, besides its request, to get the same reply again. Every dialect's reply has these
// fields at its top level.
type Replay struct {
	Seed        int64  `json:"seed"`
	Fingerprint string `json:"system_fingerprint"`
	// Date is the time that the chat template saw. It is empty unless the template reads the clock.
	Date string `json:"template_date,omitempty"`
}

// Replay describes the request's reply. Its fingerprint is that of the weights that produced the reply. Until the first
// delta, it is that of the weights that are being served.
func (req *Request) Replay() Replay {
	r := Replay{Seed: int64(req.EngineRequest.Sampling.Seed), Date: req.templateDate}
	if noted := req.fingerprint.Load(); noted != nil {
		r.Fingerprint = *noted
	} else {
		r.Fingerprint = req.Frontend.Identity().Fingerprint
	}
	return r
}

// AddTo adds the fields to a JSON object, and returns the object.
func (r Replay) AddTo(fields map[string]any) map[string]any {
	fields["seed"] = r.Seed
	fields["system_fingerprint"] = r.Fingerprint
	if r.Date != "" {
		fields["template_date"] = r.Date
	}
	return fields
}

// Identity tells apart any two servers that could answer the same request differently.
type Identity struct {
	Fingerprint string
	Commit      string // the checkpoint's commit on the Hub, or empty
}

var errWeightsChanged = apierror.Unavailable(
	"the model's weights were replaced while this reply was being generated; send the request again")

// noteFingerprint takes the fingerprint of an update. All choices of a request must come from the same weights. A
// choice that ended without leaving the queue has none.
func (req *Request) noteFingerprint(fingerprint string) error {
	switch noted := req.fingerprint.Load(); {
	case fingerprint == "":
	case noted == nil:
		req.fingerprint.Store(new(fingerprint))
	case fingerprint != *noted:
		return errWeightsChanged
	}
	return nil
}

// randomSeed returns a seed that a float64 holds exactly, since JavaScript reads every number as one.
func randomSeed() uint64 { return rand.Uint64N(1 << 53) }

// PartID returns an id for part n of a choice's reply, such as a tool call. Some chat templates print those ids, so
// with random ones a conversation could not be replayed beyond its first tool call. The id depends on the prompt and
// the seed, so it differs in each turn.
func (req *Request) PartID(choice, n int) string {
	if req.promptsHash == nil {
		hash := sha256.New()
		for _, p := range req.Prompts {
			_ = binary.Write(hash, binary.LittleEndian, p.IDs) // a hash takes any write
		}
		req.promptsHash = hash.Sum(nil)
	}
	id := sha256.Sum256(fmt.Append(nil, req.promptsHash, req.EngineRequest.Sampling.Seed, choice, n))
	return base32.StdEncoding.EncodeToString(id[:])[:26]
}

// templateDateLayout has no time zone, because a template sees only a wall clock, as in transformers.
const templateDateLayout = "2006-01-02T15:04:05"

// readTemplateDate returns the time that a chat template will see: the request's template_date, or else the server's
// local time. The result holds nothing that templateDateLayout leaves out, so sending it back gives the same prompt.
func readTemplateDate(given *string) (time.Time, error) {
	if given == nil {
		return wallClock(time.Now()), nil
	}
	for _, layout := range []string{time.DateOnly, templateDateLayout, time.DateTime, time.RFC3339} {
		// The year 1 starts with Go's zero time, which would stand for the current time.
		if date, err := time.Parse(layout, *given); err == nil && date.Year() > 1 {
			return wallClock(date), nil
		}
	}
	return time.Time{}, apierror.Invalid("template_date",
		"must be a date such as 2026-01-31, or a date and a time such as 2026-01-31T09:30:00")
}

func wallClock(t time.Time) time.Time {
	return time.Date(t.Year(), t.Month(), t.Day(), t.Hour(), t.Minute(), t.Second(), 0, time.UTC)
}
