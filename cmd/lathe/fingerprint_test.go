package main

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/loader"
	"lathe/internal/testenv"
)

// changesReplies lists the flags of lathe serve that can change a reply. Each has a command line that must change the
// fingerprint of a tiny model. The first word is the model, and @NAME is a folder that the test makes. If there is
// a bar, the flags before it are on both sides of the comparison.
var changesReplies = map[string]string{
	"hf-overrides":                 `llama --hf-overrides {"rms_norm_eps":0.001}`,
	"load-format":                  "llama --load-format dummy",
	"tokenizer":                    "llama --tokenizer @tokenizer",
	"chat-template":                "llama --chat-template {{messages}}",
	"default-chat-template-kwargs": `llama --chat-template {{x}} | --default-chat-template-kwargs {"x":1}`,
	"reasoning-parser":             "llama --chat-template {{x}} | --reasoning-parser qwen3",
	"tool-call-parser":             "llama --chat-template {{x}} | --tool-call-parser glm47",
	"generation-config":            "llama --generation-config @generation",
	"override-generation-config":   `llama --override-generation-config {"max_new_tokens":5}`,
	"dtype":                        "llama --dtype float32",
	"kv-cache-dtype":               "llama --kv-cache-dtype fp8",
	"max-model-len":                "llama --max-model-len 64",
	"tensor-parallel-size":         "llama -tp 2",
	"enable-expert-parallel":       "qwen3_moe -tp 2 | --enable-expert-parallel",
	"decode-context-parallel-size": "glm_moe_dsa -tp 2 | --decode-context-parallel-size 1",
	"enable-return-routed-experts": "qwen3_moe --enable-return-routed-experts",
	"logprobs-mode":                "llama --logprobs-mode raw_logits",
	"return-tokens-as-token-ids":   "llama --return-tokens-as-token-ids",
	"language-model-only":          "qwen3_5-images --language-model-only",
	"limit-mm-per-prompt":          `qwen3_5-images --limit-mm-per-prompt {"image":0}`,
	"mm-processor-kwargs":          `qwen3_5-images --mm-processor-kwargs {"do_normalize":false}`,

	// These select the files or the device, which the fingerprint covers. They need the Hub or a GPU.
	"revision": "", "tokenizer-revision": "", "device": "",
}

// keepsReplies lists the other flags. Those that only refuse a request are among them, since a refusal is not a reply.
// A flag that the loader sees has a command line that must keep the fingerprint.
var keepsReplies = map[string]string{
	"served-model-name":        "llama --served-model-name other",
	"quantization":             "qwen4_exp-fp8 --quantization fp8",
	"data-parallel-size":       "llama -dp 2",
	"threads":                  "llama --threads 3",
	"enable-prefix-caching":    "llama --no-enable-prefix-caching",
	"max-num-queued-reqs":      "llama --max-num-queued-reqs 3",
	"scheduling-policy":        "llama --scheduling-policy fcfs",
	"step-timeout":             "llama --step-timeout 1m",
	"kv-disk-cache":            "llama --kv-disk-cache @disk",
	"max-num-seqs":             "llama --max-num-seqs 3",
	"max-num-batched-tokens":   "llama --max-num-batched-tokens 32",
	"kv-cache-memory-bytes":    "llama --kv-cache-memory-bytes 20M",
	"kv-offloading-size":       "llama --kv-offloading-size 0.01",
	"step-latency-goal":        "llama --step-latency-goal 1s",
	"speculative-config":       `llama --speculative-config {"method":"self"}`,
	"unrounded-drafts":         `llama --speculative-config {"method":"self"} --unrounded-drafts`,
	"mm-processor-cache-gb":    "qwen3_5-images --mm-processor-cache-gb 0",
	"enable-custom-all-reduce": "llama -tp 2 | --enable-custom-all-reduce",
	"max-logprobs":             "llama --max-logprobs 5",
	"fast-kernels":             "llama --no-fast-kernels",
}

const otherFlagsThatKeepReplies = `help version config download-dir hf-token allowed-media-domains fast-kernel-timeout
	kv-disk-cache-bytes kv-events-config gpu-memory-utilization without enable-sleep-mode root-path
	host port api-key shutdown-timeout sse-keep-alive-interval
	allowed-origins allowed-methods allowed-headers allow-credentials
	ssl-certfile ssl-keyfile ssl-ca-certs ssl-cert-reqs log-level log-format access-log
	disable-log-stats log-stats-interval otlp-traces-endpoint`

