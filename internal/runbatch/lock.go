package runbatch

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// beside returns the path of a hidden file that belongs to an output.
func beside(output, purpose string) string {
	return filepath.Join(filepath.Dir(output), "."+filepath.Base(output)+".lathe-"+purpose)
}

// lockOutput keeps other runs from an output until unlock is called or the process ends. The lock is on a file of its
// own, because the output is replaced when it is put in order.
func lockOutput(output string) (unlock func(), _ error) {
	path := beside(output, "lock")
	for {
		lock := flock.New(path, flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o666))
		locked, err := lock.TryLock()
		if err != nil {
			return nil, fmt.Errorf("locking %s: %w", output, err)
		}
		if !locked {
			return nil, fmt.Errorf("another run is writing %s; wait for it, or choose another --output-file", output)
		}
		unlock = func() {
			stillThere := os.Remove(path) != nil // Windows does not remove an open file
			lock.Close()
			if stillThere {
				os.Remove(path)
			}
		}

		// A run that has just ended may have removed the file after it was opened here.
		held, err := lock.Stat()
		if err != nil {
			unlock()
			return nil, fmt.Errorf("locking %s: %w", output, err)
		}
		if named, err := os.Stat(path); err == nil && os.SameFile(held, named) {
			return unlock, nil
		}
		lock.Close()
	}
}
