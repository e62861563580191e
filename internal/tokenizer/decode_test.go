package tokenizer

import (
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"
)

// checkStream holds a stream to Decode, and to giving each character as soon as it is known.
func checkStream(t *testing.T, tok *Tokenizer, ids []int32, skipSpecial bool) {
	t.Helper()
	stream := tok.NewTextStream(skipSpecial)
	var text strings.Builder
	for _, id := range ids {
		piece := stream.Add(id)
		if !utf8.ValidString(piece) {
			t.Fatalf("streaming %v gave the piece %+q", ids, piece)
		}
		text.WriteString(piece)
	}
	last := stream.Flush()
	if want := tok.Decode(ids, skipSpecial); text.String()+last != want || strings.Trim(last, "\uFFFD") != "" {
		t.Fatalf("streaming %v gave %+q and flushed %+q, want %+q", ids, &text, last, want)
	}
	if again := stream.Flush(); again != "" {
		t.Fatalf("streaming %v flushed %+q a second time", ids, again)
	}
}

func TestStreamEqualsDecodeOnAnyBytes(t *testing.T) {
	// The bytes at which UTF-8's rules change, and ids without a token.
	edges := []int32{'a', 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBD, 0xBF, 0xC1, 0xC2, 0xE0, 0xED, 0xEF, 0xF0, 0xF4,
		0xF5, 256, -1}
	rng, tok := rand.New(rand.NewPCG(1, 1)), Bytewise()
	for range 50_000 {
		ids := make([]int32, rng.IntN(9))
		for i := range ids {
			ids[i] = edges[rng.IntN(len(edges))]
		}
		checkStream(t, tok, ids, false)
	}
}

func TestStreamGivesEachCharacterAtItsLastByte(t *testing.T) {
	stream := Bytewise().NewStream(false)
	for _, r := range "aé€\uFFFD😀z" {
		for i, b := range []byte(string(r)) {
			want := ""
			if i == utf8.RuneLen(r)-1 {
				want = string(r)
			}
			if got := stream.Add(int32(b)); got != want {
				t.Fatalf("byte %d of %q gave %q, want %q", i, r, got, want)
			}
		}
	}
}
