package hub

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// console tells the user what a download is doing. Its methods may run concurrently, and the zero
// value is silent.
type console struct {
	w     io.Writer
	quiet bool // warnings only

	mu          sync.Mutex
	bar         *progressbar.ProgressBar // while a download runs, on a terminal
	active      bool
	done, total int64
	started     time.Time
	lastLine    time.Time
	lastWarning string
}

// Without a terminal, this is the time between two lines of progress.
const lineInterval = 5 * time.Second

func (c *console) warn(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	text := fmt.Sprintf(format, args...)
	if c.w == nil || text == c.lastWarning { // parallel requests fail alike
		return
	}
	c.lastWarning = text
	if c.bar != nil {
		_ = c.bar.Clear()
	}
	fmt.Fprintln(c.w, text)
}

// begin announces files of total bytes, of which remaining are not on disk yet.
func (c *console) begin(model string, total, remaining int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.w == nil || c.quiet || remaining == 0 {
		return
	}
	c.active = true
	c.total = remaining
	c.started = time.Now()
	c.lastLine = c.started
	if remaining < total {
		fmt.Fprintf(c.w, "Downloading %s: %s left of %s\n", model, size(remaining), size(total))
	} else {
		fmt.Fprintf(c.w, "Downloading %s: %s\n", model, size(total))
	}
	if f, ok := c.w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		c.bar = progressbar.NewOptions64(remaining,
			progressbar.OptionSetWriter(f), progressbar.OptionSetWidth(24), progressbar.OptionShowBytes(true),
			progressbar.OptionShowCount(), progressbar.OptionShowTotalBytes(true),
			progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
	}
}

func (c *console) advance(bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.active {
		return
	}
	c.done += bytes
	if c.bar != nil {
		_ = c.bar.Add64(bytes)
	} else if c.done < c.total && time.Since(c.lastLine) >= lineInterval {
		c.lastLine = time.Now()
		perSecond := int64(float64(c.done) / time.Since(c.started).Seconds())
		fmt.Fprintf(c.w, "  %d%% (%s, %s/s)\n", 100*c.done/c.total, size(c.done), size(perSecond))
	}
}

// end leaves the cursor on a clean line, whether or not the download finished.
func (c *console) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bar != nil {
		_ = c.bar.Clear()
	}
	if c.active && c.done == c.total {
		fmt.Fprintf(c.w, "Downloaded %s in %.1f s\n", size(c.total), time.Since(c.started).Seconds())
	}
	c.bar = nil
	c.active = false
}

func size(bytes int64) string { return humanize.Bytes(uint64(bytes)) }
