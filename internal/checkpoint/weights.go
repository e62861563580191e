package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
)

// Weights is a checkpoint's tensors, still on disk. The caller closes it after loading them.
type Weights struct {
	tensors map[string]*Tensor
	files   []*os.File
	// asOpened describes each of the folder's files from before its header was read.
	asOpened []fs.FileInfo
	// temporary lists the files that Close must remove.
	temporary []string
}

// Weights opens model.safetensors or, as transformers does when that is absent, every shard of
// the index. It reads and checks headers only.
func (c *Checkpoint) Weights() (*Weights, error) {
	w := &Weights{tensors: map[string]*Tensor{}}
	_, err := w.addFile(c, WeightsFile)
	if errors.Is(err, fs.ErrNotExist) {
		err = w.addShards(c)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Tensor finds a tensor by its name on disk.
func (w *Weights) Tensor(name string) (*Tensor, bool) {
	t, ok := w.tensors[name]
	return t, ok
}

// Names returns every tensor's name, sorted.
func (w *Weights) Names() []string {
	return slices.Sorted(maps.Keys(w.tensors))
}

// Replacing returns a copy of w in which the given tensors take the places of those with their names. The copy uses the
// files of w, and need not be closed.
func (w *Weights) Replacing(tensors []*Tensor) *Weights {
	replaced := &Weights{tensors: maps.Clone(w.tensors)}
	for _, t := range tensors {
		replaced.tensors[t.Name] = t
	}
	return replaced
}

// Close releases the files. Tensors cannot be read afterwards.
func (w *Weights) Close() error {
	var err error
	for _, f := range w.files {
		err = errors.Join(err, f.Close())
	}
	for _, name := range w.temporary {
		err = errors.Join(err, os.Remove(name))
	}
	w.files, w.temporary = nil, nil
	return err
}

func (w *Weights) addFile(c *Checkpoint, name string) ([]*Tensor, error) {
	f, _, err := openFile(c.path(name))
	if err != nil {
		return nil, err
	}
	w.files = append(w.files, f)
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	w.asOpened = append(w.asOpened, info)
	tensors, err := readHeader(f, info.Size())
	if err != nil {
		return nil, fmt.Errorf("%s: %w: delete the file and download it again", f.Name(), err)
	}
	for _, t := range tensors {
		t.File = name
		w.tensors[t.Name] = t
	}
	return tensors, nil
}

// addShards opens every shard, and checks that the index and the shards list the same tensors. That also rules out a
// tensor that is stored twice, since the index names only one shard for it.
func (w *Weights) addShards(c *Checkpoint) error {
	const remedy = "the files come from different versions of the model, so download them again together"
	shardOf, err := readIndex(c.path(IndexFile))
	if errors.Is(err, fs.ErrNotExist) {
		return ExplainNoWeights(c.Dir, c.list())
	}
	if err != nil {
		return err
	}
	shards := shardOf.shards()
	var missing []string
	for _, shard := range shards {
		tensors, err := w.addFile(c, shard)
		if errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, shard)
			continue
		}
		if err != nil {
			return err
		}
		for _, t := range tensors {
			if listed, ok := shardOf[t.Name]; !ok {
				return fmt.Errorf("%s holds tensor %q, which %s does not list: %s", c.path(shard), t.Name,
					IndexFile, remedy)
			} else if listed != shard {
				return fmt.Errorf("%s holds tensor %q, which %s places in %s: %s", c.path(shard), t.Name, IndexFile,
					listed, remedy)
			}
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("%s is missing (%d of %d shards are there): finish the download",
			c.path(missing[0]), len(shards)-len(missing), len(shards))
	}
	for _, name := range slices.Sorted(maps.Keys(shardOf)) {
		if w.tensors[name] == nil {
			return fmt.Errorf("%s lacks tensor %q, which %s places there: %s", c.path(shardOf[name]), name,
				IndexFile, remedy)
		}
	}
	return nil
}
