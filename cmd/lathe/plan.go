package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/sim"
	"lathe/internal/bench/trace"
	"lathe/internal/bench/workload"
	"lathe/internal/capacity"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/graph"
	"lathe/internal/plan"
	"lathe/internal/sched"
	"lathe/internal/spec"
)

type planCommand struct {
	Model    string `arg:"" help:"A folder with a config.json, or a name on the Hugging Face Hub. No weights are read."`
	Revision string `help:"Branch, tag or commit on the Hub."`
	GPU      string `default:"h100" enum:"h100,h200,h20,b200,rtx-pro-6000,cpu" help:"One of ${enum}; cpu measures this machine."`
	GPUs     int    `name:"gpus" default:"1" enum:"1,2,4,8" help:"GPUs that share each layer: ${enum}."`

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
	return c.check()
}

// A plannedGPU is each of the GPUs that share a model.
type plannedGPU struct {
	sim.Hardware
	count int
	share float64
}

func (plannedGPU) defaults() defaults { return gpuDefaults }

func (g plannedGPU) measure(p *graph.Program, limits backend.Limits, d *capacity.Demand) (_ int, err error) {
	d.Footprint, err = cuda.Footprint(&driver.Device{Processors: 132, SharedBytes: 227 << 10}, p, limits)
	// Key heads are repeated if GPUs outnumber them. Recurrent heads are many, and always divide.
	ways := max(1, min(g.count, p.Work().KVHeads))
	d.GPU, d.Weights, d.Page, d.StatePages = true, d.Weights/g.count, d.Page/ways, (d.StatePages*ways+g.count-1)/g.count
	return max(0, int(g.share*float64(g.Memory))-contextBytes), err
}

func (c *planCommand) Run(ctx context.Context, log *slog.Logger) error {
	dir, err := hub.Resolve(ctx, c.Model, hub.Options{Revision: c.Revision, SkipWeights: true, Progress: os.Stderr})
	if err != nil {
		return err
	}
	_, m, err := open(dir)
	if err != nil {
		return err
	}
	m.Randomize() // which gives the weights the format that the config declares

	hardware := sim.GPUs[c.GPU]
	var device sizer = plannedGPU{hardware, c.GPUs, or(c.GPUMemoryUtilization, usualShare)}
	if c.GPU == "cpu" {
		device = newCPU(0)
	}
	trunk := *m.Program
	config, err := c.speculate(m, nil, device, log)
	demand := config.demand
	if err == nil && c.GPU == "cpu" {
		hardware, err = plan.MeasureCPU(&trunk, config.Limits.Cache, newCPU(0).Options)
	}
	if err != nil {
		return err
	}
	config.Limits.HostPages = min(c.hostTier(config.Limits, demand.Page*c.GPUs, math.MaxInt, device.defaults()), 1<<24)
	server := plan.Server{Model: sim.Model{Hardware: hardware, Devices: c.GPUs, Work: m.Program.Work(), Cache: config.Limits.Cache},
		Policy: sched.Config{Limits: config.Limits, StatePages: demand.StatePages, Reuse: true, Without: c.Without, Goal: c.StepLatencyGoal.Seconds()}}
	printFit(os.Stdout, server, demand)
	if p := m.Program; p.Drafter != nil {
		server.Model.Drafter = sim.Drafter{Drafter: p.Drafter, Guessing: p.PassWork(graph.DraftPass), Following: p.PassWork(graph.FollowPass), Acceptance: c.DraftAcceptance}
		server.Speculation = &spec.Config{Program: p, Depth: config.Speculation.Depth, Balance: hardware.Flops / hardware.Bandwidth}
		fmt.Printf("The weights include a drafter, %s. Its guesses are assumed to stand with a chance of %v.\n", strings.TrimSuffix(config.drafts, " and suffix"), c.DraftAcceptance)
	}
	if c.Workload == "none" {
		return nil
	}
	name, load, err := c.workload(config.MaxLen)
	if err != nil {
		return err
	}

	rows := []planRow{{"Lathe", server}}
	if c.Ablation {
		for i, mechanism := range sched.MechanismNames {
			rows = append(rows, planRow{"without " + mechanism, server})
			rows[i+1].Policy.Without |= 1 << i
		}
		rows = append(rows, planRow{"baseline", server})
		rows[len(rows)-1].Policy.Without = sched.Baseline
	}
	return printRuns(ctx, os.Stdout, name, load, rows)
}

func (c *planCommand) workload(context int) (name string, w plan.Workload, err error) {
	concurrency, scale := int(c.MaxConcurrency), float64(c.Scale)
	if concurrency == 0 {
		if concurrency = 32; c.Workload == "burst" {
			concurrency = 96
		}
	}
	longest, remedy := workload.FirstTurnTokens(scale), "--scale"
	switch c.Workload {
	case "agents":
		name, w = fmt.Sprintf("%d agent workflows in flight for %v", concurrency, c.Duration), plan.Agents(concurrency, c.Duration.Seconds(), scale, context, c.Seed)
	case "burst":
		name, w = fmt.Sprintf("A burst of %d agent workflows", concurrency), plan.Agents(concurrency, 0, scale, context, c.Seed)
	case "fixed":
		requests := int(c.NumPrompts)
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
