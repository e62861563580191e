package sizing

import (
	"fmt"
	"log/slog"
	"slices"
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

// separate stands for Target.Drafter in a list of methods.
const separate = "separate"

// SizeWithDrafter is Size with the drafters that o.Speculation names, which must have been resolved. The method auto
// takes the first of mtp, self and suffix that leaves the KV cache three quarters of its size without that drafter, and
// always adds suffix drafts. It skips self if the model's weights already have 4 bits. A separate drafter comes on top
// of that, if it fits at all.
func (o Options) SizeWithDrafter(t Target, d Device, log *slog.Logger) (Result, error) {
	method := o.Speculation.Method
	plain, err := o.Size(t.Model, d)
	if err != nil || method == "none" || method == "" && t.Weights == nil {
		return plain, err
	}
	if method != "" && method != "auto" {
		return o.sizeWithMethods([]string{method}, t, d)
	}
	if t.Drafter == nil {
		return o.addBestDrafter(nil, plain, t, d, log)
	}

	alone, err := o.sizeWithMethods([]string{separate}, t, d)
	if err == nil && (o.Speculation.Depth > 0 || o.WithoutFallback) {
		return alone, nil // a fixed depth uses one drafter
	}
	chosen := []string{separate}
	if err != nil {
		Speculation{Unavailable: err.Error()}.warnIfUnavailable(log)
		o.Speculation.Depth = 0
		chosen, alone = nil, plain
	}
	if t.Model, err = t.Rebuild(); err != nil {
		return Result{}, err
	}
	return o.addBestDrafter(chosen, alone, t, d, log)
}

// addBestDrafter adds auto's choice to the methods already chosen. without is the size with only those.
func (o Options) addBestDrafter(chosen []string, without Result, t Target, d Device, log *slog.Logger) (Result, error) {
	// Beside another drafter, a self-drafter is worth its memory only in a cascade, which runs on the CPU.
	cascades := without.Program.HasDrafter(graph.DraftModel) && d.Defaults().GPUMemory == 0
	suits := map[string]bool{
		"mtp":    t.Model.HasMTP(t.Weights),
		"self":   selfdraft.Shrinks(t.Model.Program) && (len(chosen) == 0 || cascades),
		"suffix": true,
	}
	for _, method := range []string{"mtp", "self", "suffix"} {
		if !suits[method] {
			continue
		}
		sized, err := o.sizeWithMethods(append(slices.Clip(chosen), method), t, d)
		switch {
		case err != nil:
			log.Warn("leaving a drafter out", "method", method, "cause", err)
		case 4*sized.cacheBytes() < 3*without.cacheBytes():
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

// sizeWithMethods records drafters into t.Model, whether or not they then fit.
func (o Options) sizeWithMethods(methods []string, t Target, d Device) (Result, error) {
	m := t.Model
	drafters, err := o.recordDrafters(methods, t)
	if err != nil {
		return Result{}, err
	}
	sized, err := o.size(m, d, true)
	if err != nil {
		return Result{}, fmt.Errorf("with the drafter %s: %w", drafters, err)
	}
	sized.Speculation = &spec.Config{
		Program:      sized.Program,
		Suffix:       slices.Contains(methods, "suffix"),
		Depth:        o.Speculation.Depth,
		FlopsPerByte: d.Defaults().FlopsPerByte,
	}
	sized.Methods = methods
	sized.separate = t.Drafter
	sized.Drafter = drafters
	if len(m.Program.Drafters) > 0 {
		sized.Drafter += fmt.Sprintf(" (%s)", humanize.IBytes(uint64(m.Program.DraftBytes())))
	}
	return sized, nil
}

// recordDrafters adds the methods' drafters to t.Model, and returns their names for the log.
func (o Options) recordDrafters(methods []string, t Target) (_ string, err error) {
	var names []string
	for _, method := range methods {
		switch method {
		case separate:
			method, err = t.Model.AddDrafter(*t.Drafter)
		case "mtp":
			err = t.Model.AddMTP(t.Weights)
		case "self":
			t.Model.Program.RecordSelfDrafter()
		}
		if err != nil {
			return "", err
		}
		if method != "suffix" || len(methods) == 1 {
			names = append(names, method)
		}
	}
	if !o.UnroundedDrafts {
		selfdraft.QuantizeDrafter(t.Model.Program)
	}
	return strings.Join(names, ", "), nil
}
