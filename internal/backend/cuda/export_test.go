package cuda

import "testing"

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
