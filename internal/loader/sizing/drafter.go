package sizing

import (
	"fmt"
	"log/slog"
	"strings"

	"github.com/dustin/go-humanize"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
)

// Speculation is the kind of speculative decoding that the user asked for.
type Speculation struct {
	// Method is auto, mtp, self, suffix or none. Empty means auto, or none if the weights are random, because drafts
	// of random output are never accepted.
	Method string
	// Depth is the number of draft tokens in a step. Zero lets each step choose.
	Depth int

	// Ignored names the given settings that do not apply.
	Ignored []string
	// TooDeep says that the given depth was over graph.MaxDrafts. Depth is then zero.
	TooDeep bool
	// Unavailable says why the requested drafter cannot be used. All other fields are then zero, since a depth that
	// suits one drafter need not suit another.
	Unavailable string
}

// Resolve returns the settings that can be honoured for m, and warns of the rest. No drafter changes a reply, so none
// of this is an error. Nil weights are random.
func (s Speculation) Resolve(m *model.Model, weights *checkpoint.Weights, log *slog.Logger) Speculation {
	if s.TooDeep {
		log.Warn("num_speculative_tokens is over the limit, so each step chooses its own number", "limit",
			graph.MaxDrafts)
	}
	if len(s.Ignored) > 0 {
		log.Warn("some settings of --speculative-config do not apply", "ignored", strings.Join(s.Ignored, ","))
	}
	if s.Method == "mtp" && !m.HasMTP(weights) {
		s = Speculation{Unavailable: model.ErrNoMTP.Error()}
	}
	if s.Unavailable != "" {
		log.Warn("using the default in place of --speculative-config, which changes speed but no reply",
			"cause", s.Unavailable)
	}
	return Speculation{Method: s.Method, Depth: s.Depth}
}

// Target is the model that a drafter is chosen for.
type Target struct {
	// Model has no drafter yet. SizeWithDrafter consumes it, and the caller goes on with Result.Model.
	Model *model.Model
	// Weights are what Model is bound to, or nil if its weights are random.
	Weights *checkpoint.Weights
	// Rebuild returns a new model that is as Model was at first. A drafter is recorded into its target's program, so
	// when a drafter is rejected, that model is discarded with it.
	Rebuild func() (*model.Model, error)
}

// SizeWithDrafter is Size with the drafter that o.Speculation names, which must have been resolved. The method auto
// takes the first of mtp, self and suffix that leaves the KV cache three quarters of its size without a drafter, and
// always adds suffix drafts. It skips self if the model's weights already have 4 bits.
func (o Options) SizeWithDrafter(t Target, d Device, log *slog.Logger) (Result, error) {
	method := o.Speculation.Method
	plain, err := o.Size(t.Model, d)
	if err != nil || method == "none" || method == "" && t.Weights == nil {
		return plain, err
	}
	if method != "" && method != "auto" {
		return o.sizeWithMethod(method, t, d)
	}

	for _, method := range []string{"mtp", "self", "suffix"} {
		if method == "mtp" && !t.Model.HasMTP(t.Weights) || method == "self" && !selfdraft.Shrinks(t.Model.Program) {
			continue
		}
		sized, err := o.sizeWithMethod(method, t, d)
		switch {
		case err != nil:
			log.Warn("leaving a drafter out", "method", method, "cause", err)
		case 4*sized.cacheBytes() < 3*plain.cacheBytes():
			log.Info("leaving a drafter out, to keep the memory for the KV cache", "method", method)
		default:
			sized.Speculation.Suffix = true
			return sized, nil
		}
		t.Model, err = t.Rebuild()
		if err != nil {
			return Result{}, err
		}
	}
	return o.Size(t.Model, d)
}

// sizeWithMethod records a drafter into t.Model, whether or not it then fits.
func (o Options) sizeWithMethod(method string, t Target, d Device) (Result, error) {
	m := t.Model
	if err := o.recordDrafter(method, t); err != nil {
		return Result{}, err
	}
	sized, err := o.size(m, d, true)
	if err != nil {
		return Result{}, fmt.Errorf("with the drafter %s: %w", method, err)
	}
	sized.Speculation = &spec.Config{
		Program:      sized.Program,
		Suffix:       method == "suffix",
		Depth:        o.Speculation.Depth,
		FlopsPerByte: d.Defaults().FlopsPerByte,
	}
	sized.Method = method
	sized.Drafter = method
	if len(m.Program.Drafters) > 0 {
		sized.Drafter += fmt.Sprintf(" (%s)", humanize.IBytes(uint64(m.Program.DraftBytes())))
	}
	return sized, nil
}

func (o Options) recordDrafter(method string, t Target) error {
	switch method {
	case "mtp":
		if err := t.Model.AddMTP(t.Weights); err != nil {
			return err
		}
	case "self":
		t.Model.Program.RecordSelfDrafter()
	}
	if !o.UnroundedDrafts {
		selfdraft.QuantizeDrafter(t.Model.Program)
	}
	return nil
}
