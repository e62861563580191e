package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
)

// A missingError has a complete message of its own, and also matches fs.ErrNotExist.
type missingError string

func (e missingError) Error() string { return string(e) }
func (missingError) Unwrap() error   { return fs.ErrNotExist }

// unlessMissing returns nil if err only says that an optional file does not exist, and otherwise err.
func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// ExplainNoWeights returns the error for a folder or repository, called place, that holds the given
// files but neither model.safetensors nor an index.
func ExplainNoWeights(place string, files []string) error {
	why := fmt.Sprintf("has no weights (%s or %s): download them, or pass --load-format dummy to serve random ones",
		WeightsFile, IndexFile)
	if firstMatch(files, "adapter_model.*") != "" {
		why = "holds an adapter, not a whole model: merge it into its base model first"
	} else if f := firstMatch(files, "model*-of-*.safetensors"); f != "" {
		why = fmt.Sprintf("has shards such as %s but no %s: download the index too", f, IndexFile)
	} else if f := firstMatch(files, "*.safetensors"); f != "" {
		why = fmt.Sprintf("has %s but no %s: use the model's release in transformers format", f, WeightsFile)
	} else if f := firstMatch(files, "*model*.bin", "*.pt", "*.pth"); f != "" {
		why = fmt.Sprintf("has only PyTorch weights (%s), and Lathe reads safetensors: "+
			"convert them by loading the model with transformers and calling save_pretrained, or a "+
			"drafter's with torch.load and safetensors' save_file", f)
	} else if f := firstMatch(files, "*.gguf"); f != "" {
		why = fmt.Sprintf("has only GGUF weights (%s), and Lathe reads safetensors: "+
			"use the original model that they were made from", f)
	}
	return missingError(place + " " + why)
}

func (c *Checkpoint) noConfig() error {
	files := c.list()
	if firstMatch(files, "*.gguf", "adapter_model.*") != "" && firstMatch(files, "model*.safetensors") == "" {
		return ExplainNoWeights(c.Dir, files)
	}
	remedy := "name the folder that holds it and the weights"
	if slices.Contains(files, "snapshots") {
		remedy = "this is a Hub cache entry, so give the model's Hub name or a folder under snapshots"
	}
	return missingError(fmt.Sprintf("%s has no %s: %s", c.Dir, ConfigFile, remedy))
}

// list returns the folder's files. It serves only to improve error messages, so an unreadable folder counts as empty.
func (c *Checkpoint) list() []string {
	entries, _ := os.ReadDir(c.Dir)
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names
}

func firstMatch(files []string, patterns ...string) string {
	for _, f := range files {
		for _, p := range patterns {
			if ok, _ := path.Match(p, f); ok {
				return f
			}
		}
	}
	return ""
}
