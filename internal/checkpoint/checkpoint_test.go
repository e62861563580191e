package checkpoint

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

func TestAConfigAloneOpens(t *testing.T) {
	c := open(t, files{ConfigFile: `{"model_type": "llama"}`})
	if string(c.Config) != `{"model_type": "llama"}` || c.ChatTemplate != "" || len(c.SpecialTokens) != 0 {
		t.Errorf("got %+v", c)
	}
	_, err := c.Tokenizer()
	wantError(t, err, "no tokenizer.json", "save_pretrained")
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v does not match fs.ErrNotExist", err)
	}
}

func TestWrongPlaces(t *testing.T) {
	dir := t.TempDir()
	_, err := Open(filepath.Join(dir, "typo"))
	wantError(t, err, "typo does not exist", "check the path")
	_, err = Open(dir)
	wantError(t, err, "has no config.json", "name the folder")
	must(t, os.Mkdir(filepath.Join(dir, "snapshots"), 0o755))
	_, err = Open(dir)
	wantError(t, err, "Hub cache entry")
	must(t, os.WriteFile(filepath.Join(dir, "q4.gguf"), nil, 0o644))
	_, err = Open(dir)
	wantError(t, err, "only GGUF", "original model")
	_, err = Open(filepath.Join(dir, "q4.gguf"))
	wantError(t, err, "is a file", "name a folder")
	must(t, os.Mkdir(filepath.Join(dir, ConfigFile), 0o755))
	_, err = Open(dir)
	wantError(t, err, "not a regular file")
}

func readAllText(dir string) error {
	c, err := Open(dir)
	if err == nil {
		_, err = c.ImageProcessor()
	}
	if c != nil && unlessMissing(err) == nil {
		_, err = c.Tokenizer()
	}
	if c != nil && unlessMissing(err) == nil {
		if _, damaged := c.Tiktoken(); unlessMissing(damaged) != nil {
			return damaged
		}
	}
	return err
}

func TestEveryDamagedTextFileIsNamed(t *testing.T) {
	for _, name := range TextFiles() {
		t.Run(name, func(t *testing.T) {
			wantError(t, readAllText(folder(t, files{name: lfsPointer})), name, "Git LFS pointer", "git lfs pull")
			if name == TiktokenFile { // Package tokenizer checks its contents.
				return
			}
			wantError(t, readAllText(folder(t, files{name: "{\"a\": \"caf\xe9\"}"})), name, "not UTF-8")
			if name == templateFile {
				wantError(t, readAllText(folder(t, files{name: ""})), name, "empty", "correct the file")
			} else {
				for text, want := range map[string]string{
					"{\n\"a\": NaN,\n\"b\": oops\n}": "line 3: invalid JSON",
					"{\r\n\"a\": \"cut":              "line 2: invalid JSON",
					"":                               "line 1: invalid JSON",
					"null":                           "not a JSON object",
					" [1]":                           "not a JSON object",
				} {
					wantError(t, readAllText(folder(t, files{name: text})), name, want, "correct the file")
				}
			}
			dir := folder(t, files{name: ""})
			must(t, os.Remove(filepath.Join(dir, name)))
			if err := os.Symlink("../../blobs/gone", filepath.Join(dir, name)); err != nil {
				t.Skip(err)
			}
			wantError(t, readAllText(dir), name, "which is gone")
		})
	}
}

func TestEncodingsAndLineEndsGiveTheCleanResult(t *testing.T) {
	clean := files{
		ConfigFile:          "{\n\"name\": \"é😀\"\n}\n",
		generationFile:      "{\n\"top_k\": 3\n}\n",
		TokenizerFile:       "{\n\"Ġ\": \"\\r\\n\"\n}\n",
		tokenizerConfigFile: "{\n\"bos_token\": \"<｜始｜>\"\n}\n",
		specialTokensFile:   "{\n\"eos_token\": \"</s>\"\n}\n",
		templateFile:        "第一\n{{ two }}\n",
		IndexFile:           "{\n\"weight_map\": {\"a\": \"s\"}\n}\n",
	}
	want := open(t, clean)
	for _, enc := range []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM,
		unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		saved := files{"s": shardOf("a")}
		for name, text := range clean {
			var err error
			saved[name], err = enc.NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n"))
			must(t, err)
		}
		got := open(t, saved)
		tokenizer, err := got.Tokenizer()
		must(t, err)
		w, err := got.Weights()
		must(t, err)
		must(t, w.Close())
		got.Dir = want.Dir
		if !reflect.DeepEqual(got, want) || got.ChatTemplate != clean[templateFile] ||
			string(tokenizer) != clean[TokenizerFile] {
			t.Errorf("%v: got %+v and %q, want %+v", enc, got, tokenizer, want)
		}
	}
}

