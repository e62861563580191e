package tokenizer

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lathe/internal/fingerprint/pinned"
	"lathe/internal/testenv"
)

const hashedFile = `{"normalizer": {"type": "NFC"}, "decoder": {"type": "ByteLevel"}, "post_processor": null,
	"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true, "trim_offsets": true},
	"added_tokens": [{"id": 5, "content": "<s>", "special": true, "lstrip": false, "normalized": false}],
	"model": {"type": "BPE", "ignore_merges": false, "vocab": {"a": 0, "b": 1, "ab": 2, "ba": 3, "c": 4},
		"merges": ["a b", "b a"]}}`

func TestOnlyChangesWithAnEffectChangeTheHash(t *testing.T) {
	original := mustParse(t, []byte(hashedFile)).Hash()
	for _, c := range []struct {
		old, replacement string
		changes          bool
	}{
		{`"a b", "b a"`, `["a", "b"], ["b", "a"]`, false},
		{`"a": 0, "b": 1`, `"b": 1, "\u0061": 0`, false},
		{`"trim_offsets": true`, `"trim_offsets": false`, false},
		{`"post_processor": null`, `"padding": {"pad_id": 1}`, false},
		{`"a b", "b a"`, `"b a", "a b"`, true},
		{`"a": 0, "b": 1`, `"a": 1, "b": 0`, true},
		{`"c"`, `"d"`, true},
		{`"NFC"`, `"NFKC"`, true},
		{`"use_regex": true`, `"use_regex": false`, true},
		{`"ignore_merges": false`, `"ignore_merges": true`, true},
		{`"<s>"`, `"<t>"`, true},
		{`"special": true`, `"special": false`, true},
		{`"lstrip": false`, `"lstrip": true`, true},
		{`"normalized": false`, `"normalized": true`, true},
		{`null`, `{"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [5]}},
			"single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}`, true},
	} {
		edited := strings.Replace(hashedFile, c.old, c.replacement, 1)
		if changes := mustParse(t, []byte(edited)).Hash() != original; changes != c.changes || edited == hashedFile {
			t.Errorf("%s in place of %s: the hash changes: %t", c.replacement, c.old, changes)
		}
	}
	split, err := ParseFiles(Files{Tokenizer: []byte(hashedFile), Config: []byte(`{"split_special_tokens": true}`)})
	if err != nil || split.Hash() == original {
		t.Errorf("split_special_tokens keeps the hash (%v)", err)
	}
}

// The text samples all of Unicode, so this test also notices when Go or a library brings new Unicode tables.
func TestTokensAreThoseOfThisVersion(t *testing.T) {
	file, err := os.ReadFile(filepath.Join(testenv.ChatModel(t), "tokenizer.json"))
	if err != nil {
		t.Fatal(err)
	}
	var sections map[string]json.RawMessage
	if err := json.Unmarshal(file, &sections); err != nil {
		t.Fatal(err)
	}
	sections["normalizer"] = json.RawMessage(`{"type": "NFKC"}`)
	file, _ = json.Marshal(sections) // it came from JSON
	tok := mustParse(t, file)
	var text strings.Builder
	text.WriteString("It's 12,345 km.\r\n\n  <|im_end|>\xff e\u0301")
	for r := rune(0); r < 0x34000; r += 3 {
		text.WriteString(" " + string(r) + "'s")
	}
	ids := tok.Encode(text.String(), true)
	pinned.Check(t, "tokenizer", ids, tok.Decode(ids, true))
}
