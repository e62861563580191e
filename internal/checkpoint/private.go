package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"lathe/internal/progress"
)

// ErrNoCopy marks a failure to copy the weights, for which their folder is not to blame.
var ErrNoCopy = errors.New("a private copy of the weights is kept in TMPDIR, " +
	"so set it to a writable folder with room for two copies")

// PrivateWeights is like Weights, but its tensors are read from a copy of the files, so they stay the same whatever
// then happens to the folder. The copy is in the folder for temporary files. It has no name there, so it goes away even
// if the process is killed.
func (c *Checkpoint) PrivateWeights(ctx context.Context, reporter *progress.Reporter) (*Weights, error) {
	original, err := c.Weights()
	if err != nil {
		return nil, err
	}
	defer original.Close()
	return original.copy(ctx, reporter)
}

func (w *Weights) copy(ctx context.Context, reporter *progress.Reporter) (*Weights, error) {
	total := 0
	for _, file := range w.asOpened {
		total += int(file.Size())
	}
	task := reporter.Begin(progress.Copying, total)
	defer task.End()

	private := &Weights{tensors: map[string]*Tensor{}}
	copies := map[io.ReaderAt]*os.File{}
	var err error
	for i := 0; err == nil && i < len(w.files); i++ {
		copies[w.files[i]], err = private.addCopy(ctx, w.files[i], w.asOpened[i].Size(), task)
	}
	// A file that has changed explains any other error. All files are checked last, since a trainer may have rewritten
	// one shard while another was being copied.
	if changed := w.checkUnchanged(); changed != nil {
		err = changed
	}
	if err != nil {
		private.Close()
		return nil, err
	}
	for name, t := range w.tensors {
		own := *t
		own.file = copies[t.file]
		private.tensors[name] = &own
	}
	return private, nil
}

// addCopy copies a file of some size to a temporary file, which w owns.
func (w *Weights) addCopy(ctx context.Context, from *os.File, size int64, task *progress.Task) (*os.File, error) {
	to, err := os.CreateTemp("", "lathe-weights-")
	if err != nil {
		return nil, fmt.Errorf("%w; %w", err, ErrNoCopy)
	}
	w.files = append(w.files, to)
	if os.Remove(to.Name()) != nil { // Windows cannot remove a file that is open
		w.temporary = append(w.temporary, to.Name())
	}
	const pieceBytes = 64 << 20
	for left := size; left > 0; left -= pieceBytes {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		copied, err := io.CopyN(to, from, min(left, pieceBytes))
		if err != nil {
			return nil, fmt.Errorf("copying %s to %s: %w; %w", from.Name(), os.TempDir(), err, ErrNoCopy)
		}
		task.Add(int(copied))
	}
	return to, nil
}

// checkUnchanged returns an error if a file has been written, replaced or removed since it was opened.
func (w *Weights) checkUnchanged() error {
	for i, f := range w.files {
		before := w.asOpened[i]
		now, err := os.Stat(f.Name())
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err != nil || !os.SameFile(before, now) || now.Size() != before.Size() ||
			!now.ModTime().Equal(before.ModTime()) {
			return fmt.Errorf("%s changed while it was being read: try again once it has been saved", f.Name())
		}
	}
	return nil
}
