package checkpoint

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestAFileThatChangesWhileItIsCopiedIsRefused(t *testing.T) {
	for name, change := range map[string]func(path string) error{
		"cut short": func(path string) error { return os.Truncate(path, 9000) },
		"rewritten": func(path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(time.Second)) },
		"removed":   os.Remove,
	} {
		c, temporary := &Checkpoint{Dir: t.TempDir()}, t.TempDir()
		t.Setenv("TMPDIR", temporary)
		if err := os.CopyFS(c.Dir, os.DirFS(filepath.Join("..", "model", "testdata", "llama"))); err != nil {
			t.Fatal(err)
		}
		w, err := c.Weights()
		if err != nil {
			t.Fatal(err)
		}
		if err := change(c.path(WeightsFile)); err != nil {
			t.Fatal(err)
		}
		if _, err := w.copy(t.Context(), nil); err == nil || !strings.Contains(err.Error(), "changed while") {
			t.Errorf("%s: got %v", name, err)
		}
		w.Close()
		if left, _ := os.ReadDir(temporary); len(left) > 0 {
			t.Errorf("%s: %v is left", name, left)
		}
	}
}