func TestEveryServeFlagIsClassifiedForTheFingerprint(t *testing.T) {
	classes := map[string]int{}
	for _, table := range []map[string]string{changesReplies, keepsReplies} {
		for name := range table {
			classes[name]++
		}
	}
	for name := range strings.FieldsSeq(otherFlagsThatKeepReplies) {
		classes[name]++
	}
	for name := range flagKinds(newParser(new(commands)), "serve") {
		if classes[name] != 1 {
			t.Errorf("list --%s once in this file; if it can change a reply, it must enter the fingerprint, "+
				"for example through loader.Config.ReplySettings", name)
		}
		delete(classes, name)
	}
	if len(classes) > 0 {
		t.Errorf("these flags do not exist: %v", classes)
	}
}

// fingerprintOf loads a model in this process, as lathe serve would.
func fingerprintOf(t *testing.T, dir string, flags ...string) string {
	t.Helper()
	var all commands
	_, err := all.parse(newParser(&all), append([]string{"serve", dir, "--kv-cache-memory-bytes", "8M"}, flags...))
	must(t, err)
	m, err := loader.Load(t.Context(), *all.Serve.loaderConfig(), slog.New(slog.DiscardHandler))
	must(t, err)
	defer m.Close()
	return m.Identity().Fingerprint
}

func editFile(t *testing.T, dir, name string, edit func(old []byte) []byte) string {
	t.Helper()
	old, _ := os.ReadFile(filepath.Join(dir, name)) // the edit may create the file
	edited := edit(slices.Clone(old))
	if bytes.Equal(edited, old) {
		t.Fatalf("the edit leaves %s as it was", name)
	}
	must(t, os.WriteFile(filepath.Join(dir, name), edited, 0o600))
	return dir
}

func replacing(old, replacement string) func([]byte) []byte {
	return func(text []byte) []byte { return bytes.Replace(text, []byte(old), []byte(replacement), 1) }
}

func TestOnlyFlagsThatChangeRepliesChangeTheFingerprint(t *testing.T) {
	folders := strings.NewReplacer(
		"@tokenizer", editFile(t, tinyModel(t, "llama"), "tokenizer.json", replacing(`"a":`, `"aa":`)),
		"@generation", editFile(t, t.TempDir(), "generation_config.json", replacing("", `{"top_k": 7}`)),
		"@disk", t.TempDir())
	known := map[string]string{}
	for changes, table := range map[bool]map[string]string{true: changesReplies, false: keepsReplies} {
		for _, line := range table {
			if line == "" {
				continue
			}
			model, flags, _ := strings.Cut(folders.Replace(line), " ")
			shared, _, hasShared := strings.Cut(flags, "|")
			if !hasShared {
				shared = ""
			}
			// The two sides have different folders, so this also shows that paths and times do not count.
			if known[model+shared] == "" {
				known[model+shared] = fingerprintOf(t, tinyModel(t, model), strings.Fields(shared)...)
			}
			before := known[model+shared]
			after := fingerprintOf(t, tinyModel(t, model), strings.Fields(strings.Replace(flags, "|", "", 1))...)
			if (before != after) != changes {
				t.Errorf("%s: the fingerprint goes from %s to %s", line, before, after)
			}
		}
	}
}

func TestSettingsWithoutEffectKeepTheFingerprint(t *testing.T) {
	for _, c := range [][3]string{
		{"llama", "-tp 2", "-tp 2 --enable-expert-parallel"},
		{"llama", "", "--dtype bfloat16 --kv-cache-dtype bfloat16 --load-format safetensors --device cpu"},
		{"llama", "--load-format dummy", `--load-format dummy -dp 2 --speculative-config {"method":"none"}`},
		{"glm_moe_dsa", "-tp 2", "-tp 2 --decode-context-parallel-size 2"},
	} {
		dir := tinyModel(t, c[0])
		if fingerprintOf(t, dir, strings.Fields(c[1])...) != fingerprintOf(t, dir, strings.Fields(c[2])...) {
			t.Errorf("%q changes the fingerprint", c)
		}
	}
}

func TestNoDrafterChangesTheFingerprint(t *testing.T) {
	models := []string{"qwen3_5"}
	if testenv.Long() {
		models = append(models, "glm5_next", "glm_moe_dsa-fp8", "glm4_moe", "qwen4_exp")
	}
	for _, model := range models {
		dir := tinyModel(t, model)
		for _, flags := range [][]string{nil, {"-tp", "2"}, {"--kv-cache-dtype", "fp8"}, {"--load-format", "dummy"}} {
			with := func(method string) string {
				return fingerprintOf(t, dir, append(flags, speculative, `{"method": "`+method+`"}`)...)
			}
			if none := with("none"); with("mtp") != none || with("self") != none {
				t.Errorf("a drafter changes the fingerprint of %s %v", model, flags)
			}
		}
	}
}

