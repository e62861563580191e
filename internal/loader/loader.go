// Package loader turns a Config into engines that are ready to run. It finds the checkpoint, opens the devices, sizes
// the KV cache and its tiers, chooses a drafter, and loads the weights, the vision tower and the tokenizer. It knows
// nothing of the flag parser or of HTTP, though its messages name the flags that would help.
//
// Loading fails as early as it can. A model that cannot be served is refused from its config.json, before its weights
// are downloaded, and every other check is made before the weights are read.
package loader

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"strings"
	"sync/atomic"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/control"
	"lathe/internal/engine"
	"lathe/internal/kvcache/events"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
	"lathe/internal/model"
	"lathe/internal/progress"
	"lathe/internal/replica"
)

// Model is a loaded model. The caller must Run it for requests to make progress, and then Close it.
type Model struct {
	// Engine takes requests for all the data-parallel engines.
	Engine replica.Engine
	// Control is nil unless Config.Controllable is set.
	Control *control.Controller
	Text

	// MaxLen bounds the tokens of a prompt and its reply together.
	MaxLen int
	// Vocab is the model's vocabulary size, which may exceed the tokenizer's.
	Vocab int
	// FP8Cache says that the KV cache is rounded to FP8.
	FP8Cache bool
	// WantsStablePrefix says that the prefix cache holds recurrent state or sliding windows, so it keeps a prefix for
	// the next turn only if it was told where the prefix would end.
	WantsStablePrefix bool
	// Routing is zero unless the engines report routed experts.
	Routing engine.Routing
	// RequestBudget is the host memory, in bytes, that queued requests and unsent replies may hold.
	RequestBudget int

	// Vision is nil if the model takes no images. NoVision then says why, or is empty if the model has no tower.
	Vision   *Vision
	NoVision string

	// Summary describes what was loaded, as keys and values for a log record.
	Summary []any

	identity      atomic.Pointer[Identity]
	replySettings func() replySettings

	device  device
	events  *events.Publisher // may be nil
	workers workers
	// drafterWeights are those of a separate drafter, if every wake must read them again.
	drafterWeights *checkpoint.Weights
	log            *slog.Logger
}

// Load prepares a model for serving. Ending ctx stops a download or the reading of weights. It also tells
// Model.Control that the server is shutting down.
func Load(ctx context.Context, c Config, log *slog.Logger) (*Model, error) {
	loaded, err := loadInLayout(ctx, c, log)
	// In vLLM, -dp with --enable-expert-parallel spreads the experts over all the devices, so the usual commands for
	// the largest models have no -tp. Lathe spreads them only over the ranks of one engine.
	narrow, tooFewRanks := errors.AsType[sizing.TooFewRanksError](err)
	if !tooFewRanks || !c.Sizing.Layout.WholeExperts || c.Engines == 1 {
		return loaded, err
	}
	log.Info("the model does not fit in each data-parallel engine, so tensor-parallel ranks share its experts",
		"asked", c.node().Flags(), "layout", narrow.Widest.Flags())
	c.Engines = narrow.Widest.Engines
	c.Sizing.Layout.Ranks = narrow.Widest.Ranks
	return loadInLayout(ctx, c, log)
}

func loadInLayout(ctx context.Context, c Config, log *slog.Logger) (*Model, error) {
	c.progress = progress.NewReporter(log)
	d, err := c.openDevice()
	if err != nil {
		return nil, ListObstacles(c.CheckpointObstacles(ctx), err)
	}
	loaded := &Model{device: d, log: log}
	if c.EventsEndpoint != "" {
		loaded.events, err = events.Start(c.EventsEndpoint, c.EventsTopic)
	}
	if err == nil {
		err = c.load(ctx, loaded, log)
	}
	if err != nil {
		loaded.Close()
		return nil, err
	}
	return loaded, nil
}

// Run runs the engines until ctx ends or one of them fails, which stops the others. It calls failed as soon as an
// engine fails, because the others may be slow to stop.
func (m *Model) Run(ctx context.Context, failed func(error)) error { return m.workers.run(ctx, failed) }

// Close frees the devices and the tiers. It must not be called during Run.
func (m *Model) Close() {
	if m.Control != nil {
		m.Control.Close()
	}
	m.workers.close()
	if m.drafterWeights != nil {
		m.drafterWeights.Close()
	}
	if m.events != nil {
		m.events.Close()
	}
	m.device.close(m.log)
}

