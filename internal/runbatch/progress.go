package runbatch

import (
	"fmt"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
)

// These are the times between two lines of progress in the log, and between two drawings of the bar.
const (
	progressInterval = 5 * time.Second
	barInterval      = 200 * time.Millisecond
)

// showProgress reports how many requests are done, until stop is called.
func (j *Job) showProgress() (stop func()) {
	show, interval, end := j.progressLines(), progressInterval, func() {}
	resumed := j.output.tally().lines
	if terminal := j.config.Terminal; terminal != nil && j.input.count > resumed {
		// The bar is for the requests that are left, so that its rate and its estimate are right.
		bar := progressbar.NewOptions64(j.input.count-resumed, progressbar.OptionSetWriter(terminal),
			progressbar.OptionSetDescription("Running batch"), progressbar.OptionSetWidth(24),
			progressbar.OptionShowCount(), progressbar.OptionShowIts(), progressbar.OptionSetItsString("req"),
			progressbar.OptionSetRenderBlankState(true))
		// An error of the display must not stop the batch.
		show = func(t tally) { _ = bar.Set64(t.lines - resumed) }
		interval = barInterval
		end = func() {
			show(j.output.tally())
			fmt.Fprintln(terminal)
		}
	}

	stopped := make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				show(j.output.tally())
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		showing.Wait()
		end()
	}
}

// progressLines returns a function that logs a tally. Its rate leaves out the results of earlier runs.
func (j *Job) progressLines() func(tally) {
	started, resumed := time.Now(), j.output.tally().lines
	return func(t tally) {
		fields := []any{"done", t.lines, "requests", j.input.count, "failed", t.failed}
		if rate := float64(t.lines-resumed) / time.Since(started).Seconds(); rate > 0 {
			left := time.Duration(float64(j.input.count-t.lines)/rate) * time.Second
			fields = append(fields, "per_second", fmt.Sprintf("%.2f", rate), "left", left.String())
		}
		j.config.Log.Info("running the batch", fields...)
	}
}