func TestTheFingerprintFollowsTheContentOfTheFiles(t *testing.T) {
	const model, weights = "qwen3_5-images", "model.safetensors"
	resave := func(text []byte) []byte {
		var settings object
		must(t, json.Unmarshal(text, &settings))
		settings["_name_or_path"] = "/elsewhere"
		settings["transformers_version"] = "9"
		saved, err := json.MarshalIndent(settings, "", "\t")
		must(t, err)
		return append([]byte("\ufeff"), bytes.ReplaceAll(saved, []byte("\n"), []byte("\r\n"))...)
	}
	flipBitOf := func(pattern string) func([]byte) []byte {
		return func(file []byte) []byte {
			data := 8 + int(file[0]) + int(file[1])<<8 + int(file[2])<<16
			file[data+int(gjson.GetBytes(file[8:data], pattern+".data_offsets.1").Int())-2] ^= 1
			return file
		}
	}
	original := fingerprintOf(t, tinyModel(t, model))
	for i, c := range []struct {
		file    string
		edit    func([]byte) []byte
		changes bool
	}{
		{"config.json", resave, false},
		{"generation_config.json", resave, false},
		{"tokenizer.json", resave, false},
		{"tokenizer_config.json", resave, false},
		{"preprocessor_config.json", resave, false},
		{"README.md", replacing("", "A model."), false},
		{weights, flipBitOf("*layers*down_proj*"), true},
		{weights, flipBitOf("*input_layernorm*"), true},
		{weights, flipBitOf("*visual*qkv*"), true},
		{"tokenizer.json", replacing(`"a":`, `"aa":`), true},
		{"chat_template.jinja", replacing("", "x"), true},
		{"generation_config.json", replacing("{", `{"do_sample": true, "top_k": 7,`), true},
	} {
		if got := fingerprintOf(t, editFile(t, tinyModel(t, model), c.file, c.edit)); (got != original) != c.changes {
			t.Errorf("edit %d, of %s: the fingerprint goes from %s to %s", i, c.file, original, got)
		}
	}
	withOtherHead := editFile(t, tinyModel(t, "qwen3_5"), weights, flipBitOf("mtp*fc*"))
	if fingerprintOf(t, withOtherHead) != fingerprintOf(t, tinyModel(t, "qwen3_5")) {
		t.Error("the MTP head's weights change the fingerprint")
	}
}

func TestTheKindOfGPUEntersTheFingerprint(t *testing.T) {
	cudatest.Emulate(t)
	dir := tinyModel(t, "qwen3")
	flags := slices.Concat(smallSteps, []string{"--dtype", "float32"})
	on := func(more ...string) string {
		_, reply := serve(t, dir, slices.Concat(flags, more)...).complete(t, object{"prompt": "a", "max_tokens": 1})
		return reply.Get("system_fingerprint").Str
	}
	cpu, gpu := on("--device", "cpu"), on()
	if gpu == cpu {
		t.Errorf("the CPU and a GPU both have %s", cpu)
	}
	if !testenv.Long() {
		return
	}
	t.Setenv("EMULATOR_MEGABYTES", "3000")
	if on() != gpu {
		t.Error("the size of the GPU's memory changes the fingerprint")
	}
	t.Setenv("EMULATOR_CAPABILITY", "120")
	if on() == gpu {
		t.Error("another compute capability keeps the fingerprint")
	}
}

func TestAnotherServerReplaysAReplyFromItsSeed(t *testing.T) {
	const commit = "0123456789abcdef0123456789abcdef01234567"
	snapshot := filepath.Join(t.TempDir(), "snapshots", commit)
	must(t, os.CopyFS(snapshot, os.DirFS(tinyModel(t, "qwen3_5"))))
	first := serve(t, snapshot)
	request := object{"prompt": []string{"to be", "or not"}, "n": 2, "temperature": 1, "logprobs": 1}
	_, want := first.complete(t, request)
	fingerprint := want.Get("system_fingerprint").Str
	card := gjson.GetBytes(first.get(t, "/v1/models"), "data.0")
	if card.Get("system_fingerprint").Str != fingerprint || card.Get("commit").Str != commit ||
		!strings.Contains(first.log, "fingerprint="+fingerprint+" commit="+commit) {
		t.Errorf("the reply has %q, /v1/models %s, and the log %s", fingerprint, card, first.log)
	}

	request["seed"] = want.Get("seed").Float() // as JavaScript would hold it
	_, got := serve(t, tinyModel(t, "qwen3_5"), "-dp", "2", speculative, noDrafts).complete(t, request)
	for _, field := range []string{"choices", "seed", "system_fingerprint"} {
		if got.Get(field).Raw != want.Get(field).Raw || !got.Get(field).Exists() {
			t.Errorf("%s is %s, want %s", field, got.Get(field), want.Get(field))
		}
	}
}
