package cuda

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lathe/internal/backend/cuda/kernel"
)

// SetHostBlockBytes sets the unit in which the host tier is pinned, until the test ends.
func SetHostBlockBytes(t testing.TB, size int) {
	usual := hostBlockBytes
	hostBlockBytes = size
	t.Cleanup(func() { hostBlockBytes = usual })
}

// Abort does what the failure of a rank does.
func (r *Ranks) Abort() { r.abort() }

// StopGatheringKeys makes every later step exchange queries.
func (e *Executor) StopGatheringKeys() { e.gather.maxPages = 0 }

// GatheredRows returns the common rows of the last step, and the rows in a rank's share.
func (e *Executor) GatheredRows() (common, share int) { return e.gather.counts() }

// MarkQueue returns a function that reports whether the device has finished the work that has been queued so far.
func (e *Executor) MarkQueue() (reached func() bool) {
	mark := e.queue.NewEvent()
	e.queue.Record(mark)
	return func() bool {
		probe := e.queue.gpu.NewStream()
		defer probe.Close()
		probe.Elapsed(mark, mark) // fails with CUDA_ERROR_NOT_READY until the event has been reached
		return probe.Err() == nil
	}
}

// ReplaceInKernel makes GPUs that are opened later in the test use an edited copy of a source file.
func ReplaceInKernel(t *testing.T, file, right, wrong string) {
	t.Helper()
	source, err := os.ReadFile(filepath.Join("kernel", "src", file))
	if err != nil || !strings.Contains(string(source), right) {
		t.Fatalf("%s no longer has %q (%v)", file, right, err)
	}
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, file), []byte(strings.Replace(string(source), right, wrong, 1)), 0o600))
	t.Setenv(kernel.SourceVariable, dir)
}
