package loader

import (
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/control"
	"lathe/internal/graph"
)

// A failingDevice cannot read the last weight of the last rank in its next few loads. By then, the rest of the model
// has taken its memory.
type failingDevice struct {
	device
	failures atomic.Int32
}

var errBadSector = errors.New("bad sector")

type unreadable struct{}

func (unreadable) ReadAt([]byte, int64) (int, error) { return 0, errBadSector }

func (d *failingDevice) compile(engine int, ranks []*graph.Program, limits backend.Limits,
	log *slog.Logger) (backend.Executor, error) {
	if d.failures.Add(-1) >= 0 {
		weights := ranks[len(ranks)-1].Stored()
		weights[len(weights)-1].Data = unreadable{}
	}
	return d.device.compile(engine, ranks, limits, log)
}

func expectFailedReload(t *testing.T, m *Model, folder string, failures int32, words string) {
	t.Helper()
	failing := &failingDevice{device: m.device}
	failing.failures.Store(failures)
	m.device = failing
	err := m.Control.Reload(t.Context(), folder)
	m.device = failing.device
	if !errors.Is(err, errBadSector) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v, want one with %q", err, words)
	}
}

func TestAFailedLoadBringsTheOldWeightsBack(t *testing.T) {
	for name, ranks := range map[string]int{"qwen3_5": 1, "llama": 2} {
		t.Run(name, func(t *testing.T) {
			c, next := controllable(trainedCopy(t, name, 0)), trainedCopy(t, name, 4)
			c.Sizing.Layout.Ranks = ranks
			c.DiskDir, c.DiskBytes = t.TempDir(), 1<<24
			ctx, request := t.Context(), numberedRequest(0, 200)
			m, _ := startModel(t, c)
			want := generate(t, m, request)

			wait := freezeMidReply(t, m, request)
			expectFailedReload(t, m, next, 1, "the old weights are back")
			mustSucceed(t, m.Control.Resume(ctx))
			expectSame(t, "the frozen reply", wait(), want)

			expectFailedReload(t, m, next, 2, "the server is asleep")
			_, err := m.Control.Wake(ctx, control.AllTags)
			mustSucceed(t, err)
			expectSame(t, "after the wake", generate(t, m, request), want)

			mustSucceed(t, m.Control.Reload(ctx, next))
			expectSame(t, "after the reload", generate(t, m, request), fromFreshStart(t, c, next, request)[0])
		})
	}
}
