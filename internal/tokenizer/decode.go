package tokenizer

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// Decode returns the text of ids, with U+FFFD for bytes that are not UTF-8. An id without a token
// gives nothing. The ids are a whole text, so they lose the leading space of SentencePiece's style.
//
// Decode departs from the library in one case. If a run of byte pieces is not UTF-8 as a whole, the library replaces
// every byte of the run, and Decode keeps the valid characters. Otherwise a stream would have to hold back each such
// character, Llama 2's newline among them, until its run ended, and stop strings would be seen late or never.
func (t *Tokenizer) Decode(ids []int32, skipSpecial bool) string {
	s := t.NewTextStream(skipSpecial)
	var bytes []byte
	for _, id := range ids {
		bytes = s.appendToken(bytes, id)
	}
	return t.validText(bytes)
}

// validText replaces invalid UTF-8. The ByteFallback decoder gives one U+FFFD for each byte, as Go does.
func (t *Tokenizer) validText(bytes []byte) string {
	if t.decoder.byteFallback && !utf8.Valid(bytes) {
		return string([]rune(string(bytes)))
	}
	return validString(bytes)
}

// Special reports whether decoding may skip a token.
func (t *Tokenizer) Special(id int32) bool { return t.added.byID[id].special }

// Stream decodes a token at a time. It is for one goroutine.
type Stream struct {
	tokenizer   *Tokenizer
	skipSpecial bool
	kept        []int32
	atStart     bool   // the next token is the first of a text
	held        []byte // the start of a character: at most three bytes
}

// NewStream returns a stream at the start of a reply. A reply continues its prompt, so it keeps a leading space, and
// its text is exactly the Bytes that a grammar sees. The tokens in kept are decoded even if skipSpecial is true.
func (t *Tokenizer) NewStream(skipSpecial bool, kept ...int32) *Stream {
	return &Stream{tokenizer: t, skipSpecial: skipSpecial, kept: kept}
}

// NewTextStream returns a stream at the start of a whole text. The results of every Add and then Flush, joined,
// equal Decode of the same ids.
func (t *Tokenizer) NewTextStream(skipSpecial bool) *Stream {
	return &Stream{tokenizer: t, skipSpecial: skipSpecial, atStart: true}
}

func (s *Stream) appendToken(dst []byte, id int32) []byte {
	t := s.tokenizer
	bytes := t.Bytes(id)
	if len(bytes) == 0 || s.skipSpecial && t.Special(id) && !slices.Contains(s.kept, id) {
		return dst
	}
	first := s.atStart
	s.atStart = false
	switch {
	case first && t.decoder.stripSpace && bytes[0] == ' ':
		return append(dst, bytes[1:]...)
	case first && t.decoder.stripMarkers:
		spelling := string(t.vocab.bytes(id))
		if token, ok := t.added.byID[id]; ok {
			spelling = token.spelling
		}
		return append(dst, strings.ReplaceAll(spelling, t.decoder.marker, "")...)
	}
	return append(dst, bytes...)
}

// Add returns the text that id completes, which may be empty. It never splits a character.
func (s *Stream) Add(id int32) string {
	bytes := s.appendToken(s.held, id)
	complete := len(bytes)
	for i := max(0, len(bytes)-(utf8.UTFMax-1)); i < len(bytes); i++ {
		if !utf8.FullRune(bytes[i:]) {
			complete = i
			break
		}
	}
	text := s.tokenizer.validText(bytes[:complete])
	s.held = slices.Delete(bytes, 0, complete)
	return text
}

// Flush ends the reply. It returns U+FFFD if the last character was left unfinished.
func (s *Stream) Flush() string {
	text := s.tokenizer.validText(s.held)
	s.held = s.held[:0]
	return text
}

// validString replaces invalid UTF-8 as Rust does: one U+FFFD for an unfinished character, however
// many of its bytes came, and one for each other stray byte. Go's conversions count differently.
func validString(bytes []byte) string {
	if utf8.Valid(bytes) {
		return string(bytes)
	}
	var valid []byte
	for len(bytes) > 0 {
		r, n := utf8.DecodeRune(bytes)
		if r == utf8.RuneError && n == 1 {
			for n < len(bytes) && !utf8.FullRune(bytes[:n+1]) {
				n++
			}
		}
		valid = utf8.AppendRune(valid, r)
		bytes = bytes[n:]
	}
	return string(valid)
}
