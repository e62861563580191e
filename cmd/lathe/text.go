package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"lathe/internal/chat"
	"lathe/internal/checkpoint"
	"lathe/internal/sample"
	"lathe/internal/server"
	"lathe/internal/tokenizer"
)

// loadText fills in the tokenizer, the chat template and the defaults for requests.
func (c *serveCommand) loadText(files *checkpoint.Checkpoint, m *server.Model) error {
	switch source, err := files.Tokenizer(); {
	case errors.Is(err, fs.ErrNotExist) && c.dummy():
		m.Tokenizer = tokenizer.Bytewise()
	case err != nil:
		return err
	default:
		if m.Tokenizer, err = tokenizer.Parse(source); err != nil {
			return err
		}
	}
	if files.ChatTemplate != "" {
		var err error
		if m.Template, err = chat.NewTemplate(files.ChatTemplate, files.SpecialTokens); err != nil {
			return fmt.Errorf("%w; put a corrected chat_template.jinja in the model's folder", err)
		}
	}

	g := files.Generation
	m.MaxNewTokens = or(g.MaxNewTokens, 0)
	m.Defaults = sample.Params{Temperature: or(g.Temperature, 1), TopK: or(g.TopK, 0), TopP: or(g.TopP, 1),
		MinP: or(g.MinP, 0), RepetitionPenalty: or(g.RepetitionPenalty, 1), Ends: slices.Clone(g.EOS)}
	if id, ok := m.Tokenizer.ID(files.SpecialTokens["eos_token"]); ok && !slices.Contains(g.EOS, id) {
		m.Defaults.Ends = append(m.Defaults.Ends, id)
	}
	// An end token that the model cannot produce ends nothing.
	m.Defaults.Ends = slices.DeleteFunc(m.Defaults.Ends, func(id int32) bool { return id < 0 || int(id) >= m.Vocab })
	if err := m.Defaults.Check(); err != nil {
		return fmt.Errorf("generation_config.json: %w", err)
	}
	return nil
}

func or[T any](given *T, otherwise T) T { return *cmp.Or(given, &otherwise) }
