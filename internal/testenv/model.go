package testenv

import (
	"testing"

	"lathe/internal/checkpoint/hub"
)

// Model returns the folder of a Hub model, which it downloads into the standard cache if need be.
func Model(t testing.TB, name string) string {
	t.Helper()
	dir, err := hub.Resolve(t.Context(), name, hub.Options{})
	Need(t, "the model "+name, err)
	return dir
}
