package loader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"reflect"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/control"
	"lathe/internal/fingerprint"
	"lathe/internal/graph"
	"lathe/internal/loader/sizing"
	"lathe/internal/model"
	"lathe/internal/parallel"
)

// A weightSet has all that it takes to load one checkpoint's weights again, without its folder. It implements
// control.Weights.
type weightSet struct {
	model  *Model
	config *Config
	// first is the sizing at the start, which every later load repeats.
	first sizing.Result

	files   checkpointFiles
	tensors *checkpoint.Weights // a private copy; nil if the weights are random
	commit  string
	// programs is the result of hashPrograms.
	programs []programHash
}

// Announce implements control.Weights.
func (w *weightSet) Announce() {
	before := w.model.Identity()
	w.model.identify(w.programs, w.commit)
	w.model.log.Info("identified the weights", "folder", w.files.Dir,
		"fingerprint", w.model.Identity().Fingerprint, "previous", before.Fingerprint)
}

// Close implements control.Weights.
func (w *weightSet) Close() {
	if w.tensors != nil {
		w.tensors.Close()
	}
}

// record returns the programs, bound to the weights. The Vision is nil if the server takes no images.
func (w *weightSet) record() (sizing.Result, *Vision, error) {
	m, err := model.Build(w.files.Config)
	if err == nil {
		err = w.config.reportRouting(m)
	}
	if err != nil {
		return sizing.Result{}, nil, err
	}
	if err := w.config.bind(m, w.tensors); err != nil {
		return sizing.Result{}, nil, err
	}
	var vision *Vision
	if w.model.Vision != nil {
		vision = new(*w.model.Vision)
		vision.tower, err = m.Vision(w.tensors)
		if err != nil {
			return sizing.Result{}, nil, err
		}
	}
	sized, err := w.config.Sizing.Repeat(w.first, sizing.Target{Model: m, Weights: w.tensors})
	return sized, vision, err
}

// ReadNext implements control.Weights.
func (w *weightSet) ReadNext(ctx context.Context, folder string) (control.Weights, error) {
	stopReports := w.config.progress.Start()
	defer stopReports()
	config := *w.config
	config.Source.RandomWeights = false
	next := &weightSet{model: w.model, config: &config, first: w.first}
	folder = cmp.Or(folder, w.files.Dir)
	var err error
	next.files, _, err = config.openCheckpoint(folder)
	if err != nil {
		return nil, err
	}
	if err := w.checkSameArchitecture(next.files.Config); err != nil {
		return nil, err
	}
	if err := w.checkSameText(ctx, next.files); err != nil {
		return nil, err
	}
	next.commit = hub.Commit(folder)
	next.tensors, err = next.files.PrivateWeights(ctx, config.progress)
	if errors.Is(err, checkpoint.ErrNoCopy) {
		return nil, fmt.Errorf("%w: %w", control.ErrNotRead, err)
	}
	if err != nil {
		return nil, err
	}
	if err := next.checkAndHash(ctx); err != nil {
		next.Close()
		return nil, err
	}
	return next, nil
}

// checkSameArchitecture compares the programs that two configs record, and not their texts, because transformers
// respells a config when it saves one.
func (w *weightSet) checkSameArchitecture(config []byte) error {
	describe := func(config []byte) ([]any, error) {
		m, err := model.Build(config)
		if err != nil {
			return nil, err
		}
		description := []any{m.Type, m.MaxLen, m.Program}
		if w.model.Vision == nil {
			return description, nil
		}
		tower, err := m.Vision(nil)
		return append(description, tower), err
	}
	served, errServed := describe(w.files.Config)
	offered, errOffered := describe(config)
	if err := cmp.Or(errServed, errOffered); err != nil || reflect.DeepEqual(served, offered) {
		return err
	}
	return fmt.Errorf("its config.json describes another model, which needs a restart; these settings differ: %s",
		strings.Join(differingSettings("", gjson.ParseBytes(w.files.Config), gjson.ParseBytes(config)), ", "))
}

