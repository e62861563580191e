package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/tidwall/gjson"
)

// Parse reads the contents of a tokenizer.json, and keeps no reference to them. An error names the
// file, the part of it that is malformed or not implemented, and the remedy.
//
// The file's "truncation" and "padding" settings are left over from training and have no effect. transformers
// also turns both off unless a call asks for them.
func Parse(tokenizerJSON []byte) (*Tokenizer, error) {
	return ParseFiles(Files{Tokenizer: tokenizerJSON})
}

// ParseFiles is Parse for a whole checkpoint: it also adds the tokens that transformers finds in the
// other files.
func ParseFiles(files Files) (*Tokenizer, error) {
	c, err := parseConfig(files)
	if err != nil {
		return nil, fmt.Errorf("%w; correct the file or download it again", err)
	}
	var t *Tokenizer
	name := "tokenizer.json"
	if files.Tokenizer == nil && files.Tiktoken != nil {
		name = "tiktoken.model"
		t, err = parseTiktoken(files, c)
	} else {
		t, err = parse(files.Tokenizer, c)
	}
	switch {
	case errors.Is(err, errUnsupported):
		return nil, fmt.Errorf("%s: %w; use a model with a byte-level BPE tokenizer like Qwen's or Kimi's, "+
			"or with one in SentencePiece's style like Gemma's or Llama 2's", name, err)
	case err != nil:
		return nil, fmt.Errorf("%s: %w; correct the file or download it again", name, err)
	}
	return t, nil
}

func parse(tokenizerJSON []byte, c *config) (*Tokenizer, error) {
	// gjson reads the vocabulary and the merges in place. encoding/json would first build half a million
	// strings, so it is used only for the small sections and to describe syntax errors.
	text := unsafe.String(unsafe.SliceData(tokenizerJSON), len(tokenizerJSON))
	if !gjson.Valid(text) {
		return nil, fmt.Errorf("not valid JSON: %w", json.Unmarshal(tokenizerJSON, new(struct{})))
	}
	file := gjson.Parse(text).Map()
	section := func(name string) json.RawMessage { return json.RawMessage(file[name].Raw) }

	var t Tokenizer
	var err error
	pieces := !hasByteLevel(section("pre_tokenizer"), "pretokenizers") && !hasByteLevel(section("decoder"), "decoders")
	t.bpe, err = parseModel(file["model"], pieces)
	if err != nil {
		return nil, fmt.Errorf("model: %w", err)
	}
	t.vocab = t.bpe.vocab
	t.normalize, err = parseNormalizer(section("normalizer"))
	if err != nil {
		return nil, fmt.Errorf("normalizer: %w", err)
	}
	err = t.parsePreTokenizer(section("pre_tokenizer"))
	if err != nil {
		return nil, fmt.Errorf("pre_tokenizer: %w", err)
	}
	t.decoder, err = parseDecoder(section("decoder"), pieces)
	if err != nil {
		return nil, fmt.Errorf("decoder: %w", err)
	}
	t.decoded = t.decoder.decodeAll(t.vocab)
	var added []addedToken
	err = unmarshalOptional(section("added_tokens"), &added)
	if err != nil {
		return nil, fmt.Errorf("added_tokens: %w", err)
	}
	added = c.extend(added)
	t.added = newAddedTokens(added, &t, c)
	t.unprefixed = t.withoutPrefix(added, c)
	t.postProcessor, err = parsePostProcessor(section("post_processor"))
	if err != nil {
		return nil, fmt.Errorf("post_processor: %w", err)
	}
	for _, id := range slices.Concat(t.postProcessor.before, t.postProcessor.after) {
		if t.Bytes(id) == nil {
			return nil, fmt.Errorf("post_processor: no token has the id %d", id)
		}
	}
	return &t, nil
}

// hasByteLevel reports whether a section has a ByteLevel step. A malformed section is reported when it is parsed.
func hasByteLevel(raw json.RawMessage, list string) bool {
	steps, _ := flatten[struct{}](raw, list)
	return slices.ContainsFunc(steps, func(s step[struct{}]) bool { return s.kind == "ByteLevel" })
}

// step is one component of a section, such as a normalizer.
type step[Options any] struct {
	kind    string
	options Options
}

// flatten lists a section's components in order. A Sequence component holds other components in the field whose
// name is list.
func flatten[Options any](raw json.RawMessage, list string) ([]step[Options], error) {
	var fields map[string]json.RawMessage
	if err := unmarshalOptional(raw, &fields); err != nil || fields == nil {
		return nil, err
	}
	var s step[Options]
	if json.Unmarshal(fields["type"], &s.kind) != nil {
		return nil, errors.New(`a component has no "type"`)
	}
	if s.kind != "Sequence" {
		err := json.Unmarshal(raw, &s.options)
		return []step[Options]{s}, err
	}
	var children []json.RawMessage
	if json.Unmarshal(fields[list], &children) != nil {
		return nil, fmt.Errorf("a Sequence has no list of %q", list)
	}
	var steps []step[Options]
	for _, child := range children {
		more, err := flatten[Options](child, list)
		if err != nil {
			return nil, err
		}
		steps = append(steps, more...)
	}
	return steps, nil
}

func unmarshalOptional(raw json.RawMessage, into any) error {
	if len(raw) == 0 {
		return nil
	}
	return json.Unmarshal(raw, into)
}

var errUnsupported = errors.New("not implemented")

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is %w", fmt.Sprintf(format, args...), errUnsupported)
}
