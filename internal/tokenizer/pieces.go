package tokenizer

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

// spaceMarker is how SentencePiece writes a space.
const spaceMarker = "▁"

// pieceModel is the part of BPE that is particular to SentencePiece's style. There a token, or piece, is spelled
// as plain text, and merging starts from characters instead of bytes.
type pieceModel struct {
	unknown int32 // the id of unk_token, or noToken
	fuse    bool  // fuse_unk: a run of unknown characters gives one token

	// joinsMarker holds each character that some piece has directly before spaceMarker. It is nil if text must not
	// be cut at markers.
	joinsMarker map[rune]bool
}

// usePieces turns b into a model in SentencePiece's style. Its byteIDs become the pieces <0x00> to <0xFF>.
func (b *bpe) usePieces(model pieceModel, byteFallback bool) {
	model.joinsMarker = b.findJoins()
	b.pieces = &model
	for i := range b.byteIDs {
		b.byteIDs[i] = noToken
		if byteFallback {
			b.byteIDs[i], _ = b.vocab.find(fmt.Sprintf("<0x%02X>", i))
		}
	}
}

// findJoins returns the value of joinsMarker.
func (b *bpe) findJoins() map[rune]bool {
	if _, ok := b.vocab.find(spaceMarker); !ok || b.ignoreMerges {
		return nil
	}
	joins := map[rune]bool{}
	for id := range int32(b.vocab.size()) {
		piece := string(b.vocab.bytes(id))
		for i, r := range piece {
			if strings.HasPrefix(piece[i+utf8.RuneLen(r):], spaceMarker) {
				joins[r] = true
			}
		}
	}
	return joins
}

// nextCut returns the offset of the first marker that no merge can join to the text before it, or else len(text).
// Most of these tokenizers treat a whole text as one word. Cutting it gives the same ids, and lets the common words
// skip merging.
func (b *bpe) nextCut(text string) int {
	if b.pieces == nil || b.pieces.joinsMarker == nil {
		return len(text)
	}
	for at := 1; ; at++ {
		skipped := strings.Index(text[at:], spaceMarker)
		if skipped < 0 {
			return len(text)
		}
		at += skipped
		r, size := utf8.DecodeLastRuneInString(text[:at])
		if _, isPiece := b.vocab.find(text[at-size : at]); isPiece && !b.pieces.joinsMarker[r] {
			return at
		}
	}
}

// appendCharacters appends the tokens from which merging starts. A character is its own piece, or else the pieces
// of its bytes, or else the unknown token. If the model has none of these, the character is dropped.
func (b *bpe) appendCharacters(ids []int32, word string) []int32 {
	// As in the library, an unknown token waits for the next character that is a piece, so byte pieces overtake it.
	waiting := false
	for i, r := range word {
		character := word[i : i+utf8.RuneLen(r)]
		if id, ok := b.vocab.find(character); ok {
			if waiting {
				ids = append(ids, b.pieces.unknown)
			}
			waiting = false
			ids = append(ids, id)
			continue
		}
		before := len(ids)
		ids = b.appendBytes(ids, character)
		if len(ids)-before == len(character) {
			continue
		}
		ids = ids[:before]
		if waiting && !b.pieces.fuse {
			ids = append(ids, b.pieces.unknown)
		}
		waiting = b.pieces.unknown != noToken
	}
	if waiting {
		ids = append(ids, b.pieces.unknown)
	}
	return ids
}
