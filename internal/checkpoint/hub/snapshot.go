package hub

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"lathe/internal/checkpoint"
)

// snapshot is a commit's folder in the cache. Other programs fetch only the files they want, so
// its existence says nothing about what it holds.
type snapshot struct {
	cache  cache
	commit string // "" if the cache does not know the revision
}

func (s snapshot) dir() string             { return s.cache.path("snapshots", s.commit) }
func (s snapshot) path(name string) string { return filepath.Join(s.dir(), name) }
func (s snapshot) has(name string) bool    { return s.commit != "" && fileSize(s.path(name)) >= 0 }

// missingFiles lists the files that the snapshot lacks, without asking the Hub. The missing files are known to be
// needed. The unknown files are optional, and no program has asked the Hub whether they exist.
func (s snapshot) missingFiles(skipWeights bool) (missing, unknown []string) {
	listed := s.listing()
	for _, name := range checkpoint.TextFiles() {
		_, inListing := listed[name]
		_, danglingErr := os.Lstat(s.path(name))
		switch {
		case s.has(name):
		case name == checkpoint.TiktokenFile && s.has(checkpoint.TokenizerFile): // It would not be read.
		case name == checkpoint.ConfigFile || inListing || danglingErr == nil:
			missing = append(missing, name)
		case listed != nil || fileSize(s.absenceMark(name)) >= 0:
		case name == checkpoint.TokenizerFile && !s.has(checkpoint.TiktokenFile):
			missing = append(missing, name)
		default:
			unknown = append(unknown, name)
		}
	}
	if !skipWeights {
		missing = append(missing, s.missingWeights()...)
	}
	return missing, unknown
}

func (s snapshot) missingWeights() []string {
	if s.has(checkpoint.WeightsFile) {
		return nil
	}
	shards, err := checkpoint.Shards(s.dir())
	if err != nil {
		return []string{"the weights"}
	}
	return slices.DeleteFunc(shards, s.has)
}

// listing returns the commit's files if huggingface_hub has recorded them, and nil otherwise.
func (s snapshot) listing() map[string]struct{} {
	var tree struct {
		Version int                 `json:"format_version"`
		Files   map[string]struct{} `json:"files"`
	}
	text, err := os.ReadFile(s.cache.path("trees", s.commit+".json"))
	if err != nil || json.Unmarshal(text, &tree) != nil || tree.Version != 1 {
		return nil
	}
	return tree.Files
}

func (s snapshot) absenceMark(name string) string {
	return s.cache.path(".no_exist", s.commit, name)
}

// markAbsent records that the commit has no such file. The mark only saves later requests, so a
// read-only cache does without it.
func (s snapshot) markAbsent(name string) {
	mark := s.absenceMark(name)
	if fileSize(mark) < 0 && os.MkdirAll(s.cache.path("snapshots"), dirMode) == nil &&
		os.MkdirAll(filepath.Dir(mark), dirMode) == nil {
		_ = os.WriteFile(mark, nil, fileMode)
	}
}
