package hub

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestALocalDownloadHasItsCommitUntilItIsChanged(t *testing.T) {
	commit := strings.Repeat("a1", 20)
	dir := t.TempDir()
	records := filepath.Join(dir, ".cache", "huggingface", "download")
	if err := os.MkdirAll(records, 0o700); err != nil {
		t.Fatal(err)
	}
	write := func(path, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"config.json", "model.safetensors"} {
		if got := Commit(dir); got != "" {
			t.Errorf("without a record of %s, the commit is %q", name, got)
		}
		write(filepath.Join(dir, name), "")
		write(filepath.Join(records, name+".metadata"), commit+"\r\netag\r\n1.5\r\n")
	}
	if got := Commit(dir); got != commit {
		t.Errorf("the commit is %q", got)
	}
	later := time.Now().Add(time.Minute)
	if err := os.Chtimes(filepath.Join(dir, "model.safetensors"), later, later); err != nil {
		t.Fatal(err)
	}
	if got := Commit(dir); got != "" {
		t.Errorf("after training, the commit is %q", got)
	}
}
