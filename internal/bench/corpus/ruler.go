package corpus

import (
	"errors"
	"math/rand/v2"
	"regexp"
	"strings"

	"lathe/internal/tokenizer"
)

// guessedBytes is the length of a token when there is no tokenizer.
const guessedBytes = 4

// Ruler makes text of a given length in tokens. Figures always use the server's own counts.
type Ruler struct {
	// Hash identifies the tokenizer by its words.
	Hash string

	tokenizer *tokenizer.Tokenizer
	words     []string // each a space and letters, and one token
}

// NewRuler measures with t or, if t is nil, takes a token to be four bytes.
func NewRuler(t *tokenizer.Tokenizer) (*Ruler, error) {
	r := &Ruler{tokenizer: t, Hash: "none"}
	if t == nil {
		for i := range 26 * 26 * 26 {
			r.words = append(r.words, string([]byte{' ', 'a' + byte(i/26/26), 'a' + byte(i/26%26), 'a' + byte(i%26)}))
		}
		return r, nil
	}
	isWord := regexp.MustCompile(`^ [a-z]+$`)
	for id := range int32(t.Size()) {
		if word := string(t.Bytes(id)); isWord.MatchString(word) && r.Count(word) == 1 {
			r.words = append(r.words, word)
		}
	}
	if len(r.words) < 1000 {
		return nil, errors.New("the tokenizer has too few whole words to make prompts of; use --tokenizer none")
	}
	r.Hash = digest(r.words...)
	return r, nil
}

// Count returns the length of text.
func (r *Ruler) Count(text string) int {
	if r.tokenizer == nil {
		return (len(text) + guessedBytes - 1) / guessedBytes
	}
	return len(r.tokenizer.Encode(text, false))
}

// Cut returns the first n tokens of text, without any part of a character.
func (r *Ruler) Cut(text string, n int) string {
	if r.tokenizer == nil {
		return strings.ToValidUTF8(text[:min(len(text), n*guessedBytes)], "")
	}
	ids := r.tokenizer.Encode(text, false)
	return strings.TrimRight(r.tokenizer.Decode(ids[:min(len(ids), n)], false), "\uFFFD")
}

// Words returns n random words, which are n tokens wherever they are put.
func (r *Ruler) Words(rng *rand.Rand, n int) string {
	var text strings.Builder
	for range n {
		text.WriteString(r.words[rng.IntN(len(r.words))])
	}
	return text.String()
}

// TagTokens is the length of a Tag.
const TagTokens = 2

// Tag returns words that no seed fixes. Text that starts with them is new to the server's cache,
// even when a benchmark is resumed or repeated.
func (r *Ruler) Tag() string { return r.Words(rand.New(rand.NewPCG(rand.Uint64(), 0)), TagTokens) }
