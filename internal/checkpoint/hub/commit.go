package hub

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"lathe/internal/checkpoint"
)

var fullCommit = regexp.MustCompile(`^[0-9a-f]{40}$`)

// Commit returns the commit on the Hub that a model's folder was downloaded from, or "" if that is not known. It knows
// the cache's snapshots, and the folders that hf download --local-dir writes.
func Commit(dir string) string {
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dir = resolved
	}
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	if name := filepath.Base(dir); filepath.Base(filepath.Dir(dir)) == "snapshots" && fullCommit.MatchString(name) {
		return name
	}
	weights, err := checkpoint.Shards(dir)
	if _, single := os.Stat(filepath.Join(dir, checkpoint.WeightsFile)); single == nil || err != nil {
		weights = []string{checkpoint.WeightsFile}
	}
	commit := downloadedFrom(dir, checkpoint.ConfigFile)
	for _, name := range weights {
		if downloadedFrom(dir, name) != commit {
			return ""
		}
	}
	return commit
}

// downloadedFrom returns the commit in the record that huggingface_hub keeps of a file in a local folder. It returns ""
// if the file has been written since, as training does.
func downloadedFrom(dir, name string) string {
	path := filepath.Join(dir, ".cache", "huggingface", "download", name+".metadata")
	text, errText := os.ReadFile(path)
	record, errRecord := os.Stat(path)
	file, errFile := os.Stat(filepath.Join(dir, name))
	if errors.Join(errText, errRecord, errFile) != nil || file.ModTime().After(record.ModTime().Add(time.Second)) {
		return ""
	}
	commit, _, _ := strings.Cut(string(text), "\n")
	return fullCommit.FindString(strings.TrimSpace(commit))
}