// load fills in a Model whose device is open.
func (c *Config) load(ctx context.Context, loaded *Model, log *slog.Logger) error {
	d := loaded.device
	dir, err := c.Source.fetch(ctx, c.Source.Model, hub.Options{
		Revision:    c.Source.Revision,
		SkipWeights: c.Source.RandomWeights,
		Vet:         func(dir string) error { return c.checkBeforeDownload(dir, d) },
	})
	if err != nil {
		return err
	}
	stopReports := c.progress.Start() // a download shows its own progress
	defer stopReports()
	files, m, err := c.openCheckpoint(dir)
	if err != nil {
		return err
	}
	var weights *checkpoint.Weights
	if !c.Source.RandomWeights {
		if err := c.checkBeforeCopy(dir, d); err != nil {
			return err
		}
		weights, err = c.openWeights(ctx, files, log)
		if err != nil {
			return err
		}
		defer func() {
			if loaded.Control == nil {
				weights.Close()
			}
		}()
	}
	if err := c.bind(m, weights); err != nil {
		return err
	}
	if m.Untied {
		log.Warn("config.json ties the LM head to the embeddings, " +
			"but the checkpoint has a different LM head; using that head")
	}
	loaded.Vision, loaded.NoVision, err = c.openVision(files, m, weights, log)
	if err != nil {
		return err
	}
	logFormats(m, log)

	c.chooseLayout(m, d, log)
	target := sizing.Target{Model: m, Weights: weights, Rebuild: func() (*model.Model, error) {
		m, err := model.Build(files.Config)
		if err == nil {
			err = c.reportRouting(m)
		}
		if err != nil {
			return nil, err
		}
		return m, c.bind(m, weights)
	}}
	if c.Sizing.Speculation.Model != "" {
		target.Drafter, err = c.openDrafter(ctx, files.Config, log)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil:
			err = fmt.Errorf("the drafter %s: %w", c.Sizing.Speculation.Model, err)
			c.Sizing.Speculation = sizing.Speculation{Unavailable: err.Error()}
		case target.Drafter.Weights == nil:
		case c.Controllable:
			loaded.drafterWeights = target.Drafter.Weights
		default:
			defer target.Drafter.Weights.Close()
		}
	}
	sized, err := c.size(target, d, loaded.Vision, log)
	if err != nil {
		return err
	}
	if loaded.events != nil {
		sized.Watcher = loaded.events
	}
	if err := c.setLimits(loaded, sized); err != nil {
		return err
	}
	loaded.Text, err = c.loadText(ctx, files.Checkpoint, loaded.Vocab, log)
	if err != nil {
		return err
	}
	debug.FreeOSMemory() // parsing left garbage that would otherwise add to the peak

	loaded.replySettings = c.collectReplySettings(loaded)
	var programs []programHash
	loaded.workers, programs, err = c.startWorkers(ctx, d, sized, loaded.Vision, log)
	if err != nil {
		return err
	}
	for n, w := range loaded.workers {
		loaded.workers[n].engine = engine.New(w.executor, w.config)
	}
	loaded.identify(programs, hub.Commit(dir))
	if len(d.kinds()) > 1 {
		log.Warn("the engines have different kinds of GPU, so a reply depends on the engine that serves it, " +
			"and cannot be replayed; run one server for each kind")
	}
	loaded.Engine = loaded.workers.asOneEngine()
	if c.IgnorePriorities {
		loaded.Engine = withoutPriorities{loaded.Engine}
	}
	loaded.Summary = c.summarize(loaded, sized)
	if c.Controllable {
		first := &weightSet{model: loaded, config: c, first: sized, files: files, tensors: weights, programs: programs}
		loaded.Control = control.New(ctx, allEngines{loaded.Engine, loaded}, first, c.MaxRequests, log)
		loaded.Engine = withController{loaded.Engine, loaded.Control}
	}
	return nil
}

// openWeights copies the weights if they may have to be loaded again, because a trainer may overwrite their folder.
func (c *Config) openWeights(ctx context.Context, files checkpointFiles,
	log *slog.Logger) (*checkpoint.Weights, error) {
	if !c.Controllable {
		return files.Weights()
	}
	log.Info("copying the weights, so that sleep and reloads do not depend on their folder", "to", os.TempDir())
	return files.PrivateWeights(ctx, c.progress)
}

// logFormats says which quantized formats the weights have, if any.
func logFormats(m *model.Model, log *slog.Logger) {
	if formats := m.Formats(); len(formats) > 0 {
		log.Info("serving quantized weights as they were released", "formats", strings.Join(formats, ", "))
	}
	if m.ActivationScales {
		log.Info("the checkpoint's scales for quantized activations are not needed, " +
			"because activations keep at least 16 bits")
	}
}

// bind gives m the checkpoint's weights, or random ones if weights is nil.
func (c *Config) bind(m *model.Model, weights *checkpoint.Weights) error {
	if weights == nil {
		m.Randomize()
		return nil
	}
	if err := m.Bind(weights); err != nil || c.Sizing.CacheDType != arith.FP8 {
		return err
	}
	return m.UseKVScales(weights)
}

// checkBeforeDownload refuses a model that could not be served, given a folder that has only its config files.
func (c *Config) checkBeforeDownload(dir string, d device) error {
	files, m, err := c.openCheckpoint(dir)
	if err != nil {
		return err
	}
	m.AssumeFormats()
	// The tower is checked but not sized, because the formats of its weights are not known yet.
	if _, _, err := c.openVision(files, m, nil, slog.New(slog.DiscardHandler)); err != nil {
		return err
	}
	return c.checkFit(m, d)
}

