package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/graph"
	"lathe/internal/loader"
	"lathe/internal/loader/capacity"
	"lathe/internal/server"
)

// exitAfterFailure is how long the process may live on after an engine has failed. It bounds the wait for slow
// clients, for the other engines' disk writes, and for a device that hangs while it is freed.
const exitAfterFailure = 5 * time.Second

func (c *serveCommand) Run(ctx context.Context) error {
	ended := make(chan error, 1)
	failed := func(err error) { time.AfterFunc(exitAfterFailure, func() { ended <- err }) }
	go func() { ended <- c.serve(ctx, failed) }()
	return <-ended
}

// serve listens before it loads the model, so that a busy port is reported before a long download, and health probes
// are answered during it. It calls failed as soon as an engine fails.
func (c *serveCommand) serve(ctx context.Context, failed func(error)) error {
	log := c.startLog()
	c.warnOfIgnored(log)
	listener, address, err := c.listen()
	if err != nil {
		return err
	}
	c.warnIfUnprotected(listener.Addr(), log)
	options := c.serverOptions(c.AccessLog)
	options.SummaryInterval = c.summaryInterval()
	stopTracing, err := c.startTracing(ctx, &options, log)
	if err != nil {
		return err
	}
	defer stopTracing()
	options.Development = c.development()
	httpServer := server.New(log, options)
	config := c.loaderConfig()
	config.Controllable = c.controllable()
	config.Source.Progress = c.progress(log)

	serving, stopServing := context.WithCancel(ctx)
	defer stopServing()
	config.FastKernels.Revoked = revokedKernels()
	config.FastKernels.Restart = func(revoked []string) error { return restartWithout(serving, revoked) }
	// The engines outlast the HTTP server, so that open requests can finish while it shuts down.
	running, stopEngines := context.WithCancel(context.WithoutCancel(ctx))
	loadAndRun := func() error {
		m, err := c.load(serving, *config, log)
		if err != nil {
			return err
		}
		defer m.Close()
		limitHeap(capacity.HeapGrowth(m.RequestBudget))
		httpServer.Control(server.Controlled{Controller: m.Control, HasDisk: config.DiskDir != ""})
		httpServer.Ready(c.servedModel(m))
		log.Info("ready", slices.Concat([]any{"model", c.servedNames()[0]}, m.Summary, []any{"address", address})...)
		return m.Run(running, func(err error) {
			stopServing()
			failed(err)
		})
	}
	enginesEnded := make(chan error, 1)
	go func() {
		defer stopServing()
		enginesEnded <- loadAndRun()
	}()

	err = httpServer.Serve(serving, listener)
	stopServing()
	stopEngines()
	select {
	case engineErr := <-enginesEnded:
		return errors.Join(err, engineErr)
	case <-time.After(config.StopTimeout()):
		return errors.Join(err, errEngineHangs)
	}
}

var errEngineHangs = errors.New("the engine did not stop in time; leaving without it")

func (c *serveCommand) warnOfIgnored(log *slog.Logger) {
	if len(c.ignored) > 0 {
		log.Warn("these flags do not apply, and are ignored", "flags", strings.Join(c.ignored, ", "))
	}
}

func (c *serveCommand) servedNames() []string {
	if len(c.ServedModelName) == 0 {
		return []string{c.Model}
	}
	return c.ServedModelName
}

// servedModel describes a loaded model to the front end, and adds the flags that concern only requests.
func (c *serveCommand) servedModel(m *loader.Model) frontend.Model {
	served := frontend.Model{
		Names:             c.servedNames(),
		Root:              c.Model,
		MaxLen:            m.MaxLen,
		Vocab:             m.Vocab,
		PageTokens:        graph.PageTokens,
		WantsStablePrefix: m.WantsStablePrefix,
		Identity:          func() frontend.Identity { return frontend.Identity(m.Identity()) },
		Engine:            m.Engine,
		Tokenizer:         m.Tokenizer,
		Template:          m.Template,
		Format:            m.Format,
		Variables:         m.TemplateVariables,
		NoVision:          m.NoVision,
		Defaults:          m.Sampling,
		Logprobs:          c.logprobsConfig(),
		Routing:           m.Routing,
		MaxNewTokens:      m.MaxNewTokens,
		MemoryBudget:      m.RequestBudget,
	}
	if m.Control != nil {
		served.Enter = m.Control.Enter
	}
	if m.FP8Cache {
		served.CacheDtype = "fp8"
	}
	if v := m.Vision; v != nil {
		served.Vision = &frontend.Vision{
			Token:     v.Token,
			MaxImages: c.maxImages(),
			Domains:   c.AllowedMediaDomains,
			Layout:    v.Processor.Layout,
			Prepare: func(ctx context.Context, salt string, file []byte) (images []engine.Image, err error) {
				tiles, err := v.Processor.Admit(ctx, salt, file)
				for _, tile := range tiles {
					images = append(images, tile)
				}
				return images, err
			},
		}
	}
	return served
}
