package loader

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/sample"
	"lathe/internal/tokenizer"
)

// Text is what turns a request into tokens, and tokens into a reply.
type Text struct {
	Tokenizer *tokenizer.Tokenizer
	// Template is nil if the model has no chat template. TemplateVariables are the defaults of its variables.
	Template          *chat.Template
	TemplateVariables map[string]json.RawMessage
	// Format is how the model writes reasoning and tool calls.
	Format reply.Format
	// Sampling holds the default sampling parameters and the end-of-sequence tokens.
	Sampling sample.Params
	// MaxNewTokens is the default limit of a reply. Zero means none.
	MaxNewTokens int
}

// loadText takes the model's checkpoint and the size of its vocabulary.
func (c *Config) loadText(ctx context.Context, files *checkpoint.Checkpoint, vocab int,
	log *slog.Logger) (Text, error) {
	generation, err := c.Text.generation(files.Generation)
	if err != nil {
		return Text{}, err
	}
	text := samplingOf(generation)
	builtinTemplate := chat.BuiltinTemplate(gjson.GetBytes(files.Config, "model_type").Str)
	files, err = c.tokenizerFiles(ctx, files)
	if err != nil {
		return text, fmt.Errorf("--tokenizer: %w", err)
	}
	text.Tokenizer, err = readTokenizer(files)
	if errors.Is(err, fs.ErrNotExist) && c.Source.RandomWeights && c.Text.Tokenizer == "" {
		text.Tokenizer = tokenizer.Bytewise()
	} else if err != nil {
		return text, err
	}
	if err := c.Text.loadTemplate(files, builtinTemplate, &text); err != nil {
		return text, err
	}

	stopTokens := slices.Clone(generation.EOS)
	for _, token := range append(text.Format.StopTokens(), files.SpecialTokens["eos_token"]) {
		if id, ok := text.Tokenizer.ID(token); ok && !slices.Contains(stopTokens, id) {
			stopTokens = append(stopTokens, id)
		}
	}
	// The model cannot produce a token outside its vocabulary, so such a token would stop nothing.
	text.Sampling.StopTokens = slices.DeleteFunc(stopTokens, func(id int32) bool { return id < 0 || int(id) >= vocab })
	if err := text.Sampling.Check(); err != nil {
		return text, fmt.Errorf("generation_config.json: %w", err)
	}
	if text.Tokenizer.Size() > vocab {
		log.Warn("the tokenizer has tokens that the model lacks; prompts that contain them will be refused",
			"tokenizer", text.Tokenizer.Size(), "vocab_size", vocab)
	}
	return text, nil
}

// samplingOf returns a Text that has only the sampling defaults, without the stop tokens.
func samplingOf(g checkpoint.Generation) Text {
	return Text{
		MaxNewTokens: valueOr(g.MaxNewTokens, 0),
		Sampling: sample.Params{
			Temperature:       valueOr(g.Temperature, 1),
			TopK:              valueOr(g.TopK, 0),
			TopP:              valueOr(g.TopP, 1),
			MinP:              valueOr(g.MinP, 0),
			RepetitionPenalty: valueOr(g.RepetitionPenalty, 1),
		},
	}
}

// tokenizerFiles returns the checkpoint to take the tokenizer and chat template from, which is usually the model's.
func (c *Config) tokenizerFiles(ctx context.Context,
	modelFiles *checkpoint.Checkpoint) (*checkpoint.Checkpoint, error) {
	source := c.Source
	name := cmp.Or(c.Text.Tokenizer, source.Model)
	if name == source.Model && cmp.Or(c.Text.TokenizerRevision, source.Revision) == source.Revision {
		return modelFiles, nil
	}
	dir, err := source.fetch(ctx, name, hub.Options{Revision: c.Text.TokenizerRevision, SkipWeights: true})
	if err != nil {
		return nil, err
	}
	return checkpoint.OpenTokenizer(dir)
}

// LoadTokenizer returns the tokenizer of a folder or a Hub name, as a server would read it. It downloads no weights.
func LoadTokenizer(ctx context.Context, name string, options hub.Options) (*tokenizer.Tokenizer, error) {
	options.SkipWeights = true
	dir, err := hub.Resolve(ctx, name, options)
	if err != nil {
		return nil, err
	}
	files, err := checkpoint.OpenTokenizer(dir)
	if err != nil {
		return nil, err
	}
	return readTokenizer(files)
}

