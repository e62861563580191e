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
	// Model is the folder or Hub name of a separate drafter, or empty. Method is then auto. Revision may be empty.
	Model, Revision string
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
	s.warnIfUnavailable(log)
	return Speculation{Method: s.Method, Depth: s.Depth}
}

func (s Speculation) warnIfUnavailable(log *slog.Logger) {
	if s.Unavailable != "" {
		log.Warn("using the default in place of --speculative-config, which changes speed but no reply",
			"cause", s.Unavailable)
	}
}

// Target is the model that a drafter is chosen for.
type Target struct {
	// Model has no drafter yet. SizeWithDrafter consumes it, and the caller goes on with Result.Model.
	Model *model.Model
	// Weights are what Model is bound to, or nil if its weights are random.
	Weights *checkpoint.Weights
	// Drafter is the checkpoint of Speculation.Model, or nil.
	Drafter *model.SeparateDrafter
	// Rebuild returns a new model that is as Model was at first. A drafter is recorded into its target's program, so
	// when a drafter is rejected, that model is discarded with it.
	Rebuild func() (*model.Model, error)
}

// A drafterSet is what drafts for a model. Either part may be absent.
type drafterSet struct {
	separate *model.SeparateDrafter
	// method is mtp, self, suffix or empty.
	method string
}

// SizeWithDrafter is Size with one drafter: t.Drafter if there is one and it fits at all, or else the method of
// o.Speculation, which must have been resolved. The method auto takes the first of mtp, self and suffix that leaves
// enough KV cache, and always adds suffix drafts. It skips self if the model's weights already have 4 bits.
func (o Options) SizeWithDrafter(t Target, d Device, log *slog.Logger) (Result, error) {
	method := o.Speculation.Method
	plain, err := o.Size(t.Model, d)
	if err != nil || method == "none" || method == "" && t.Weights == nil {
		return plain, err
	}
	if method != "" && method != "auto" {
		return o.sizeWith(drafterSet{method: method}, t, d)
	}
	if t.Drafter != nil {
		sized, err := o.sizeWith(drafterSet{separate: t.Drafter}, t, d)
		if err == nil {
			return sized, nil
		}
		Speculation{Unavailable: err.Error()}.warnIfUnavailable(log)
		o.Speculation.Depth = 0
		if t.Model, err = t.Rebuild(); err != nil {
			return Result{}, err
		}
	}
	for _, method := range append(t.ownDrafters(true), "suffix") {
		if sized, ok := o.tryMethod(method, plain, t, d, log); ok {
			return sized, nil
		}
		if t.Model, err = t.Rebuild(); err != nil {
			return Result{}, err
		}
	}
	return o.Size(t.Model, d)
}

// AddSecondDrafter takes the result of SizeWithDrafter for t. To a separate drafter it adds suffix drafts, and the
// model's own drafter if that leaves enough KV cache. It adds nothing if the depth is fixed, which uses one drafter.
func (o Options) AddSecondDrafter(first Result, t Target, d Device, log *slog.Logger) (_ Result, err error) {
	if first.drafters.separate == nil || o.Speculation.Depth > 0 {
		return first, nil
	}
	// Beside another drafter, a self-drafter is worth its memory only in a cascade, which runs on the CPU.
	cascades := first.Program.HasDrafter(graph.DraftModel) && d.Defaults().GPUMemory == 0
	for _, method := range t.ownDrafters(cascades) {
		if t.Model, err = t.Rebuild(); err != nil {
			return Result{}, err
		}
		if sized, ok := o.tryMethod(method, first, t, d, log); ok {
			return sized, nil
		}
	}
	first.Speculation.Suffix = true // the rows for verifying drafts are already counted
	return first, nil
}

// ownDrafters returns the methods that draft with the model's own weights, the best first.
func (t Target) ownDrafters(withSelf bool) (methods []string) {
	if t.Model.HasMTP(t.Weights) {
		methods = append(methods, "mtp")
	}
	if withSelf && selfdraft.Shrinks(t.Model.Program) {
		methods = append(methods, "self")
	}
	return methods
}

// tryMethod sizes t.Model with base's separate drafter, if any, and with a method and suffix drafts. It reports whether
// that leaves three quarters of base's KV cache, and logs why if it does not.
func (o Options) tryMethod(method string, base Result, t Target, d Device, log *slog.Logger) (Result, bool) {
	sized, err := o.sizeWith(drafterSet{separate: base.drafters.separate, method: method}, t, d)
	if err != nil {
		log.Warn("leaving a drafter out", "method", method, "cause", err)
		return Result{}, false
	}
	if 4*sized.cacheBytes() < 3*base.cacheBytes() {
		log.Info("leaving a drafter out, to keep the memory for the KV cache", "method", method)
		return Result{}, false
	}
	sized.Speculation.Suffix = true
	return sized, true
}

// sizeWith records drafters into t.Model, whether or not they then fit.
func (o Options) sizeWith(drafters drafterSet, t Target, d Device) (Result, error) {
	m := t.Model
	names, err := o.record(drafters, t)
	if err != nil {
		return Result{}, err
	}
	sized, err := o.size(m, d, true)
	if err != nil {
		return Result{}, fmt.Errorf("with the drafter %s: %w", names, err)
	}
	sized.Speculation = &spec.Config{
		Program:      sized.Program,
		Suffix:       drafters.method == "suffix",
		Depth:        o.Speculation.Depth,
		FlopsPerByte: d.Defaults().FlopsPerByte,
	}
	sized.drafters = drafters
	sized.Drafter = names
	if len(m.Program.Drafters) > 0 {
		sized.Drafter += fmt.Sprintf(" (%s)", humanize.IBytes(uint64(m.Program.DraftBytes())))
	}
	return sized, nil
}

// record adds drafters to t.Model, and returns their names for the log.
func (o Options) record(drafters drafterSet, t Target) (string, error) {
	var names []string
	if drafters.separate != nil {
		name, err := t.Model.AddDrafter(*drafters.separate)
		if err != nil {
			return "", err
		}
		names = append(names, name)
	}
	switch drafters.method {
	case "mtp":
		if err := t.Model.AddMTP(t.Weights); err != nil {
			return "", err
		}
	case "self":
		t.Model.Program.RecordSelfDrafter()
	}
	if drafters.method != "" {
		names = append(names, drafters.method)
	}
	if !o.UnroundedDrafts {
		selfdraft.QuantizeDrafter(t.Model.Program)
	}
	return strings.Join(names, ", "), nil
}
