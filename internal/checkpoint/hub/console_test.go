package hub

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestALongDownloadShowsALineEveryFewSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		c := &console{w: &out}
		c.begin("acme/huge", 700e9, 700e9)
		for range 11 {
			time.Sleep(time.Second)
			c.advance(100e6)
		}
		c.end()
		const want = "Downloading acme/huge: 700 GB\n  0% (500 MB, 100 MB/s)\n  0% (1.0 GB, 100 MB/s)\n"
		if out.String() != want {
			t.Errorf("got %q", out.String())
		}
	})
}