// readTokenizer parses tokenizer.json or else tiktoken.model, with the tokens that the checkpoint's other files add.
func readTokenizer(files *checkpoint.Checkpoint) (*tokenizer.Tokenizer, error) {
	source, err := files.Tokenizer()
	var ranks []byte
	if errors.Is(err, fs.ErrNotExist) {
		noTokenizer := err
		ranks, err = files.Tiktoken()
		if errors.Is(err, fs.ErrNotExist) {
			return nil, noTokenizer
		}
	}
	if err != nil {
		return nil, err
	}
	return tokenizer.ParseFiles(tokenizer.Files{
		Tokenizer:        source,
		Tiktoken:         ranks,
		Config:           files.TokenFiles.Config,
		SpecialTokensMap: files.TokenFiles.SpecialTokensMap,
		AddedTokens:      files.TokenFiles.AddedTokens,
	})
}

// loadTemplate fills in the chat template, its variables and the reply format, if there is a template. builtin
// is used if neither the flags nor the checkpoint give one.
func (c TextConfig) loadTemplate(files *checkpoint.Checkpoint, builtin string, text *Text) error {
	source, err := c.templateSource(cmp.Or(files.ChatTemplate, builtin))
	if err != nil || source == "" {
		return err
	}
	text.Template, err = chat.NewTemplate(source, files.SpecialTokens)
	if err != nil {
		return fmt.Errorf("%w; give a corrected template with --chat-template", err)
	}
	if c.TemplateVariables != "" {
		if err := json.Unmarshal([]byte(c.TemplateVariables), &text.TemplateVariables); err != nil {
			return err
		}
	}
	text.Format, err = c.replyFormat(text.Template.Format())
	return err
}

// templateSource returns the configured chat template, or else the checkpoint's.
func (c TextConfig) templateSource(fromCheckpoint string) (string, error) {
	if c.ChatTemplate == "" {
		return fromCheckpoint, nil
	}
	if strings.Contains(c.ChatTemplate, "{{") || strings.Contains(c.ChatTemplate, "{%") {
		return c.ChatTemplate, nil
	}
	source, err := checkpoint.ReadTemplate(c.ChatTemplate)
	if err != nil {
		return "", fmt.Errorf("--chat-template: %w", err)
	}
	return source, nil
}

// replyFormat applies the configured parsers to the format that was detected from the chat template.
func (c TextConfig) replyFormat(format reply.Format) (_ reply.Format, err error) {
	var badReasoning, badCalls error
	if c.ReasoningParser != "" {
		format, err = format.WithReasoningParser(c.ReasoningParser)
		if err != nil {
			badReasoning = fmt.Errorf("--reasoning-parser: %w", err)
		}
	}
	if c.ToolCallParser != "" {
		format, err = format.WithToolCallParser(c.ToolCallParser)
		if err != nil {
			badCalls = fmt.Errorf("--tool-call-parser: %w", err)
		}
	}
	if err := errors.Join(badReasoning, badCalls); err != nil {
		return format, err
	}
	return format.Completed()
}

// generation returns the configured sampling defaults. It always keeps the checkpoint's end-of-sequence tokens, since
// replies would not stop without them.
func (c TextConfig) generation(fromCheckpoint checkpoint.Generation) (g checkpoint.Generation, err error) {
	switch c.GenerationConfig {
	case "auto":
		g = fromCheckpoint
	case "vllm":
		g.EOS = fromCheckpoint.EOS
	default:
		g, err = checkpoint.ReadGeneration(c.GenerationConfig)
		if err != nil {
			return g, fmt.Errorf("--generation-config is auto, vllm or a folder: %w", err)
		}
		g.EOS = append(g.EOS, fromCheckpoint.EOS...)
	}
	if c.GenerationOverrides != "" {
		g, err = g.With([]byte(c.GenerationOverrides))
		if err != nil {
			return g, fmt.Errorf("--override-generation-config: %w", err)
		}
	}
	return g, nil
}

func valueOr[T any](given *T, otherwise T) T { return *cmp.Or(given, &otherwise) }
