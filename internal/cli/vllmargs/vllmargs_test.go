package vllmargs

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var own = map[string]Kind{"port": Value, "max-model-len": Value, "revision": Value, "api-key": List,
	"served-model-name": List, "hf-token": Optional,
	"enable-prefix-caching": Switch, "access-log": Switch, "speculative-config": Object, "hf-overrides": Object,
	"default-chat-template-kwargs": Object}

// plain returns everything in a parsed command line, as text.
func plain(words ...string) string {
	line, err := Read(words, own)
	switch {
	case err != nil:
		return "error: " + err.Error()
	case line.Refused != nil:
		return line.Refused.Error()
	case len(line.Ignored) > 0:
		return fmt.Sprint(strings.Join(line.Args, " "), " ignoring ", line.Ignored)
	}
	return strings.Join(line.Args, " ")
}

func TestSpellings(t *testing.T) {
	for words, want := range map[string]string{
		"m --max_model_len 5":                           "--max-model-len=5 -- m",
		"--max-model-len=-1 --model m":                  "--max-model-len=-1 -- m",
		"m --max-model-l -1 --port 1 --port 2":          "--max-model-len=-1 --port=2 -- m",
		"m --max-model-len None --hf-token":             "-- m",
		"m --api-key a b --api-key c":                   "--api-key=a --api-key=b --api-key=c -- m",
		"--served-model-name a b m":                     "--served-model-name=a --served-model-name=b -- m",
		"--no-enable-prefix-caching m":                  "--enable-prefix-caching=false -- m",
		"m --disable-uvicorn-access-log":                "--access-log=false -- m",
		"m -sc.method mtp --spec-tokens 3":              `--speculative-config={"method":"mtp","num_speculative_tokens":3} -- m`,
		`m --hf-overrides {"a":1} --hf-overrides.b.c x`: `--hf-overrides={"a":1,"b":{"c":"x"}} -- m`,
		"m --hf-overrides.list+ a,b":                    `--hf-overrides={"list":["a","b"]} -- m`,
		"m --default-chat-template-kwargs.on False":     `--default-chat-template-kwargs={"on":false} -- m`,

		"m -O3 --enforce-eager -cc.mode 3":        "-- m ignoring [--compilation-config --enforce-eager --optimization-level]",
		"m --disable-log-requests":                "-- m ignoring [--disable-log-requests]",
		"m -pp 1 --no-enable-lora":                "-- m",
		"m --trust-remote-code":                   "-- m ignoring [--trust-remote-code (no code from a checkpoint is ever run)]",
		"m --enable-lora --uds s":                 "cannot honour --enable-lora (merge the adapter into the checkpoint); --uds (only HTTP is served, on a TCP port)",
		"m -ac.indexer_kv_dtype fp8":              "cannot honour --attention-config.indexer_kv_dtype (the whole KV cache follows --kv-cache-dtype)",
		"m --chat-template-content-format=string": "-- m",

		"":                                       "error: no model is named; put its folder or its name on the Hub right after the command",
		"m --model n":                            "error: the model is named twice",
		"m --nonsense":                           "unknown flag --nonsense",
		"m --num-scheduler-steps 8":              "unknown flag --num-scheduler-steps",
		"--nonsense m":                           "error: unknown flag --nonsense",
		"--nonsense=1 m --enable-lora":           "unknown flag --nonsense\ncannot honour --enable-lora (merge the adapter into the checkpoint)",
		"m --nonsense a b --enable-lora --other": "unknown flag --nonsense\nunknown flag --other\ncannot honour --enable-lora (merge the adapter into the checkpoint)",
		"m --port":                               "error: --port needs a value",
		"m --port.x 1":                           "--port is not a JSON object, so it has no key x",
		"m --port 1 secret":                      "error: there is a word too many after --port; quote a value that has spaces",
		"m --enforce-eager=soon":                 "error: --enforce-eager is true or false",
		"m --served":                             "error: --served-model-name needs a value",
		"m --mamba-ssm":                          "error: --mamba-ssm-cache-dtype needs a value",
		"m --mamba-b 1":                          "--mamba-b could be --mamba-backend or --mamba-block-size",
	} {
		if got := plain(strings.Fields(words)...); got != want {
			t.Errorf("%s\n got %s\nwant %s", words, got, want)
		}
	}
}

func saved(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "serve.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const file = `model: m
port: 1
revision: 0012
api-key: [a, 007]
enable_prefix_caching: off
speculative-config:
  method: mtp
speculative-config.num_speculative_tokens: 3
default-chat-template-kwargs: {enable_thinking: no, day: 2026-01-02}
max-model-len:
`

func TestTheLineOverridesTheFileHoweverItIsSaved(t *testing.T) {
	const want = `--api-key=a --api-key=007 --default-chat-template-kwargs={"day":"2026-01-02","enable_thinking":false} --enable-prefix-caching=false ` +
		`--port=2 --revision=0012 --speculative-config={"method":"mtp","num_speculative_tokens":3} -- m`
	wide := []byte{0xff, 0xfe}
	for _, b := range []byte(file) {
		wide = append(wide, b, 0)
	}
	for name, text := range map[string]string{"clean": file, "mark": "\ufeff" + file,
		"CRLF": strings.ReplaceAll(file, "\n", "\r\n"), "UTF-16": string(wide),
		"blank lines": strings.ReplaceAll(file, "\n", "\n\n"), "document marks": "---\n" + file + "---\n",
		"dashes":   "--" + file,
		"capitals": strings.Replace(file, "port", "PORT", 1)} {
		if got := plain("--port", "2", "--config", saved(t, text)); got != want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestBadFilesNameTheLine(t *testing.T) {
	for text, want := range map[string]string{
		"model: m\nporte: 1":                 "line 2: unknown flag --porte",
		"model: m\nport: 1\nport: 2":         `line 3: mapping key "port" already defined`,
		"max-model-len: 1\nmax_model_len: 2": "line 2: --max-model-len is set twice",
		"model: m\n---\nport: 1":             "line 3: a second document",
		"port=1":                             "line 1: expected settings",
		"config: other.yaml":                 "line 1: one file cannot name another",
		"model: m\nenforce-eager: [":         "line 2",
	} {
		if got := plain("--config", saved(t, text)); !strings.HasPrefix(got, "error: ") ||
			!strings.Contains(got, want) {
			t.Errorf("%q gave %s, want %s", text, got, want)
		}
	}
}

func TestNoFlagIsDroppedSilently(t *testing.T) {
	for name, f := range vllmOnly {
		words := []string{"m", "--" + name, "7"}
		if f.kind == Switch && !strings.Contains(name, ".") {
			words = words[:2]
		}
		if got := plain(words...); !strings.Contains(got, "--"+name) || strings.HasPrefix(got, "error") {
			t.Errorf("%v gave %s", words, got)
		}
	}
}

func TestNoMessageQuotesAKey(t *testing.T) {
	pieces := strings.Fields("m --api-key --api-key=secret secret secret --hf-token --port -- --model -sc.a -sc = - --enforce-eager --no-port {} --served-model-name -tp --x.+")
	r := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		words := make([]string, r.IntN(6))
		for i := range words {
			words[i] = pieces[r.IntN(len(pieces))]
		}
		line, err := Read(slices.Clone(words), own)
		if said := fmt.Sprint(err, line.Refused, line.Ignored); strings.Contains(said, "secret") {
			t.Fatalf("%v gave %s", words, said)
		}
	}
}
