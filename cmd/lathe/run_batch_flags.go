package main

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"lathe/internal/cli/vllmargs"
	"lathe/internal/loader"
)

const runBatchName = "run-batch"

// runBatchCommand has all of serve's flags, so that one config file and one fingerprint suit both commands.
type runBatchCommand struct {
	batchFlags   `embed:"" group:"Batch"`
	serveCommand `embed:""`
}

type batchFlags struct {
	InputFile     string `short:"i" placeholder:"FILE" help:"The requests, as JSON lines in OpenAI's batch format: a file, a URL to GET, or - for the standard input."`
	OutputFile    string `short:"o" placeholder:"FILE" help:"The results: a file, a URL to PUT, or - for the standard output. A run that was stopped resumes from it."`
	OutputTmpDir  string `placeholder:"DIR" help:"Folder for the index, and for results on their way to a URL or a pipe (default: the output's folder, or else the user's cache)."`
	MaxInflight   count  `placeholder:"N" help:"Max requests that wait or run (default: twice --max-num-seqs for each engine, and at least 1024)."`
	EnableMetrics bool   `help:"Serve /metrics at --host and --port."`
}

func (c *runBatchCommand) maxInflight() int {
	const leastDefault = 1024
	seqs := cmp.Or(int(c.MaxNumSeqs), 256)
	return cmp.Or(int(c.MaxInflight), max(leastDefault, 2*seqs*int(c.DataParallelSize)))
}

// onlyForServe reports whether one of serve's flags means nothing to run-batch.
func onlyForServe(f *kong.Flag) bool {
	if f.Group != nil && f.Group.Key == "HTTP" {
		return f.Name != "host" && f.Name != "port" && !strings.HasPrefix(f.Name, "ssl-") // these are for the metrics
	}
	return slices.Contains([]string{"max-num-queued-reqs", "log-stats-interval", "disable-log-stats"}, f.Name)
}

func runBatchFlags(parser *kong.Kong) []*kong.Flag {
	i := slices.IndexFunc(parser.Model.Children, func(n *kong.Node) bool { return n.Name == runBatchName })
	return parser.Model.Children[i].Flags
}

// adaptRunBatchHelp fits the flags that run-batch shares with serve to run-batch's help.
func adaptRunBatchHelp(parser *kong.Kong) error {
	for _, f := range runBatchFlags(parser) {
		f.Hidden = f.Hidden || onlyForServe(f)
		switch f.Name {
		case "access-log":
			f.Help = "Log each request, but none of its text (off by default)."
		case "step-latency-goal":
			f.Help = "Target time for a step, which sizes prefill chunks (default: " +
				batchStepLatencyGoal.String() + ")."
		}
	}
	return nil
}

// parseRunBatch reads the words after run-batch as serve's are read. Flags that only a server needs are ignored.
func (c *commands) parseRunBatch(parser *kong.Kong, words []string) (*kong.Context, error) {
	line, err := vllmargs.Read(words, flagKinds(parser, runBatchName))
	if err != nil {
		return nil, loader.ListObstacles(err)
	}
	for _, f := range runBatchFlags(parser) {
		isGiven := func(arg string) bool { return strings.HasPrefix(arg, "--"+f.Name+"=") }
		if onlyForServe(f) && slices.ContainsFunc(line.Args, isGiven) {
			line.Args = slices.DeleteFunc(line.Args, isGiven)
			line.Ignored = append(line.Ignored, "--"+f.Name)
		}
	}
	command, err := parser.Parse(slices.Concat([]string{runBatchName, "--access-log=false"}, line.Args))
	if err != nil {
		return nil, loader.ListObstacles(line.Refused, err)
	}
	batch := &c.RunBatch
	batch.ignored = line.Ignored
	var noFiles error
	if batch.InputFile == "" || batch.OutputFile == "" {
		noFiles = errors.New("both --input-file (-i) and --output-file (-o) are required")
	}
	if err := errors.Join(line.Refused, noFiles, batch.checkFlags()); err != nil {
		return nil, loader.ListObstacles(err)
	}
	return command, nil
}
