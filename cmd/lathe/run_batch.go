package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"time"

	"golang.org/x/term"

	"lathe/internal/loader"
	"lathe/internal/loader/capacity"
	"lathe/internal/runbatch"
	"lathe/internal/server"
	"lathe/internal/server/httpcall"
)

func (c *runBatchCommand) Run(ctx context.Context) error {
	log := c.startLog()
	c.warnOfIgnored(log)
	files := runbatch.Config{Input: c.InputFile, Output: c.OutputFile, TempDir: c.OutputTmpDir, Log: log}
	if c.LogFormat == "text" && !c.AccessLog && term.IsTerminal(int(os.Stderr.Fd())) {
		files.Terminal = os.Stderr
	}
	job, err := runbatch.Open(ctx, files)
	if err != nil {
		return err
	}
	defer job.Close()

	options := server.Options{AccessLog: c.AccessLog, ForgetResponses: true, Version: version()}
	stopTracing, err := c.startTracing(ctx, &options, log)
	if err != nil {
		return err
	}
	defer stopTracing()
	handler := server.New(log, options)
	if c.EnableMetrics {
		stop, err := c.serveMetrics(handler, log)
		if err != nil {
			return err
		}
		defer stop()
	}

	config := c.batchLoaderConfig(ctx, job, log)
	m, err := loader.Load(ctx, *config, log)
	if err != nil {
		return err
	}
	limitHeap(capacity.HeapGrowth(m.RequestBudget))
	handler.Ready(c.servedModel(m))
	log.Info("ready", slices.Concat([]any{"model", c.servedNames()[0]}, m.Summary)...)
	return runWithEngines(ctx, m, config.StopTimeout(), func(ctx context.Context) error {
		return job.Run(ctx,
			runbatch.Server{Handler: handler, Fingerprint: m.Identity().Fingerprint, MaxInflight: c.maxInflight()})
	})
}

// runWithEngines runs a model's engines for as long as work takes, and then closes the model. If an engine fails, the
// context of work ends.
func runWithEngines(ctx context.Context, m *loader.Model, stopTimeout time.Duration,
	work func(context.Context) error) error {
	working, stopWork := context.WithCancelCause(ctx)
	defer stopWork(nil)
	running, stopEngines := context.WithCancel(context.WithoutCancel(ctx))
	enginesEnded := make(chan error, 1)
	go func() {
		err := m.Run(running, stopWork)
		m.Close()
		enginesEnded <- err
	}()

	err := work(working)
	stopEngines()
	select {
	case engineErr := <-enginesEnded:
		if errors.Is(err, engineErr) {
			return err
		}
		return errors.Join(engineErr, err)
	case <-time.After(stopTimeout):
		return errors.Join(err, errEngineHangs)
	}
}

// batchLoaderConfig changes the defaults that serve chose for clients who are waiting.
func (c *runBatchCommand) batchLoaderConfig(ctx context.Context, job *runbatch.Job, log *slog.Logger) *loader.Config {
	config := c.loaderConfig()
	config.Source.Progress = c.progress(log)
	config.MaxRequests = 0 // --max-inflight is the only limit
	if config.Sizing.StepLatencyGoal == 0 {
		config.Sizing.StepLatencyGoal = batchStepLatencyGoal
	}
	config.FastKernels.Revoked = revokedKernels()
	config.FastKernels.Restart = func(revoked []string) error {
		if job.Piped() {
			return fmt.Errorf("the fast kernels %v failed, and a restart without them could not read the pipe again; "+
				"give the input as a file, or use --no-fast-kernels", revoked)
		}
		return restartWithout(ctx, revoked)
	}
	return config
}

// batchStepLatencyGoal is long, because nobody reads a batch's tokens as they come, and full steps are the fastest.
const batchStepLatencyGoal = 5 * time.Second

// serveMetrics serves /metrics and no other route.
func (c *runBatchCommand) serveMetrics(handler http.Handler, log *slog.Logger) (stop func(), _ error) {
	listener, address, err := c.listen()
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("/metrics", handler)
	timeouts := httpcall.DefaultTimeouts
	metrics := &http.Server{Handler: mux, ReadHeaderTimeout: timeouts.Header, ReadTimeout: timeouts.Request,
		IdleTimeout: timeouts.Idle, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn)}
	go func() {
		if err := metrics.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Warn("the metrics are no longer served", "cause", err)
		}
	}()
	log.Info("serving the metrics", "address", address+"/metrics")
	return func() { metrics.Close() }, nil
}
