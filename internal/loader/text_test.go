package loader

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
)

func TestAFolderWithATiktokenVocabulary(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("tokenizer_config.json", `{"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", null]},
		"added_tokens_decoder": {"257": {"content": "[EOS]", "special": true}}}`)
	_, err := LoadTokenizer(t.Context(), dir, hub.Options{})
	if !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "has no tokenizer.json") {
		t.Errorf("without a vocabulary: %v", err)
	}

	var ranks strings.Builder
	for b := range 256 {
		fmt.Fprintln(&ranks, base64.StdEncoding.EncodeToString([]byte{byte(b)}), b)
	}
	write("tiktoken.model", "\uFEFF"+strings.ReplaceAll(ranks.String(), "\n", "\r\n")) // as Windows saves it
	tok, err := LoadTokenizer(t.Context(), dir, hub.Options{})
	if err != nil {
		t.Fatal(err)
	}
	if got := tok.Encode("a[EOS]", true); !slices.Equal(got, []int32{'a', 257}) {
		t.Errorf("Encode = %v", got)
	}
}

// loadTextFrom loads the text side of a checkpoint whose tokenizer has the 256 bytes, and then <|call|>.
func loadTextFrom(t *testing.T, modelType string, config TextConfig) (Text, error) {
	dir := t.TempDir()
	var ranks strings.Builder
	for b := range 256 {
		fmt.Fprintln(&ranks, base64.StdEncoding.EncodeToString([]byte{byte(b)}), b)
	}
	for name, text := range map[string]string{
		"tiktoken.model": ranks.String(),
		"tokenizer_config.json": `{"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", null]},
			"added_tokens_decoder": {"256": {"content": "<|call|>", "special": true}}}`,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	files, err := checkpoint.OpenTokenizer(dir)
	if err != nil {
		t.Fatal(err)
	}
	files.Config = []byte(`{"model_type": "` + modelType + `"}`)
	config.GenerationConfig = "auto"
	return (&Config{Text: config}).loadText(t.Context(), files, 1000, slog.New(slog.DiscardHandler))
}

func TestAFormatAddsItsStopTokens(t *testing.T) {
	for parser, want := range map[string][]int32{"openai": {256}, "hermes": nil} {
		text, err := loadTextFrom(t, "", TextConfig{ChatTemplate: "{{ messages }}", ToolCallParser: parser})
		if err != nil || !slices.Equal(text.Sampling.StopTokens, want) {
			t.Errorf("%s stops at %v, want %v; %v", parser, text.Sampling.StopTokens, want, err)
		}
	}
}

func TestDeepSeekV32NeedsNoChatTemplate(t *testing.T) {
	text, err := loadTextFrom(t, "deepseek_v32", TextConfig{})
	if err != nil || text.Format != (reply.Format{Reasoning: reply.ThinkTags, Calls: reply.DeepSeekV32}) {
		t.Errorf("the format is %+v; %v", text.Format, err)
	}
	if text, err := loadTextFrom(t, "deepseek_v3", TextConfig{}); err != nil || text.Template != nil {
		t.Errorf("another model got a template; %v", err)
	}
}
