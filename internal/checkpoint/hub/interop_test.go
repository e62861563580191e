package hub_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/testenv"
)

// python runs a script against huggingface_hub and returns what it printed.
func python(t *testing.T, script string, args ...string) string {
	t.Helper()
	cmd := testenv.Python(t, append([]string{"-c", "import sys, huggingface_hub as hf\n" + script}, args...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// This also shows that the mock is Hub enough for the official client.
func TestACacheThatPythonPartlyFilledIsCompleted(t *testing.T) {
	m := newHub(t, tinyModel())
	python(t, "for name in sys.argv[2:]: hf.hf_hub_download(sys.argv[1], name)", model, "config.json", weights)
	m.wantGets("config.json", weights)
	t.Setenv("HF_HUB_OFFLINE", "1")
	m.wantFailure(defaults, "lacks tokenizer.json")
	t.Setenv("HF_HUB_OFFLINE", "")
	m.wantModel(defaults, tinyModel())
	m.wantGets("tokenizer.json", "chat_template.jinja")
}

func TestTheRealHubWithHuggingfaceHub(t *testing.T) {
	const name = "HuggingFaceTB/SmolLM2-135M-Instruct"
	c, err := checkpoint.Open(testenv.Model(t, name))
	must(t, err)
	w, err := c.Weights()
	must(t, err)
	defer w.Close()
	if embed, ok := w.Tensor("model.embed_tokens.weight"); !ok || embed.DType != "BF16" || embed.Size() != 49152*576*2 {
		t.Errorf("embedding: %+v", embed)
	}
	if c.SpecialTokens["eos_token"] != "<|im_end|>" || !strings.Contains(c.ChatTemplate, "<|im_start|>") {
		t.Errorf("got %v and the template %q", c.SpecialTokens, c.ChatTemplate)
	}

	// Fresh caches show who wrote what. They skip the weights to stay quick.
	small := hub.Options{SkipWeights: true}
	t.Run("each finds the other's download", func(t *testing.T) {
		t.Setenv("HF_HUB_CACHE", t.TempDir())
		dir, err := hub.Resolve(t.Context(), name, small)
		testenv.Need(t, "the Hub", err)
		t.Setenv("HF_HUB_OFFLINE", "1")
		found := python(t, `
scan = hf.scan_cache_dir()
assert not scan.warnings and len(scan.repos) == 1, scan
assert hf.try_to_load_from_cache(sys.argv[1], "chat_template.jinja") is hf._CACHED_NO_EXIST
print(hf.hf_hub_download(sys.argv[1], "tokenizer.json"))`, name)
		wantSameFile(t, found, filepath.Join(dir, "tokenizer.json"))

		t.Setenv("HF_HUB_CACHE", t.TempDir())
		t.Setenv("HF_HUB_OFFLINE", "")
		found = python(t, `
hf.hf_hub_download(sys.argv[1], "tokenizer.json")
print(hf.hf_hub_download(sys.argv[1], "config.json"))`, name)
		t.Setenv("HF_HUB_OFFLINE", "1")
		dir, err = hub.Resolve(t.Context(), name, small)
		must(t, err)
		wantSameFile(t, found, filepath.Join(dir, "config.json"))
	})
}

func wantSameFile(t *testing.T, a, b string) {
	t.Helper()
	infoA, err := os.Stat(a)
	must(t, err)
	infoB, err := os.Stat(b)
	must(t, err)
	if !os.SameFile(infoA, infoB) {
		t.Errorf("%s is not %s", a, b)
	}
}
