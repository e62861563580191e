// Package tokenizer turns text into token ids and back, by the BPE that a checkpoint's tokenizer.json or
// tiktoken.model describes. The BPE is either byte-level or in SentencePiece's style. The package knows nothing of
// models, chat formats or the engine.
//
// Hugging Face's tokenizers library, which the comments call "the library", is the specification. Its quirks are
// kept, because a model was trained on its ids. Parse refuses a file whose ids this package cannot reproduce.
// Text passes through these stages, each of which has its own file:
//
//	added tokens → normalize → added tokens again → split into words → merge → post-process
//
// With the split patterns of the supported model families, time and memory are linear in the length of any text.
package tokenizer

import (
	"slices"
	"unicode/utf8"
)

// Tokenizer is safe for concurrent use.
type Tokenizer struct {
	vocab         *vocabulary
	decoded       *vocabulary // what each token decodes to; in byte-level BPE, this is vocab
	decoder       decoder
	added         addedTokens
	normalize     normalizer
	metaspace     metaspace
	splitters     []splitter
	splitting     string // describes metaspace and splitters, for Hash
	bpe           *bpe
	postProcessor postProcessor
	// unprefixed is this tokenizer without the space that it puts before a text, or nil if it puts none.
	unprefixed *Tokenizer
}

// Bytewise returns a tokenizer whose ids are the 256 byte values, for models that come without one.
func Bytewise() *Tokenizer {
	vocab := newVocabulary(256)
	for b := range 256 {
		vocab.add(int32(b), []byte{byte(b)})
	}
	return &Tokenizer{vocab: vocab, decoded: vocab, bpe: newBPE(vocab, nil, false)}
}

// Encode returns the ids of text. Added tokens in the text are always recognised; addSpecial also
// puts the post-processor's tokens around it. Invalid UTF-8 is read as U+FFFD.
func (t *Tokenizer) Encode(text string, addSpecial bool) []int32 {
	return t.encode(text, addSpecial, nil, "")
}

// EncodeFragment returns the ids of text that continues other text, such as a part of a reply. Unlike Encode, it
// adds neither special tokens nor the leading space of SentencePiece's style.
func (t *Tokenizer) EncodeFragment(text string) []int32 {
	if t.unprefixed != nil {
		return t.unprefixed.Encode(text, false)
	}
	return t.Encode(text, false)
}

// withoutPrefix returns the value of t.unprefixed.
func (t *Tokenizer) withoutPrefix(added []addedToken, c *config) *Tokenizer {
	if !t.normalize.prepends() && (t.metaspace.marker == "" || t.metaspace.scheme == prependNever) {
		return nil
	}
	u := *t
	u.metaspace.scheme = prependNever
	u.normalize = slices.DeleteFunc(slices.Clone(t.normalize), isPrepend)
	u.added = newAddedTokens(added, &u, c)
	return &u
}

// isFirst reports whether text at this offset of the input is encoded differently for being at the start.
func (t *Tokenizer) isFirst(offset int) bool {
	return offset == 0 && t.metaspace.scheme == prependFirst
}

func (t *Tokenizer) encode(text string, addSpecial bool, memo *Memo, salt string) []int32 {
	if !utf8.ValidString(text) {
		text = validString([]byte(text))
	}
	ids := make([]int32, 0, len(text)/4+4) // English and code take about four bytes a token.
	if addSpecial {
		ids = append(ids, t.postProcessor.before...)
	}

	m := merger{bpe: t.bpe}
	emit := func(id int32) { ids = append(ids, id) }
	words := chain(t.splitters, func(word string) { ids = m.appendWord(ids, word) })
	t.added.raw.split(text, nil, emit, func(piece string, start int) {
		key := memoKey{salt: salt, piece: piece, first: t.isFirst(start)}
		if known, ok := memo.get(key); ok {
			ids = append(ids, known...)
			return
		}
		from := len(ids)
		t.added.normalized.split(t.normalize.apply(piece), nil, emit, func(text string, at int) {
			words(t.metaspace.apply(text, t.isFirst(start+at)))
		})
		memo.put(key, ids[from:])
	})

	if addSpecial {
		ids = append(ids, t.postProcessor.after...)
	}
	return ids
}

// Bytes returns what a token decodes to, which may be part of a character, or nil if id has no
// token. The caller must not change the result.
func (t *Tokenizer) Bytes(id int32) []byte {
	if token, ok := t.added.byID[id]; ok {
		return token.bytes
	}
	return t.decoded.bytes(id)
}

// ID finds a token by its spelling in tokenizer.json, such as "<|im_end|>" or "Ġthe".
func (t *Tokenizer) ID(token string) (int32, bool) {
	if id, ok := t.added.byContent[token]; ok {
		return id, true
	}
	return t.vocab.findSpelled(token)
}

// Size returns the largest id plus one. A model's embedding table is often padded to a larger size.
func (t *Tokenizer) Size() int {
	return max(t.vocab.size(), t.added.size)
}

// MaxTokenBytes returns the length of the longest token, so that text that is too long for the context can be
// refused without encoding it. A token covers more input than this only if the tokenizer discards input: by
// normalizing, by stripping spaces, or because a byte or character has no token.
func (t *Tokenizer) MaxTokenBytes() int {
	return max(t.vocab.longest, t.added.longest)
}