// differingSettings returns the sorted paths of the values that differ between two JSON objects.
func differingSettings(prefix string, a, b gjson.Result) (paths []string) {
	left, right := a.Map(), b.Map()
	for _, object := range []map[string]gjson.Result{left, right} {
		for name := range object {
			if left[name].IsObject() && right[name].IsObject() {
				paths = append(paths, differingSettings(prefix+name+".", left[name], right[name])...)
			} else if !reflect.DeepEqual(left[name].Value(), right[name].Value()) {
				paths = append(paths, prefix+name)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// checkSameText checks that a start from the folder would prepare requests as the server does. A folder that has no
// tokenizer or no image processor, as model.save_pretrained writes it, leaves the server's in use.
func (w *weightSet) checkSameText(ctx context.Context, files checkpointFiles) error {
	c, m := w.config, w.model
	offered := &Model{Text: m.Text, MaxLen: m.MaxLen, Vision: m.Vision, device: m.device}
	var err error
	if c.Text.Tokenizer == "" && c.Text.TokenizerRevision == "" && files.HasTokenizer() {
		offered.Text, err = c.loadText(ctx, files.Checkpoint, m.Vocab, slog.New(slog.DiscardHandler))
	} else {
		err = c.Text.checkSameGeneration(w.files.Generation, files.Generation)
	}
	if err != nil {
		return err
	}
	if m.Vision != nil {
		settings, err := files.ImageProcessor()
		if err == nil {
			offered.Vision = new(*m.Vision)
			offered.Vision.Processor, err = c.Images.newProcessor(w.first.Model.Type, m.Vision.tower, settings)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}

	a, b := m.replySettings(), c.collectReplySettings(offered)()
	differ := func(x, y any) bool { return fingerprint.Of(x) != fingerprint.Of(y) }
	// transformers 5 rebuilds a tokenizer from its class, so it may save other rules for splitting text than it read.
	// SmolLM2 loses its rule for digits in that way. The weights depend only on the tokens.
	if a.Tokenizer != b.Tokenizer && m.Tokenizer.SameTokens(offered.Tokenizer) {
		m.log.Warn("the folder's tokenizer has the server's tokens but other rules, so the server keeps its own; " +
			"a fresh start has the same fingerprint only if --tokenizer names the server's")
		b.Tokenizer = a.Tokenizer
	}
	switch {
	case a.Tokenizer != b.Tokenizer:
		return errDiffers("tokenizer differs")
	case a.Template != b.Template:
		return errDiffers("chat template differs")
	case differ(a.SpecialTokens, b.SpecialTokens):
		return errDiffers("special tokens differ")
	case differ(a.ImageProcessor, b.ImageProcessor):
		return errDiffers("image processor differs")
	case differ(a, b):
		return errOtherDefaults
	}
	return nil
}

func errDiffers(what string) error {
	return fmt.Errorf("its %s from the server's, and only the weights can change without a restart", what)
}

var errOtherDefaults = errDiffers("sampling defaults or end-of-sequence tokens (generation_config.json) differ")

func (c TextConfig) checkSameGeneration(served, offered checkpoint.Generation) error {
	a, errServed := c.generation(served)
	b, errOffered := c.generation(offered)
	if err := cmp.Or(errServed, errOffered); err != nil {
		return err
	}
	if !reflect.DeepEqual(withDefaults(a), withDefaults(b)) {
		return errOtherDefaults
	}
	return nil
}

// withDefaults returns sampling defaults in a form that does not depend on which of them a file spells out.
func withDefaults(g checkpoint.Generation) Text {
	text := samplingOf(g)
	text.Sampling.StopTokens = slices.Compact(slices.Sorted(slices.Values(g.EOS)))
	return text
}

// checkAndHash binds the tensors, checks that they take the same memory as those at the start, and sets w.programs.
func (w *weightSet) checkAndHash(ctx context.Context) error {
	sized, vision, err := w.record()
	if err != nil {
		return err
	}
	if err := checkSameFormats(w.first.Model.Program, sized.Model.Program); err != nil {
		return err
	}
	programs, err := parallel.Split(sized.Model.Program, w.config.Sizing.Layout)
	if err != nil {
		return err
	}
	if vision != nil {
		if err := checkSameFormats(w.model.Vision.tower.Program, vision.tower.Program); err != nil {
			return err
		}
		programs = append(programs, vision.tower.Program)
	}
	if !sized.SameDrafters(w.first) {
		w.model.log.Warn("the folder has no MTP head, so suffix drafts take its place, which changes no reply")
	}
	makeInterruptible(ctx, programs)
	w.programs, err = hashPrograms(w.config.watchWeights(programs), programs)
	return err
}

// checkSameFormats compares the matrices of two programs of one architecture, without their drafters'. A vector may
// have any dtype, because every back end widens it.
func checkSameFormats(served, offered *graph.Program) error {
	matrices := func(p *graph.Program) []*graph.Weight {
		skipped := func(w *graph.Weight) bool { return w.Draft || len(w.Shape) < 2 }
		return slices.DeleteFunc(slices.Clone(p.Weights), skipped)
	}
	before, after := matrices(served), matrices(offered)
	if len(before) != len(after) {
		return errors.New("its LM head is tied to the embeddings and the server's is not, or the other way round")
	}
	for i, w := range after {
		if w.DType != before[i].DType {
			return fmt.Errorf("tensor %s has type %v, but the server's has %v; save the model in that type",
				w.Name, w.DType, before[i].DType)
		}
		if w.Scheme != before[i].Scheme {
			return fmt.Errorf("tensor %s is not quantized as the server's is", w.Name)
		}
	}
	return nil
}
