package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

const lfsPointerStart = "version https://git-lfs.github.com/spec/"

// openFile opens one of a checkpoint's files and returns its size. The error matches
// fs.ErrNotExist only if nothing at all has that name: a dangling link is damage, and taking it
// for an absent optional file would silently change the model's behaviour.
func openFile(path string) (*os.File, int64, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if target, err := os.Readlink(path); err == nil {
			return nil, 0, fmt.Errorf("%s is a link to %s, which is gone: "+
				"download the model again, or copy it with its links followed (cp -rL)", path, target)
		}
		return nil, 0, err
	}
	if err == nil && !info.Mode().IsRegular() {
		return nil, 0, fmt.Errorf("%s is not a regular file: replace it with the model's own", path)
	}
	var f *os.File
	if err == nil {
		f, err = os.Open(path)
	}
	if err != nil {
		return nil, 0, fmt.Errorf("%w: check the file's permissions", err)
	}
	var start [len(lfsPointerStart)]byte
	if n, _ := f.ReadAt(start[:], 0); string(start[:n]) == lfsPointerStart {
		f.Close()
		return nil, 0, fmt.Errorf("%s is a Git LFS pointer, not the file itself: "+
			"run `git lfs install && git lfs pull` in that repository, or give the model's Hub name", path)
	}
	return f, info.Size(), nil
}
