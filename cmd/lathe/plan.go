package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"lathe/internal/bench/trace"
	"lathe/internal/bench/workload"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/plan"
	"lathe/internal/sched"
)

type planCommand struct {
	Model    string `arg:"" help:"A folder with a config.json, or a name on the Hugging Face Hub. No weights are read."`
	Revision string `help:"Branch, tag or commit on the Hub."`
	GPU      string `default:"h100" enum:"${gpus},cpu" help:"One of ${enum}; cpu measures this machine."`
	GPUs     int    `name:"gpus" default:"1" enum:"1,2,4,8" help:"GPUs in the node: ${enum}. Unless a layout is given, the best is found."`

	sizeFlags `embed:""`

	Workload        string        `default:"agents" enum:"agents,burst,fixed,trace,none" help:"One of ${enum}."`
	MaxConcurrency  count         `placeholder:"N" help:"Workflows or requests in flight (default: 32, and 96 in a burst)."`
	Duration        time.Duration `default:"30m" help:"Length of the agents workload."`
	Scale           factor        `default:"1" placeholder:"F" help:"Multiplies the agents' lengths, as in 1/4."`
	Seed            uint64        `help:"Fixes the agents' lengths."`
	InputLen        count         `default:"1024" help:"Prompt length of the fixed workload."`
	OutputLen       count         `default:"1024" help:"Its reply length."`
	NumPrompts      count         `placeholder:"N" help:"Its requests (default: twice the concurrency)."`
	DatasetPath     string        `placeholder:"FILE" help:"A Mooncake trace."`
	DraftAcceptance float64       `default:"0.8" placeholder:"F" help:"With --speculative-config, the chance that a guess stands if those before it do (default: ${default})."`
	Ablation        bool          `help:"Also simulate the scheduler without each of its mechanisms, and without all."`
}

// Validate is called by the flag parser.
func (c *planCommand) Validate() error {
	switch {
	case c.GPU == "cpu" && c.GPUs > 1:
		return errors.New("--gpus does not go with --gpu cpu")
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
	case c.SpeculativeConfig.method == "suffix":
		return errors.New("a simulation has no text for suffix drafts; use the method mtp, self or auto")
	case c.Scale < 1./64:
		return errors.New("--scale must be at least 1/64")
	}
	whole := c.sizeFlags
	whole.TensorParallelSize = cmp.Or(c.TensorParallelSize, count(c.GPUs))
	return whole.check()
}

func (c *planCommand) Run(ctx context.Context, log *slog.Logger) error {
	dir, err := hub.Resolve(ctx, c.Model, hub.Options{Revision: c.Revision, SkipWeights: true, Progress: os.Stderr})
	if err != nil {
		return err
	}
	files, err := checkpoint.Open(dir)
	if err != nil {
		return err
	}
	all, err := c.deployments(files.Config, log)
	if err != nil {
		return err
	}
	best, err := c.recommend(ctx, os.Stdout, all)
	if err != nil {
		return err
	}
	if printFit(os.Stdout, best); best.Speculation != nil {
		fmt.Printf("The weights include a drafter, %s. Its guesses are assumed to stand with a chance of %v.\n", best.drafts, c.DraftAcceptance)
	}
	if c.Workload == "none" {
		return nil
	}
	name, load, err := c.workload(best)
	if err != nil {
		return err
	}
	rows := []planRow{{"Lathe", best.Server}}
	if c.Ablation {
		for i, mechanism := range sched.MechanismNames {
			rows = append(rows, planRow{"without " + mechanism, best.Server})
			rows[i+1].Policy.Without |= 1 << i
		}
		rows = append(rows, planRow{"baseline", best.Server})
		rows[len(rows)-1].Policy.Without = sched.Baseline
	}
	if best.engines > 1 {
		name += fmt.Sprintf(", on each of the %d engines", best.engines)
	}
	return printRuns(ctx, os.Stdout, name, load, rows)
}

func (c *planCommand) concurrency() int {
	if c.MaxConcurrency == 0 && c.Workload == "burst" {
		return 96
	}
	return cmp.Or(int(c.MaxConcurrency), 32)
}

// workload returns one engine's share.
func (c *planCommand) workload(d deployment) (name string, w plan.Workload, err error) {
	concurrency, scale, context := c.concurrency()/d.engines, float64(c.Scale), d.Policy.Limits.Context
	longest, remedy := workload.FirstTurnTokens(scale), "--scale"
	switch c.Workload {
	case "agents":
		name, w = fmt.Sprintf("%d agent workflows in flight for %v", concurrency, c.Duration), plan.Agents(concurrency, c.Duration.Seconds(), scale, context, c.Seed)
	case "burst":
		name, w = fmt.Sprintf("A burst of %d agent workflows", concurrency), plan.Agents(concurrency, 0, scale, context, c.Seed)
	case "fixed":
		requests := int(c.NumPrompts) / d.engines
		if requests == 0 {
			requests = 2 * concurrency
		}
		longest, remedy = int(c.InputLen+c.OutputLen), "--input-len"
		name, w = fmt.Sprintf("%d requests of %d/%d, %d at a time", requests, c.InputLen, c.OutputLen, concurrency),
			plan.Fixed(int(c.InputLen), int(c.OutputLen), concurrency, requests)
	default:
		t, err := trace.Read(c.DatasetPath, 0)
		if err != nil {
			return "", w, err
		}
		all := len(t.Arrivals)
		calls := slices.DeleteFunc(t.Arrivals, func(call trace.Call) bool { return call.Input+max(call.Output, 1) > context })
		if len(calls) == 0 {
			return "", w, fmt.Errorf("%s has no Mooncake request that fits the context of %d", c.DatasetPath, context)
		}
		return fmt.Sprintf("The %d of the trace's %d requests that fit the context", len(calls), all), plan.Arrivals(calls), nil
	}
	if longest > context {
		err = fmt.Errorf("the workload needs a context of %d, and there is %d; lower %s", longest, context, remedy)
	}
	return name, w, err
}
