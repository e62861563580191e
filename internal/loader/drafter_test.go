package loader

import (
	"os"
	"testing"

	"lathe/internal/control"
	"lathe/internal/loader/sizing"
)

func TestADraftModelChangesNoFingerprintAndOutlastsItsFolder(t *testing.T) {
	c := controllable(trainedCopy(t, "qwen3", 0))
	plain, _ := startModel(t, c)
	request := numberedRequest(0, 20)
	want := generate(t, plain, request)

	drafter := trainedCopy(t, "qwen3", 0)
	c.Sizing.Speculation = sizing.Speculation{Method: "auto", Model: drafter, Depth: 3}
	m, _ := startModel(t, c)
	if got, want := m.Identity().Fingerprint, plain.Identity().Fingerprint; got != want {
		t.Errorf("the fingerprint is %s with a draft model, and %s without", got, want)
	}
	mustSucceed(t, m.Control.Sleep(t.Context(), 1, control.Abort))
	mustSucceed(t, os.RemoveAll(drafter))
	_, err := m.Control.Wake(t.Context(), control.AllTags)
	mustSucceed(t, err)
	expectSame(t, "after sleep", generate(t, m, request), want)
	if m.Engine.Stats().Drafts.Accepted == 0 {
		t.Error("no draft was accepted")
	}
}
