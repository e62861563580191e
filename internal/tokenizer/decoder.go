package tokenizer

import (
	"encoding/json"
	"strconv"
	"strings"
)

// decoder is the "decoder" section. The zero value is ByteLevel.
type decoder struct {
	marker       string // stands for a space in a piece; empty for ByteLevel
	byteFallback bool   // a piece such as <0x0A> stands for one byte

	// These two remove the space that encoding put at the start of a text.
	stripSpace   bool // Strip: the text loses one leading space
	stripMarkers bool // Metaspace: the first token loses all its markers
}

type decoderOptions struct {
	metaspaceOptions
	replaceOptions
	Start int `json:"start"` // Strip, which also has a content
	Stop  int `json:"stop"`
}

func parseDecoder(raw json.RawMessage, pieces bool) (decoder, error) {
	steps, err := flatten[decoderOptions](raw, "decoders")
	if err != nil {
		return decoder{}, err
	}
	if pieces {
		return parsePieceDecoder(steps)
	}
	for _, step := range steps {
		if step.kind != "ByteLevel" {
			return decoder{}, unsupported("type %q", step.kind)
		}
	}
	if len(steps) != 1 {
		return decoder{}, unsupported("anything but one ByteLevel step")
	}
	return decoder{}, nil
}

func parsePieceDecoder(steps []step[decoderOptions]) (decoder, error) {
	var kinds []string
	for _, step := range steps {
		kinds = append(kinds, step.kind)
	}
	var d decoder
	switch sequence := strings.Join(kinds, ", "); sequence {
	case "Metaspace":
		m, err := parseMetaspace(steps[0].options.metaspaceOptions)
		return decoder{marker: m.marker, stripMarkers: m.scheme != prependNever}, err
	case "Replace, ByteFallback, Fuse":
	case "Replace, ByteFallback, Fuse, Strip":
		strip := steps[3].options
		if strip.Content != " " || strip.Start > 1 || strip.Stop != 0 {
			return d, unsupported("a Strip of anything but one leading space")
		}
		d.stripSpace = strip.Start == 1
	default:
		return d, unsupported("the sequence [%s] for a tokenizer without a ByteLevel step", sequence)
	}
	replace := steps[0].options
	if replace.Pattern.String == "" || replace.Content != " " {
		return d, unsupported("a Replace of anything but a string with a space")
	}
	d.marker = replace.Pattern.String
	d.byteFallback = true
	return d, nil
}

// tokenBytes returns what a token decodes to in the middle of a text, given its spelling.
func (d decoder) tokenBytes(token string) []byte {
	if d.marker == "" {
		bytes, _ := unspell(nil, token)
		return bytes
	}
	if d.byteFallback && len(token) == len("<0x00>") && strings.HasPrefix(token, "<0x") && token[5] == '>' {
		if b, err := strconv.ParseUint(token[3:5], 16, 8); err == nil {
			return []byte{byte(b)}
		}
	}
	return []byte(strings.ReplaceAll(token, d.marker, " "))
}

// decodeAll returns a table of what each token decodes to.
func (d decoder) decodeAll(vocab *vocabulary) *vocabulary {
	if d.marker == "" {
		return vocab
	}
	decoded := &vocabulary{ranges: make([]byteRange, 0, vocab.size())}
	for id := range int32(vocab.size()) {
		decoded.store(id, d.tokenBytes(string(vocab.bytes(id))))
	}
	return decoded
}