// checkBeforeCopy refuses a model that could not be served, before minutes are spent on copying its weights.
func (c *Config) checkBeforeCopy(dir string, d device) error {
	if !c.Controllable {
		return nil // there will be no copy
	}
	files, m, err := c.openCheckpoint(dir)
	if err != nil {
		return err
	}
	weights, err := files.Weights()
	if err != nil {
		return err
	}
	defer weights.Close()
	if err := c.bind(m, weights); err != nil {
		return err
	}
	return c.checkFit(m, d)
}

// checkFit sizes a model without its tower and its drafter.
func (c *Config) checkFit(m *model.Model, d device) error {
	assumed := *c // the load chooses the layout again
	assumed.Sizing.Layout = c.Sizing.DefaultLayout(m, d)
	sized, err := assumed.sizeWithoutDrafter(m, d, nil)
	if err != nil {
		return err
	}
	_, err = c.hostTierPages(sized, d.Defaults())
	return err
}

// chooseLayout settles --decode-context-parallel-size if the user has not, and logs the choice.
func (c *Config) chooseLayout(m *model.Model, d device, log *slog.Logger) {
	if !c.Sizing.ChoosesContextRanks(m) {
		return
	}
	c.Sizing.Layout = c.Sizing.DefaultLayout(m, d)
	if c.Sizing.Layout.Context == 1 {
		log.Info("contexts fit with a copy of the latent KV cache on every rank, which needs the fewest collectives; "+
			"a larger -dcp would hold more tokens", "dcp", 1)
	} else {
		log.Info("splitting the latent KV cache among the ranks, to hold more tokens; "+
			"-dcp 1 would need fewer collectives", "dcp", c.Sizing.Layout.Ranks)
	}
}

// sizeWithoutDrafter sizes the model with its vision tower v, which may be nil. The error names any other layouts in
// which the model would fit.
func (c *Config) sizeWithoutDrafter(m *model.Model, d device, v *Vision) (sizing.Result, error) {
	deviceIn := func(n sizing.Node) sizing.Device { return withTower(d.inLayout(n), v) }
	sized, err := c.Sizing.Size(m, deviceIn(c.node()))
	if err != nil {
		return sized, c.Sizing.SuggestLayouts(err, m, c.node(), deviceIn)
	}
	return sized, nil
}

// size chooses the drafter and completes the settings that the engines share. v may be nil.
func (c *Config) size(target sizing.Target, d device, v *Vision, log *slog.Logger) (sizing.Result, error) {
	if _, err := c.sizeWithoutDrafter(target.Model, d, v); err != nil {
		return sizing.Result{}, err
	}
	options := c.Sizing
	options.Speculation = options.Speculation.Resolve(target.Model, target.Weights, log)
	sized, err := options.SizeWithDrafter(target, withTower(d, v), log)
	if err == nil {
		sized, err = options.AddSecondDrafter(sized, target, withTower(d, v), log)
	}
	if err != nil {
		return sized, err
	}
	sized.Limits.HostPages, err = c.hostTierPages(sized, d.Defaults())
	if err != nil {
		return sized, err
	}
	if v != nil {
		sized.Limits.Embedding = v.tower.Program.Tower.Out
	}
	sized.PrefixCaching = c.PrefixCaching
	sized.MaxRequests = (c.MaxRequests + c.Engines - 1) / c.Engines
	sized.StepTimeout = c.StepTimeout

	if options.MaxModelLen == 0 && sized.MaxLen < sized.Model.MaxLen {
		log.Warn("the KV cache cannot hold the model's whole context; serving a shorter one, which "+
			"enters the fingerprint; set --max-model-len to keep both the same at every start",
			"context", sized.MaxLen, "model_context", sized.Model.MaxLen)
	}
	if options.CacheDType == arith.FP8 {
		log.Warn("the KV cache is rounded to FP8, which loses precision; replies will differ from the model's own",
			"layers_with_checkpoint_scales", len(target.Model.KVScales))
	}
	return sized, nil
}

// setLimits fills in what a front end must know of the sizes. It reads the free memory, so it precedes the weights.
func (c *Config) setLimits(loaded *Model, sized sizing.Result) error {
	available, err := capacity.Memory()
	if err != nil {
		return err
	}
	limits := sized.Limits
	loaded.MaxLen = sized.MaxLen
	loaded.Vocab = sized.Model.Program.Vocab()
	loaded.Routing = engine.Routing(sized.Model.Program.Routing())
	loaded.FP8Cache = limits.Cache == arith.FP8
	recurrent := sized.Model.Program.Cells().Count > 0
	loaded.WantsStablePrefix = c.PrefixCaching && (recurrent || sized.Demand.Groups.Window > 0)
	loaded.RequestBudget = capacity.RequestBudget(available, sized.Demand, c.node().Devices(), limits.Pages,
		limits.HostPages)
	return nil
}
