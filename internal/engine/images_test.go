package engine_test

import (
	"context"
	"errors"
	"iter"
	"testing"
	"testing/synctest"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
)

// A strip is an image that is one token high. Strips with different ids have different digests.
type strip struct{ id, tokens int }

func (s strip) Digest() [32]byte          { return [32]byte{byte(s.id), byte(s.tokens)} }
func (s strip) Grid() (rows, columns int) { return 1, s.tokens }

func (strip) Open(context.Context) (func([]float32, int), error) {
	return func([]float32, int) {}, nil
}

// A slowTower takes 10 ms for each row of its five segments: 34 s for an image of 200 tokens.
type slowTower struct{ backend.Encoder }

func (slowTower) Encode(s *graph.Slice) error {
	time.Sleep(time.Duration(s.Rows) * 10 * time.Millisecond)
	return nil
}

func startWithVision(t *testing.T) *engine.Engine {
	executor, c := compile(t, 8, 1)
	c.StepLatencyGoal = time.Minute
	c.StepTimeout = 8 * time.Second
	c.Vision = &engine.Vision{
		Encoder:    slowTower{},
		Program:    conformance.TowerCase{Heads: 1, Dim: 4, MLP: shape.Hidden}.Program(),
		Limits:     backend.TowerLimits(64, 1000, 0),
		CacheBytes: 10 * 4 * shape.Hidden, // the embeddings of 10 tokens
	}
	return enginetest.Start(t, executor, c)
}

func imageRequest(image strip, priority int) engine.Request {
	return engine.Request{
		Prompt:    make([]int32, 1+image.tokens),
		Images:    []engine.PromptImage{{At: 1, Image: image}},
		MaxTokens: 1,
		Priority:  priority,
	}
}

func timeRequest(t *testing.T, e *engine.Engine, r engine.Request) time.Duration {
	began := time.Now()
	enginetest.Generate(t, e, r)
	return time.Since(began)
}

func TestALargeImageBarelyDelaysOtherRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := startWithVision(t)
		large, err := e.Submit(t.Context(), imageRequest(strip{0, 200}, 0))
		if err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)
		for name, c := range map[string]struct {
			request engine.Request
			limit   time.Duration
		}{
			"text":            {engine.Request{Prompt: []int32{1}, MaxTokens: 3}, 3 * time.Second},
			"a small image":   {imageRequest(strip{1, 2}, 0), 3 * time.Second},
			"an urgent image": {imageRequest(strip{2, 60}, -1), 12 * time.Second},
		} {
			if took := timeRequest(t, e, c.request); took > c.limit {
				t.Errorf("%s took %v, want at most %v", name, took, c.limit)
			}
		}

		// The large image stops giving way after a few times, and a small image then has to wait for it.
		for n := 3; timeRequest(t, e, imageRequest(strip{n, 1}, 0)) < 20*time.Second; n++ {
			if n == 9 {
				t.Fatal("the large image starves")
			}
		}
		next, stop := iter.Pull2(large)
		defer stop()
		if u, err, _ := next(); err != nil || u.Finish != engine.FinishLength {
			t.Errorf("the large image's request gave %v and %v", u, err)
		}

		// The images that were too large for the encoder cache must not have evicted the small image.
		before := e.Stats()
		again := imageRequest(strip{1, 2}, 0)
		again.Prompt[0] = 7 // so that the prefix cache does not cover the image
		enginetest.Generate(t, e, again)
		if after := e.Stats(); after.Encoded != before.Encoded || after.ImageHits != before.ImageHits+1 {
			t.Error("a small image was encoded again")
		}
	})
}

func TestImagesMustFitTheirPromptAndTheTower(t *testing.T) {
	overlapping := imageRequest(strip{0, 5}, 0)
	overlapping.Images = append(overlapping.Images, engine.PromptImage{At: 5, Image: strip{1, 1}})
	outside := imageRequest(strip{0, 5}, 0)
	outside.Prompt = outside.Prompt[:5]
	e := startWithVision(t)
	for name, r := range map[string]engine.Request{
		"overlapping images":       overlapping,
		"an image past the prompt": outside,
		"an empty image":           imageRequest(strip{0, 0}, 0),
		"an oversized image":       imageRequest(strip{0, 300}, 0),
	} {
		if _, err := e.Submit(t.Context(), r); !errors.Is(err, engine.ErrInvalid) {
			t.Errorf("%s gave %v", name, err)
		}
	}
	if _, err := start(t).Submit(t.Context(), imageRequest(strip{0, 1}, 0)); !errors.Is(err, engine.ErrInvalid) {
		t.Errorf("a text model gave %v", err)
	}
}
