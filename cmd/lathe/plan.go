package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"lathe/internal/backend/sim"
	"lathe/internal/loader"
	"lathe/internal/plan"
)

type planCommand struct {
	Model    string  `arg:"" help:"A folder with a config.json, or a name on the Hugging Face Hub. No weights are read."`
	Revision string  `help:"Branch, tag or commit on the Hub."`
	GPU      *string `enum:"${gpus},cpu" placeholder:"NAME" help:"One of ${enum}; cpu measures this machine (default: the GPU in --calibration, or else h100)."`
	GPUs     int     `name:"gpus" default:"1" enum:"1,2,4,8" help:"GPUs in the node: ${enum}. Unless a layout is given, the possible layouts are compared."`

	Calibration string    `placeholder:"FILE" help:"A report of lathe check. Its timings replace the estimates of Lathe's kernels."`
	HostMemory  gibibytes `placeholder:"GiB" help:"Host memory that the server may use, which bounds the offloaded KV cache (default: 256)."`

	sizeFlags `embed:""`

	Workload        string        `default:"agents" enum:"agents,burst,fixed,trace,none" help:"The load to simulate: one of ${enum}; none only sizes the model."`
	MaxConcurrency  count         `placeholder:"N" help:"Workflows or requests in flight (default: 32, and 96 in a burst)."`
	Duration        time.Duration `default:"30m" help:"Simulated duration of the agents workload."`
	Scale           factor        `default:"1" placeholder:"F" help:"Multiplies the agents' prompt and reply lengths, as in 1/4."`
	Seed            uint64        `help:"Random seed for the agents' prompt and reply lengths."`
	InputLen        count         `default:"1024" help:"Prompt length of the fixed workload."`
	OutputLen       count         `default:"1024" help:"Reply length of the fixed workload."`
	NumPrompts      count         `placeholder:"N" help:"Requests in the fixed workload (default: twice the concurrency)."`
	DatasetPath     string        `placeholder:"FILE" help:"A Mooncake trace, for the trace workload."`
	DraftAcceptance float64       `default:"0.8" placeholder:"F" help:"With --speculative-config, the chance that a draft token is accepted, given that the earlier ones were (default: ${default})."`
	Ablation        bool          `help:"Also simulate the scheduler without each of its mechanisms, and without them all."`
}

// Validate is called by the flag parser.
func (c *planCommand) Validate() error {
	switch {
	case c.gpu() == "cpu" && c.GPUs > 1:
		return errors.New("--gpus does not go with --gpu cpu")
	case c.gpu() == "cpu" && (c.Calibration != "" || c.HostMemory != 0):
		return errors.New("--calibration and --host-memory do not go with --gpu cpu, which measures this machine")
	case c.GPUs%c.layout().Ranks != 0:
		return errors.New("--tensor-parallel-size must divide --gpus")
	case (c.Workload == "trace") != (c.DatasetPath != ""):
		return errors.New("--workload trace and --dataset-path go together")
	case c.Duration <= 0 || c.Duration > 24*time.Hour:
		return errors.New("--duration must be positive and at most 24h")
	case c.MaxConcurrency > 1<<14 || c.NumPrompts > 1<<20:
		return errors.New("--max-concurrency must be at most 16384, and --num-prompts at most 1048576")
	case !(c.DraftAcceptance >= 0 && c.DraftAcceptance <= 1):
		return errors.New("--draft-acceptance must be from 0 to 1")
	case c.SpeculativeConfig.Method == "suffix":
		return errors.New("a simulation has no text for suffix drafts; use the method mtp, self or auto")
	case c.Scale < 1./64:
		return errors.New("--scale must be at least 1/64")
	}
	oneEngine := c.sizeFlags
	oneEngine.TensorParallelSize = cmp.Or(c.TensorParallelSize, count(c.GPUs))
	return oneEngine.checkSizes()
}

func (c *planCommand) gpu() string { return valueOr(c.GPU, "h100") }

// readCalibration returns nil without --calibration.
func (c *planCommand) readCalibration(log *slog.Logger) (*plan.Calibration, error) {
	if c.Calibration == "" {
		return nil, nil
	}
	calibration, err := plan.ReadCalibration(c.Calibration)
	if err != nil {
		return nil, fmt.Errorf("--calibration: %w", err)
	}
	if c.GPU != nil && !calibration.Hardware.AsFastAs(sim.GPUs[*c.GPU]) {
		return nil, fmt.Errorf("--calibration: %s timed the GPU %q, which is not --gpu %s; "+
			"leave out --gpu to plan for the timed GPU", c.Calibration, calibration.Hardware.Name, *c.GPU)
	}
	if len(calibration.Failed) > 0 {
		log.Warn("some checks in the calibration's report failed, so Lathe may not work on that GPU",
			"checks", strings.Join(calibration.Failed, ","))
	}
	return calibration, nil
}

func (c *planCommand) Run(ctx context.Context, log *slog.Logger) error {
	calibration, err := c.readCalibration(log)
	if err != nil {
		return err
	}
	source := loader.Source{Model: c.Model, Revision: c.Revision, Progress: os.Stderr}
	modelConfig, err := source.ReadConfig(ctx)
	if err != nil {
		return err
	}
	var drafterConfig []byte
	if asked := c.SpeculativeConfig; asked.Model != "" {
		source.Model, source.Revision = asked.Model, asked.Revision
		if drafterConfig, err = source.ReadConfig(ctx); err != nil {
			return fmt.Errorf("the drafter %s: %w", asked.Model, err)
		}
	}
	options := c.sizingOptions()
	options.Layout.Ranks = int(c.TensorParallelSize) // without the flag, every number of ranks is tried
	config := plan.Config{
		ModelConfig:     modelConfig,
		DrafterConfig:   drafterConfig,
		GPU:             c.gpu(),
		GPUs:            c.GPUs,
		Calibration:     calibration,
		HostMemory:      int(c.HostMemory),
		Sizing:          options,
		DraftAcceptance: c.DraftAcceptance,
		Ablation:        c.Ablation,
		Progress:        plan.NewProgress(os.Stderr, term.IsTerminal(int(os.Stderr.Fd()))),
		Scenario: plan.Scenario{
			Kind:        c.Workload,
			Concurrency: int(c.MaxConcurrency),
			Duration:    c.Duration,
			Scale:       float64(c.Scale),
			Seed:        c.Seed,
			InputLen:    int(c.InputLen),
			OutputLen:   int(c.OutputLen),
			Requests:    int(c.NumPrompts),
			TracePath:   c.DatasetPath,
		},
	}
	return loader.ListObstacles(plan.Report(ctx, os.Stdout, config, log))
}
