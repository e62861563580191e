package cuda

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/natefinch/atomic"
)

// This file keeps the tuner's choices beside the compiled kernels, so that a warm start compares and times nothing. A
// file lists one choice's candidate for each bucket. Its name covers all that the tuner's verdict depends on. That
// includes the candidates on offer, so a file cannot bring back a fast kernel that has been withdrawn.

// cachePath returns the choice's file, or "" if choices are not kept.
func (c *choice[S, C]) cachePath(t *tuner) string {
	if t.cacheDir == "" {
		return ""
	}
	layer := c.layers[0]
	key := sha256.New()
	fmt.Fprintln(key, t.platform, c.buckets, c.library != nil, c.algorithms)
	fmt.Fprintf(key, "%#v\n", c.shape)
	for _, k := range c.offered(t.card, layer, c.buckets...) {
		fmt.Fprintln(key, identify(k, layer))
	}
	return filepath.Join(t.cacheDir, fmt.Sprintf("tuning-%x.json", key.Sum(nil)[:16]))
}

// identify names a candidate: one of ours by its file and macros, and a library's by its algorithm.
func identify[S any, C candidate[S]](k C, layer S) string {
	spec := k.kernel(layer)
	return spec.Name + " " + spec.Macros
}

// restore takes the choices in a file. It reports false if the file is missing or damaged, or if it names a candidate
// that is no longer on offer.
func (c *choice[S, C]) restore(t *tuner, path string) bool {
	var names []string
	text, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(text, &names) != nil || len(names) != len(c.buckets) {
		return false
	}
	layer := c.layers[0]
	for i, rows := range c.buckets {
		named := func(k C) bool { return identify(k, layer) == names[i] }
		offered := c.offered(t.card, layer, rows)
		if !slices.ContainsFunc(offered, named) && c.library != nil {
			_, offered = c.askLibrary(t, rows)
		}
		at := slices.IndexFunc(offered, named)
		if at < 0 {
			return false
		}
		c.chosen[i] = offered[at]
	}
	return true
}

// save writes the choices to a file. If that fails, the next start is only slower.
func (c *choice[S, C]) save(path string) {
	var names []string
	for _, k := range c.chosen {
		names = append(names, identify(k, c.layers[0]))
	}
	text, _ := json.Marshal(names) // strings cannot fail
	_ = atomic.WriteFile(path, bytes.NewReader(text))
}
