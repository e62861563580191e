// Command lathe serves language models through the OpenAI and Anthropic APIs, and benchmarks such servers. This
// package holds only the flags and the wiring. The decisions made at startup are in internal/loader.
package main

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/sim"
)

type commands struct {
	VersionFlag kong.VersionFlag `name:"version" help:"Print the version."`

	Serve    serveCommand    `cmd:"" help:"Serve a model. The flags of vllm serve are understood too."`
	RunBatch runBatchCommand `cmd:"" help:"Run a file of requests in OpenAI's batch format, without a server. --model may name the model."`
	Chat     chatCommand     `cmd:"" help:"Chat with a running server."`
	Bench    benchCommand    `cmd:"" help:"Benchmark any OpenAI-compatible server."`
	Plan     planCommand     `cmd:"" help:"Estimate, without weights or a GPU, how a model would fit and serve."`
	Check    checkCommand    `cmd:"" help:"Test this machine's device for exactness, and time its kernels."`
	Version  versionCommand  `cmd:"" help:"Print the version, Go's version and the platform."`

	// The name of this command is cuda.ProbeCommand.
	ProbeFastKernels probeCommand `cmd:"" hidden:""`
}

func main() {
	if len(os.Args) == 1 {
		os.Args = append(os.Args, "--help")
	}
	var all commands
	parser := newParser(&all)
	command, err := all.parse(parser, os.Args[1:])
	parser.FatalIfErrorf(err)
	err = command.Run()
	if err != nil && (all.Serve.LogFormat == "json" || all.RunBatch.LogFormat == "json") {
		slog.Error("stopped", "cause", err)
		os.Exit(1)
	}
	parser.FatalIfErrorf(err)
}

func newParser(all *commands) *kong.Kong {
	return kong.Must(all,
		kong.Name("lathe"),
		kong.Description("A fast, exact inference server for language models."),
		kong.Vars{"version": versionLine(), "gpus": strings.Join(slices.Sorted(maps.Keys(sim.GPUs)), ","),
			"fast_kernel_timeout": cuda.DefaultFastKernelTimeout.String()},
		kong.PostBuild(adaptRunBatchHelp),
		kong.BindSingletonProvider(untilSignal),
		kong.Bind(slog.Default()))
}

// untilSignal returns a context that ends at SIGINT or SIGTERM. kong calls it only for commands that take a context.
func untilSignal() context.Context {
	ctx, restore := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, restore) // a second signal ends the process at once
	return ctx
}
