package tokenizer

import (
	"slices"
	"strings"
	"testing"
)

const (
	prependSections = `"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
		{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}`
	metaspaceSections = `"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}`
)

// pieceFile has a control token, <s>, that merging also gives.
func pieceFile(sections string) string {
	return `{` + sections + `,
	"added_tokens": [{"content": "<unk>", "special": true}, {"content": "<s>", "special": true},
		{"content": "<n>", "normalized": true}],
	"decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
		{"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
	"model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true,
		"vocab": {"<unk>": 0, "<s>": 1, "▁": 2, "s": 3, "▁s": 4, "<": 5, ">": 6, "<s": 7,
			"<0x0A>": 8, "<0xC3>": 9, "<0xA9>": 10},
		"merges": ["▁ s", "< s", "<s >"]}}`
}

func TestRepliesAndFragmentsKeepTheirSpacing(t *testing.T) {
	for _, sections := range []string{prependSections, metaspaceSections} {
		tok := mustParse(t, []byte(pieceFile(sections)))
		for _, text := range []string{"s", " s", "s<s>s é\n", "s<n>s"} {
			ids := tok.EncodeFragment(text)
			stream := tok.NewStream(false)
			var streamed, bytes string
			for _, id := range ids {
				streamed += stream.Add(id)
				bytes += string(tok.Bytes(id))
			}
			// The Prepend normalizer puts a space into the text of a normalized token.
			want := text
			if sections == prependSections {
				want = strings.ReplaceAll(text, "<n>", " <n>")
			}
			if streamed != want || bytes != want {
				t.Errorf("%q gave %v, which streams as %q and has the bytes %q", text, ids, streamed, bytes)
			}
		}
	}
}

func TestAStrayBytePieceSparesItsNeighbours(t *testing.T) {
	tok := mustParse(t, []byte(pieceFile(prependSections)))
	ids := []int32{4, 8, 9, 10, 9}
	if got := tok.Decode(ids, false); got != "s\né\uFFFD" {
		t.Errorf("Decode = %+q", got)
	}
	checkStream(t, tok, ids, false)
}

func TestPromptEncoderOnPieces(t *testing.T) {
	for _, c := range []struct {
		sections, text string
		literal        []int
		want           []int32
	}{
		{prependSections, "<s>s<s>", []int{4}, []int32{1, 4, 5, 3, 6}},
		{metaspaceSections, "<s>s<s>", []int{4}, []int32{1, 3, 5, 3, 6}},
		{metaspaceSections, "s?", nil, []int32{4, 0}},
		{prependSections, "s <n>s", nil, []int32{4, 11, 3}},
		{metaspaceSections, "<n>s", nil, []int32{11, 3}},
	} {
		encoder := mustParse(t, []byte(pieceFile(c.sections))).NewPromptEncoder([]int32{0, 1})
		if got := encoder.Encode(c.text, c.literal, false, nil, ""); !slices.Equal(got, c.want) {
			t.Errorf("%q with literal bytes at %v gave %v, want %v", c.text, c.literal, got, c.want)
		}
	}
}

func TestMemoTellsTheFirstPieceFromLaterOnes(t *testing.T) {
	tok := mustParse(t, []byte(pieceFile(metaspaceSections)))
	piece := strings.Repeat("s", shortestPiece)
	text := piece + "<s>" + piece
	memo, want := tok.NewMemo(1<<20), tok.Encode(text, false)
	prompt := tok.NewPromptEncoder(nil).Encode(text, nil, false, memo, "")
	for _, got := range [][]int32{memo.Encode(text, "", false), prompt} {
		if !slices.Equal(got, want) {
			t.Error(difference(got, want))
		}
	}
}

func TestParseNamesWhatItRefusesInPieces(t *testing.T) {
	file := pieceFile(prependSections + "," + metaspaceSections)
	for _, c := range []struct{ old, replacement, want string }{
		{`"unk_token": "<unk>"`, `"unk_token": "?"`, `lacks the unk_token "?"`},
		{`{"String": " "}`, `{"Regex": " +"}`, "normalizer: a Replace"},
		{`{"String": "▁"}`, `{"Regex": "▁"}`, "decoder: a Replace"},
		{`"first"`, `"last"`, `prepend_scheme "last"`},
		{`"replacement": "▁"`, `"replacement": ""`, "one character"},
		{`{"type": "Fuse"},`, ``, "[Replace, ByteFallback, Strip]"},
		{`"stop": 0`, `"stop": 1`, "a Strip"},
	} {
		_, err := Parse([]byte(strings.Replace(file, c.old, c.replacement, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %s: got %v, want an error with %q", c.replacement, err, c.want)
		}
	}
}
