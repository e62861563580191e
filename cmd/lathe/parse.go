package main

import (
	"fmt"
	"reflect"

	"github.com/alecthomas/kong"

	"lathe/internal/launch"
)

// parse reads serve's words as vLLM would, before kong gives them their types.
func (c *commands) parse(parser *kong.Kong, words []string) (*kong.Context, error) {
	if words[0] != "serve" {
		return parser.Parse(words)
	}
	line, err := launch.Read(words[1:], flagKinds(parser, "serve"))
	if err != nil {
		return nil, err
	}
	command, err := parser.Parse(append([]string{"serve"}, line.Args...))
	c.Serve.ignored = line.Ignored
	switch {
	case line.Refused == nil:
		return command, err
	case err == nil:
		return nil, line.Refused
	}
	return nil, fmt.Errorf("%w; %w", line.Refused, err)
}

func flagKinds(parser *kong.Kong, command string) map[string]launch.Kind {
	kinds := map[string]launch.Kind{}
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

func kindOf(f *kong.Flag) launch.Kind {
	switch {
	case f.IsBool():
		return launch.Switch
	case f.PlaceHolder == "JSON":
		return launch.Object
	case f.Tag.Has("bare"):
		return launch.Optional
	case f.Target.Type() == reflect.TypeFor[[]string]():
		return launch.List
	}
	return launch.Value
}