func TestBareNonFiniteNumbersAreTagged(t *testing.T) {
	got := open(t, files{ConfigFile: `{"a": [-Infinity, Infinity], "NaN": NaN, "s": "\" NaN \\"}`}).Config
	const want = `{"a": [{"__float__": "-Infinity"}, {"__float__": "Infinity"}], "NaN": {"__float__": "NaN"}, "s": "\" NaN \\"}`
	if string(got) != want {
		t.Errorf("got %s", got)
	}
}

func TestGeneration(t *testing.T) {
	for name, c := range map[string]struct {
		files files
		want  Generation
	}{
		"nothing given": {},
		"own file, whatever do_sample says": {
			files{ConfigFile: `{"eos_token_id": 9, "top_k": 7}`,
				generationFile: `{"do_sample": false, "eos_token_id": [2, 1, 2],
				"temperature": 0.6, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.1, "top_k": 50,
				"max_new_tokens": 64}`},
			Generation{[]int32{2, 1}, new(float32(0.6)), new(float32(0.9)), new(float32(0)), new(float32(1.1)),
				new(50), new(64)},
		},
		"only the end of a reply is borrowed from the config": {
			files{ConfigFile: `{"eos_token_id": 0, "temperature": 2}`,
				generationFile: `{"eos_token_id": null, "top_p": null}`},
			Generation{EOS: []int32{0}},
		},
		"nested config": {
			files{ConfigFile: `{"temperature": 2, "text_config": {"eos_token_id": [5], "temperature": 3, "top_p": 0.5, "top_k": 50}}`},
			Generation{EOS: []int32{5}, Temperature: new(float32(2)), TopP: new(float32(0.5))},
		},
		"negative means none": {files{generationFile: `{"eos_token_id": -1, "top_k": -1}`}, Generation{TopK: new(0)}},
	} {
		if got := open(t, c.files).Generation; !reflect.DeepEqual(got, c.want) {
			shown, _ := json.Marshal(got)
			t.Errorf("%s: got %s", name, shown)
		}
	}
	for key, value := range map[string]string{
		"temperature": "-1", "top_p": "1.5", "min_p": "2", "repetition_penalty": "0", "max_new_tokens": "0",
		"top_k": "Infinity", "eos_token_id": `"</s>"`,
	} {
		_, err := Open(folder(t, files{generationFile: `{"` + key + `": ` + value + `}`}))
		wantError(t, err, generationFile, key)
	}
}

func TestChatTemplatePrecedence(t *testing.T) {
	const inline, legacy = `{"chat_template": "inline"}`, `{"chat_template": "legacy"}`
	for _, c := range []struct {
		files files
		want  string
	}{
		{files{tokenizerConfigFile: inline}, "inline"},
		{files{tokenizerConfigFile: inline, legacyTemplateFile: legacy}, "inline"},
		{files{tokenizerConfigFile: "{}", legacyTemplateFile: legacy}, "legacy"},
		{files{tokenizerConfigFile: inline, legacyTemplateFile: legacy, templateFile: "jinja\n"}, "jinja\n"},
		{files{tokenizerConfigFile: `{"chat_template": null}`}, ""},
		{files{tokenizerConfigFile: `{"chat_template": {"rag": "r", "default": "d"}}`}, "d"},
		{files{tokenizerConfigFile: `{"chat_template": [{"name": "rag", "template": "r"}, {"name": "default", "template": "d"}]}`}, "d"},
		{files{tokenizerConfigFile: `{"chat_template": [{"name": "rag", "template": "r"}]}`}, ""},
	} {
		if got := open(t, c.files).ChatTemplate; got != c.want {
			t.Errorf("%v: got %q, want %q", c.files, got, c.want)
		}
	}
	_, err := Open(folder(t, files{tokenizerConfigFile: `{"chat_template": 3}`}))
	wantError(t, err, tokenizerConfigFile, "chat_template must be")
}

func TestSpecialTokens(t *testing.T) {
	const settings = `"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}, "unk_token": null,
		"add_bos_token": true, "image_token": "<i>", "extra_special_tokens": {"audio": "<a>"},
		"additional_special_tokens": ["<x>"]`
	const legacy = `{"bos_token": null, "eos_token": {"content": "<end>"}, "pad_token": "<pad>"}`
	for extra, want := range map[string]map[string]string{
		`, "added_tokens_decoder": {}`: {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<i>", "audio": "<a>"},
		``: {"eos_token": "<end>", "pad_token": "<pad>", "image_token": "<i>",
			"audio": "<a>"},
	} {
		got := open(t, files{tokenizerConfigFile: "{" + settings + extra + "}",
			specialTokensFile: legacy}).SpecialTokens
		if !maps.Equal(got, want) {
			t.Errorf("with %q: got %v, want %v", extra, got, want)
		}
	}
	_, err := Open(folder(t, files{specialTokensFile: `{"eos_token": 2}`}))
	wantError(t, err, specialTokensFile, "eos_token must be")
}
