package tokenizer

import (
	"cmp"
	"errors"
	"strings"
	"unicode/utf8"
)

// The values of prepend_scheme, which says where Metaspace puts a space before text.
const (
	prependAlways = "always" // at the start and after every added token, which transformers calls legacy
	prependFirst  = "first"  // only at the start
	prependNever  = "never"
)

// metaspaceOptions are shared by the Metaspace pre-tokenizer and the Metaspace decoder.
type metaspaceOptions struct {
	Replacement    string `json:"replacement"`
	PrependScheme  string `json:"prepend_scheme"`
	AddPrefixSpace *bool  `json:"add_prefix_space"` // older than prepend_scheme; ByteLevel has it too
	Split          *bool  `json:"split"`            // true if absent
}

// metaspace writes each space as a visible marker, usually ▁. The zero value changes nothing.
type metaspace struct{ marker, scheme string }

func parseMetaspace(o metaspaceOptions) (metaspace, error) {
	m := metaspace{marker: o.Replacement, scheme: cmp.Or(o.PrependScheme, prependAlways)}
	if utf8.RuneCountInString(m.marker) != 1 {
		return m, errors.New("the replacement of Metaspace must be one character")
	}
	if m.scheme != prependAlways && m.scheme != prependFirst && m.scheme != prependNever {
		return m, unsupported("prepend_scheme %q", m.scheme)
	}
	if o.AddPrefixSpace != nil && !*o.AddPrefixSpace {
		m.scheme = prependNever
	}
	return m, nil
}

// apply takes text between added tokens. first says that nothing comes before the text.
func (m metaspace) apply(text string, first bool) string {
	if m.marker == "" {
		return text
	}
	text = strings.ReplaceAll(text, " ", m.marker)
	prepend := m.scheme == prependAlways || m.scheme == prependFirst && first
	if prepend && !strings.HasPrefix(text, m.marker) {
		return m.marker + text
	}
	return text
}

// split starts a word at each marker.
func (m metaspace) split(text string, emit func(string)) {
	for text != "" {
		_, size := utf8.DecodeRuneInString(text)
		end := len(text)
		if next := strings.Index(text[size:], m.marker); next >= 0 {
			end = size + next
		}
		emit(text[:end])
		text = text[end:]
	}
}
