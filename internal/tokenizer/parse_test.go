package tokenizer

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

const tinyFile = `{
	"truncation": {"max_length": 1}, "padding": {"strategy": {"Fixed": 9}},
	"added_tokens": [{"id": 6, "content": "<end>", "special": true}],
	"normalizer": {"type": "NFC"},
	"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
		{"type": "Split", "pattern": {"Regex": " ?\\p{L}+"}, "behavior": "Isolated"},
		{"type": "ByteLevel", "use_regex": false}]},
	"post_processor": {"type": "TemplateProcessing",
		"single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "end"}}],
		"special_tokens": {"end": {"ids": [6]}}},
	"decoder": {"type": "ByteLevel"},
	"model": {"type": "BPE", "dropout": null, "unk_token": null, "end_of_word_suffix": "", "byte_fallback": false,
		"vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "\u0120ab": 4, "a b": 5},
		"merges": ["#version: 0.2", "a b", ["Ġ", "ab"]]}
}`

func TestParseKeepsNoReferenceToTheFile(t *testing.T) {
	file := []byte(tinyFile)
	tok := mustParse(t, file)
	clear(file)
	if got, want := tok.Encode("ab ab<end>ba", true), []int32{3, 4, 6, 1, 0, 6}; !slices.Equal(got, want) {
		t.Errorf("Encode = %v, want %v", got, want)
	}
	if id, ok := tok.ID("a b"); !ok || id != 5 {
		t.Errorf(`ID("a b") = %d, %t`, id, ok)
	}
}

func TestParseNamesWhatItRefuses(t *testing.T) {
	for _, c := range []struct{ old, replacement, want string }{
		{tinyFile, "", "not valid JSON: unexpected end"},
		{tinyFile, tinyFile[:300], "not valid JSON: unexpected end"},
		{tinyFile, "version https://git-lfs", "not valid JSON: invalid character 'v'"},
		{tinyFile, "[]", `model: a BPE model needs "vocab"`},
		{`"BPE"`, `"Unigram"`, `model: type "Unigram" is not implemented`},
		{`"dropout": null`, `"dropout": 0.1`, "dropout 0.1"},
		{`"dropout": null`, `"continuing_subword_prefix": "##"`, "continuing_subword_prefix"},
		{`"end_of_word_suffix": ""`, `"end_of_word_suffix": "</w>"`, "end_of_word_suffix"},
		{`"unk_token": null`, `"unk_token": "a"`, "unk_token"},
		{`"byte_fallback": false`, `"byte_fallback": true`, "byte_fallback"},
		{`"b": 1`, `"b": 0`, "two tokens have the id 0"},
		{`"b": 1`, `"b": -1`, `token "b" has the id -1`},
		{`"b": 1`, `"b": 2000000000`, `token "b" has the id 2000000000`},
		{`"b": 1`, `"b": "1"`, `token "b" has the id "1"`},
		{`"vocab": {`, `"vocab": {}, "other": {`, "there are no tokens"},
		{`["Ġ", "ab"]`, `["b", "a"]`, `need the token "ba"`},
		{`["Ġ", "ab"]`, `["Ġ", "a", "b"]`, "is not two tokens"},
		{`["Ġ", "ab"]`, `"ab"`, "is not two tokens"},
		{`"NFC"`, `"Lowercase"`, `normalizer: type "Lowercase"`},
		{`"type": "NFC"`, ``, `normalizer: a component has no "type"`},
		{`"NFC"`, `"Sequence"`, `no list of "normalizers"`},
		{`"Split"`, `"Metaspace"`, `pre_tokenizer: type "Metaspace"`},
		{`"Isolated"`, `"MergedWithNext"`, `behavior "MergedWithNext"`},
		{`p{L}+`, `p{L}+)`, "invalid pattern"},
		{`p{L}+`, `w+`, "the syntax at `\\w+`"},
		{`"use_regex": false}`, `"use_regex": false}, {"type": "Digits"}`, `"Digits" after ByteLevel`},
		{`"ByteLevel", "use_regex": false`, `"Digits"`, "without a ByteLevel step"},
		{`{"type": "ByteLevel"}`, `{"type": "Fuse"}`, `decoder: type "Fuse"`},
		{`{"type": "ByteLevel"}`, `null`, "decoder: anything but one ByteLevel"},
		{`"special": true`, `"special": 1`, "added_tokens: "},
		{`"TemplateProcessing"`, `"RobertaProcessing"`, `post_processor: type "RobertaProcessing"`},
		{`{"id": "A"}`, `{"id": "B"}`, "exactly once"},
		{`{"id": "end"}`, `{"id": "stop"}`, `"stop" is missing`},
		{`[6]`, `[7]`, "no token has the id 7"},
	} {
		_, err := Parse([]byte(strings.Replace(tinyFile, c.old, c.replacement, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %.40s: got %v, want an error with %q", c.replacement, err, c.want)
		}
	}
}

func TestParseNamesTheFileAndTheRemedy(t *testing.T) {
	for file, remedy := range map[string]string{
		"{}": "download it again",
		strings.Replace(tinyFile, `"Split"`, `"Metaspace"`, 1): "use a model with a byte-level BPE tokenizer",
	} {
		_, err := Parse([]byte(file))
		if err == nil || !strings.HasPrefix(err.Error(), "tokenizer.json: ") || !strings.Contains(err.Error(), remedy) {
			t.Errorf("got %v, want the file's name and %q", err, remedy)
		}
	}
}

func TestPatternsThatTheEnginesReadDifferentlyAreRefused(t *testing.T) {
	for _, expr := range []string{
		`^a`, `a$`, `\bx`, `\h`, `\p{Han}`, `\p{N}{1,3}+`, `a{2}?`, `a{,2}`, `[a[b]]`, `[[:alpha:]]`,
		`[\p{L}&&a-z]`, `(?m:.)`, `(?i)a`, `(?i:é)`, `(?i:'ss)`,
	} {
		if checkSyntax(expr) == nil {
			t.Errorf("accepted %s", expr)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(tinyFile), "ab a\u0301<end>\xff")
	f.Add([]byte(pieceFile(prependSections)), "s <s>é?<n>")
	f.Fuzz(func(t *testing.T, file []byte, text string) {
		tok, err := Parse(file)
		if err != nil {
			return
		}
		if !json.Valid(file) {
			t.Fatal("accepted invalid JSON")
		}
		ids := tok.Encode(text, true)
		for _, id := range ids {
			if int(id) >= tok.Size() || tok.Bytes(id) == nil {
				t.Fatalf("gave the id %d, which has no token", id)
			}
		}
		checkStream(t, tok, ids, false)
	})
}
