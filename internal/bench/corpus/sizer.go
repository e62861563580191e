package corpus

import (
	"errors"
	"math/rand/v2"
	"regexp"
	"strings"

	"lathe/internal/tokenizer"
)

// assumedTokenBytes is the length assumed for a token when there is no tokenizer.
const assumedTokenBytes = 4

// Sizer makes text of a given length in tokens. It only sizes prompts: the reported figures always use the server's own
// token counts.
type Sizer struct {
	// Hash identifies the tokenizer by its words.
	Hash string

	// Both are nil if there is no tokenizer.
	encode func(text string) []int32
	decode func(ids []int32) string

	words []string // each is a space followed by letters, and is exactly one token
}

var isWord = regexp.MustCompile(`^ [a-z]+$`).MatchString

// NewSizer returns a Sizer that uses t. If t is nil, the Sizer assumes that a token is four bytes.
func NewSizer(t *tokenizer.Tokenizer) (*Sizer, error) {
	if t == nil {
		s := &Sizer{Hash: "none"}
		for i := range 26 * 26 * 26 {
			s.words = append(s.words, string([]byte{' ', 'a' + byte(i/26/26), 'a' + byte(i/26%26), 'a' + byte(i%26)}))
		}
		return s, nil
	}
	s := &Sizer{
		// The texts are parts of prompts, so no leading space may be added or removed.
		encode: t.EncodeFragment,
		decode: func(ids []int32) string {
			var text []byte
			for _, id := range ids {
				text = append(text, t.Bytes(id)...)
			}
			return strings.ToValidUTF8(string(text), "\uFFFD")
		},
	}
	var words []string
	for id := range int32(t.Size()) {
		if word := string(t.Bytes(id)); isWord(word) && s.Count(word) == 1 {
			words = append(words, word)
		}
	}
	return s, s.setWords(words)
}

func (s *Sizer) setWords(words []string) error {
	if len(words) < 1000 {
		return errors.New("the tokenizer has too few whole words to make prompts of; use --tokenizer none")
	}
	s.words = words
	s.Hash = digest(words...)
	return nil
}

// Count returns the length of text in tokens.
func (s *Sizer) Count(text string) int {
	if s.encode == nil {
		return (len(text) + assumedTokenBytes - 1) / assumedTokenBytes
	}
	return len(s.encode(text))
}

// Cut returns the first n tokens of text, and drops a partial character at the end.
func (s *Sizer) Cut(text string, n int) string {
	if s.encode == nil {
		return strings.ToValidUTF8(text[:min(len(text), n*assumedTokenBytes)], "")
	}
	ids := s.encode(text)
	return strings.TrimRight(s.decode(ids[:min(len(ids), n)]), "\uFFFD")
}

// Words returns n random words, which are exactly n tokens in any surrounding text.
func (s *Sizer) Words(rng *rand.Rand, n int) string {
	var text strings.Builder
	for range n {
		text.WriteString(s.words[rng.IntN(len(s.words))])
	}
	return text.String()
}

// UniquePrefixTokens is the length of a UniquePrefix.
const UniquePrefixTokens = 2

// UniquePrefix returns random words that do not depend on the seed. A prompt that starts with them misses the server's
// prefix cache, even when a benchmark is resumed or repeated.
func (s *Sizer) UniquePrefix() string {
	return s.Words(rand.New(rand.NewPCG(rand.Uint64(), 0)), UniquePrefixTokens)
}
