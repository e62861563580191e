package main

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"

	"github.com/alecthomas/kong"

	"lathe/internal/cli/vllmargs"
	"lathe/internal/loader"
)

// parse reads the command line. The arguments of serve are first normalized as vLLM would read them, and only then
// parsed by kong.
func (c *commands) parse(parser *kong.Kong, words []string) (*kong.Context, error) {
	if words[0] == runBatchName {
		return c.parseRunBatch(parser, words[1:])
	}
	if words[0] == "plan" { // it names layouts by their short flags, so it must read them too
		return parser.Parse(vllmargs.ExpandShortNames(words))
	}
	if words[0] != "serve" {
		return parser.Parse(words)
	}
	line, err := vllmargs.Read(words[1:], flagKinds(parser, "serve"))
	if err != nil {
		return nil, loader.ListObstacles(err)
	}
	command, err := parser.Parse(append([]string{"serve"}, line.Args...))
	c.Serve.ignored = line.Ignored
	if err != nil || line.Refused != nil || c.Serve.checkFlags() != nil {
		return nil, cmp.Or(explainRefusal(line), err)
	}
	return command, nil
}

// explainRefusal lists every reason why a command line cannot be served, beginning with any that concern the model.
func explainRefusal(line vllmargs.Line) error {
	flags, model := line.Args, []string(nil)
	if i := slices.Index(line.Args, "--"); i >= 0 {
		flags, model = line.Args[:i], line.Args[i:]
	}
	parse := func(flags ...string) (*serveCommand, error) {
		var all commands
		_, err := newParser(&all).Parse(slices.Concat([]string{"serve"}, flags, model))
		all.Serve.ignored = line.Ignored
		return &all.Serve, err
	}

	// kong stops at the first bad value, so each flag is tried alone.
	var valid []string
	var badValues error
	for _, flag := range flags {
		if _, err := parse(flag); err != nil {
			badValues = errors.Join(badValues, err)
		} else {
			valid = append(valid, flag)
		}
	}
	c, err := parse(valid...)
	if err != nil {
		return loader.ListObstacles(line.Refused, badValues, err)
	}
	config := c.loaderConfig()
	return loader.ListObstacles(config.CheckpointObstacles(context.Background()),
		line.Refused, badValues, c.checkFlags(), config.DeviceObstacle())
}

// flagKinds tells vllmargs what follows each of a command's flags.
func flagKinds(parser *kong.Kong, command string) map[string]vllmargs.Kind {
	kinds := map[string]vllmargs.Kind{}
	for _, node := range parser.Model.Children {
		if node.Name != command {
			continue
		}
		for _, group := range node.AllFlags(false) {
			for _, f := range group {
				kinds[f.Name] = kindOf(f)
			}
		}
	}
	return kinds
}

func kindOf(f *kong.Flag) vllmargs.Kind {
	switch {
	case f.IsBool():
		return vllmargs.Switch
	case f.PlaceHolder == "JSON":
		return vllmargs.Object
	case f.Tag.Has("bare"):
		return vllmargs.Optional
	case f.Target.Type() == reflect.TypeFor[[]string]():
		return vllmargs.List
	}
	return vllmargs.Value
}
