package progress

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestASlowStartIsReportedAtEachInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		onlyFields := func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey || a.Key == slog.LevelKey {
				return slog.Attr{}
			}
			return a
		}
		r := NewReporter(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{ReplaceAttr: onlyFields})))
		stop := r.Start()
		quick := r.Begin(Compiling, 3)
		time.Sleep(time.Second)
		quick.Add(3)
		quick.End()

		first, second := r.Begin(Weights, 1<<30), r.Begin(Weights, 3<<30)
		first.Add(1 << 30)
		first.End()
		time.Sleep(Interval)
		second.Add(2 << 30)
		capturing := r.Begin(Capturing, 0)
		capturing.Add(7)
		time.Sleep(Interval)
		second.End()
		capturing.End()
		time.Sleep(Interval)
		stop()
		time.Sleep(2 * Interval)

		const want = `msg="loading the weights" done="1.0 GiB" of="4.0 GiB" progress=25% seconds=4
msg="loading the weights" done="3.0 GiB" of="4.0 GiB" progress=75% seconds=9
msg="capturing CUDA graphs" done=7 seconds=4
msg="still loading" seconds=15
`
		if log.String() != want {
			t.Errorf("got\n%swant\n%s", &log, want)
		}
	})
}
