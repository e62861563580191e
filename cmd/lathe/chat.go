package main

import (
	"context"
	"errors"
	"os"
	"strconv"

	"github.com/alecthomas/kong"

	"lathe/internal/cli/repl"
)

type chatCommand struct {
	URL    string `default:"http://127.0.0.1:8000" help:"The server's URL, with or without /v1."`
	APIKey string `env:"OPENAI_API_KEY" placeholder:"KEY" help:"The server's API key."`
	Model  string `aliases:"model-name" placeholder:"NAME" help:"The model (default: the first that is served)."`
	System string `aliases:"system-prompt" placeholder:"TEXT" help:"A system message."`
	Quick  string `short:"q" placeholder:"TEXT" help:"Send this message, print the reply and exit. Piped input does the same."`
	Stats  bool   `hidden:"" help:"Accepted as in vllm chat. The statistics are always shown."`

	chatSettings `embed:"" group:"Sampling (default: the server's)"`
}

// chatSettings are texts, because package repl parses them, as it does for its command /set.
type chatSettings struct {
	Temperature       numberText `placeholder:"F" help:"Randomness; 0 is greedy."`
	TopP              numberText `placeholder:"F" help:"Keep the likeliest tokens that hold this share of the probability."`
	TopK              numberText `placeholder:"N" help:"Keep this many of the likeliest tokens."`
	MinP              numberText `placeholder:"F" help:"Drop the tokens that are less likely than this share of the likeliest."`
	MaxTokens         numberText `placeholder:"N" help:"Max tokens in a reply."`
	Seed              numberText `placeholder:"N" help:"The seed of every reply. A reply's statistics show the seed that it used."`
	PresencePenalty   numberText `placeholder:"F" help:"Penalty on each token that the reply already has."`
	FrequencyPenalty  numberText `placeholder:"F" help:"Penalty for each time that the reply already has a token."`
	RepetitionPenalty numberText `placeholder:"F" help:"Penalty on the tokens of the prompt and the reply; 1 is none."`
	Stop              []string   `sep:"none" placeholder:"TEXT" help:"End a reply at this text. May be repeated."`
	ReasoningEffort   string     `placeholder:"LEVEL" help:"How much a model reasons, such as none, low or high."`
	TemplateDate      string     `placeholder:"DATE" help:"The date that the chat template sees, as in 2026-01-31."`
}

// A numberText is a flag's value that may be a negative number, which kong would take for a short flag.
type numberText string

func (n *numberText) Decode(ctx *kong.DecodeContext) error {
	next := ctx.Scan.Peek().String()
	if _, err := strconv.ParseFloat(next, 64); err != nil {
		return ctx.Scan.PopValueInto("number", (*string)(n))
	}
	ctx.Scan.Pop()
	*n = numberText(next)
	return nil
}

func (f *chatSettings) settings() (settings repl.Settings, err error) {
	settings = repl.Settings{}
	set := func(name, text string) {
		if text != "" {
			err = errors.Join(err, settings.Set(name, text))
		}
	}
	set("temperature", string(f.Temperature))
	set("top_p", string(f.TopP))
	set("top_k", string(f.TopK))
	set("min_p", string(f.MinP))
	set("max_tokens", string(f.MaxTokens))
	set("seed", string(f.Seed))
	set("presence_penalty", string(f.PresencePenalty))
	set("frequency_penalty", string(f.FrequencyPenalty))
	set("repetition_penalty", string(f.RepetitionPenalty))
	set("reasoning_effort", f.ReasoningEffort)
	set("template_date", f.TemplateDate)
	for _, stop := range f.Stop {
		err = errors.Join(err, settings.Set("stop", stop))
	}
	return settings, err
}

// Run takes no context, because Ctrl-C stops only the current reply and not the command.
func (c *chatCommand) Run() error {
	settings, err := c.settings()
	if err != nil {
		return err
	}
	o := repl.Options{URL: c.URL, Key: c.APIKey, Model: c.Model, System: c.System, Quick: c.Quick, Settings: settings}
	return repl.Run(context.Background(), o, os.Stdin, os.Stdout, os.Stderr)
}
