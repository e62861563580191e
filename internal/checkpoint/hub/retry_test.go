package hub_test

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"lathe/internal/checkpoint/hub"
)

func TestOnlyA429WithNoRequestsLeftWaitsForTheWindow(t *testing.T) {
	for name, c := range map[string]struct {
		status          int
		rateLimit, says string
		wait            time.Duration
	}{
		"503 with requests left": {503, `"api";r=489;t=189`, "Retrying in 1ms", 0},
		"503 with none left":     {503, `"api";r=0;t=189`, "Retrying in 1ms", 0},
		"429 with requests left": {429, `"api";r=480;t=189`, "Retrying in 1ms", 0},
		"429 with none left":     {429, `"api";r=0;t=1`, "Waiting 2s for the rate limit to reset", 2 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			m := newHub(t, tinyModel())
			var refused atomic.Bool
			m.setIntercept(func(w http.ResponseWriter, _ *http.Request) bool {
				return !refused.Swap(true) && refuse(w, c.status, "RateLimit", c.rateLimit)
			})
			start := time.Now()
			out := m.wantModel(defaults, tinyModel())
			if !strings.Contains(out, c.says) || time.Since(start) < c.wait {
				t.Errorf("took %v and printed %q", time.Since(start), out)
			}
		})
	}
}

// An impatientUser interrupts the download at its first message.
type impatientUser struct {
	strings.Builder
	interrupt func()
}

func (u *impatientUser) Write(p []byte) (int, error) {
	u.interrupt()
	return u.Builder.Write(p)
}

func TestAWindowOfMinutesIsAnnouncedAndCanBeInterrupted(t *testing.T) {
	m := newHub(t, tinyModel())
	m.setIntercept(func(w http.ResponseWriter, _ *http.Request) bool {
		return refuse(w, 429, "RateLimit", `"api";r=0;t=240`)
	})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	user := &impatientUser{interrupt: cancel}
	_, err := hub.Resolve(ctx, model, hub.Options{Progress: user})
	wantError(t, err, "was stopped")
	if !strings.Contains(user.String(), "Waiting 4m1s") {
		t.Errorf("printed %q", user)
	}
}
