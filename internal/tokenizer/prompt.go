package tokenizer

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// AddedToken describes a token that is cut out of text before merging.
type AddedToken struct {
	ID   int32
	Text string
	// Control says that the token is marked special or is listed in chat_control_tokens.
	Control bool
}

// AddedTokens lists the added tokens in the order of their ids.
func (t *Tokenizer) AddedTokens() []AddedToken {
	tokens := slices.Clone(t.added.list)
	slices.SortFunc(tokens, func(a, b AddedToken) int { return int(a.ID - b.ID) })
	return tokens
}

// A PromptEncoder encodes chat prompts, in which some text must not become control tokens. It is safe
// for concurrent use.
type PromptEncoder struct {
	tokenizer *Tokenizer
	control   []bool // by id
}

// NewPromptEncoder returns an encoder whose control tokens are the added tokens with these ids.
func (t *Tokenizer) NewPromptEncoder(control []int32) *PromptEncoder {
	e := &PromptEncoder{tokenizer: t, control: make([]bool, t.Size())}
	for _, id := range control {
		e.control[id] = true
	}
	return e
}

// Encode is Tokenizer.Encode with stricter rules for control tokens. It emits a control token only where text
// spells the token exactly and the spelling covers none of the offsets in literal. Any other spelling is encoded
// as ordinary text. literal must be in rising order. memo may be nil.
func (e *PromptEncoder) Encode(text string, literal []int, addSpecial bool, memo *Memo, salt string) []int32 {
	t := e.tokenizer
	if !utf8.ValidString(text) {
		text, literal = validWithOffsets(text, literal)
	}
	ids := make([]int32, 0, len(text)/4+4)
	if addSpecial {
		ids = append(ids, t.postProcessor.before...)
	}

	m := merger{bpe: t.bpe}
	emit := func(id int32) { ids = append(ids, id) }
	words := chain(t.splitters, func(word string) { ids = m.appendWord(ids, word) })
	isOrdinary := func(id int32, _, _ int) bool { return !e.control[id] }
	encodePiece := func(piece string, start, at int) {
		normalize := t.normalize
		// The library normalizes before it cuts at a normalized token, so Prepend does not act after such a token.
		unprefixed := at > 0 && normalize.prepends()
		if unprefixed {
			normalize = t.unprefixed.normalize
		}
		key := memoKey{salt: salt, piece: piece, first: t.isFirst(start + at), unprefixed: unprefixed, encoder: e}
		if known, ok := memo.get(key); ok {
			ids = append(ids, known...)
			return
		}
		from := len(ids)
		// Normalizing can turn look-alike characters into a control token's spelling.
		t.added.normalized.split(normalize.apply(piece), isOrdinary, emit, func(text string, offset int) {
			words(t.metaspace.apply(text, key.first && offset == 0))
		})
		ids = e.spellOutControl(ids, from)
		memo.put(key, ids[from:])
	}
	allowedFrom := func(base int) tokenFilter {
		return func(id int32, start, end int) bool {
			next, _ := slices.BinarySearch(literal, base+start)
			return !e.control[id] || next == len(literal) || literal[next] >= base+end
		}
	}
	t.added.raw.split(text, allowedFrom(0), emit, func(piece string, start int) {
		t.added.unnormalized.split(piece, allowedFrom(start), emit, func(piece string, at int) {
			encodePiece(piece, start, at)
		})
	})

	if addSpecial {
		ids = append(ids, t.postProcessor.after...)
	}
	return ids
}

// spellOutControl replaces each control token in ids[from:] with the tokens of its bytes or characters. Merging can
// give a control token if the vocabulary holds it too.
func (e *PromptEncoder) spellOutControl(ids []int32, from int) []int32 {
	if !slices.ContainsFunc(ids[from:], func(id int32) bool { return e.control[id] }) {
		return ids
	}
	t := e.tokenizer
	merged := slices.Clone(ids[from:])
	ids = ids[:from]
	for _, id := range merged {
		switch spelling := string(t.vocab.bytes(id)); {
		// The unknown token is often special, but here it stands for a character of the text.
		case !e.control[id] || t.bpe.pieces != nil && id == t.bpe.pieces.unknown:
			ids = append(ids, id)
		case t.bpe.pieces != nil:
			ids = e.appendUnmerged(ids, spelling)
		default:
			ids = t.bpe.appendBytes(ids, spelling)
		}
	}
	return ids
}

// appendUnmerged appends the piece of each character, or its byte pieces if that piece is a control token or missing.
func (e *PromptEncoder) appendUnmerged(ids []int32, spelling string) []int32 {
	for _, r := range spelling {
		if id, ok := e.tokenizer.vocab.find(string(r)); ok && !e.control[id] {
			ids = append(ids, id)
		} else {
			ids = e.tokenizer.bpe.appendBytes(ids, string(r))
		}
	}
	return ids
}

// validWithOffsets replaces invalid UTF-8 as validString does, and moves the offsets along.
func validWithOffsets(text string, offsets []int) (string, []int) {
	var valid strings.Builder
	moved := make([]int, len(offsets))
	done := 0
	for i, offset := range offsets {
		// Cut after the character that holds the offset.
		end := max(done, offset+1)
		for end < len(text) && !utf8.RuneStart(text[end]) {
			end++
		}
		valid.WriteString(validString([]byte(text[done:end])))
		moved[i] = valid.Len() - 1
		done = end
	}
	valid.WriteString(validString([]byte(text[done:])))
	return valid.String(), moved
}
