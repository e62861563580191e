package result

import (
	"encoding/json"
	"errors"
	"os"
	"reflect"
	"strings"
	"testing"
)

// The file is a real one of version 1. It must open whole in every later release.
func TestVersion1OpensWhole(t *testing.T) {
	f, err := Load("testdata/v1.json")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := f.Save(dir); err != nil {
		t.Fatal(err)
	}
	var trees [2]any
	for i, path := range []string{"testdata/v1.json", Path(dir, f.Workload)} {
		data, err := os.ReadFile(path)
		if err := errors.Join(err, json.Unmarshal(data, &trees[i])); err != nil {
			t.Fatal(err)
		}
	}
	if !reflect.DeepEqual(trees[0], trees[1]) {
		t.Errorf("%v came back as %v", trees[0], trees[1])
	}
}

func TestOtherFilesAreRefused(t *testing.T) {
	path := Path(t.TempDir(), "matrix")
	for text, cause := range map[string]string{
		`{"format_version": 2, "cases": 7}`: "use a newer one",
		`{"format_version": 1, "cases": [`:  "not a benchmark result",
		`{"duration": 3}`:                   "no format_version",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(path); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s gave %v", text, err)
		}
	}
}
