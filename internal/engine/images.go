package engine

import (
	"time"

	"lathe/internal/lru"
	"lathe/internal/sched"
)

// images is the vision encoder with its encoder cache. This file decides which image the encoder works on, and gives
// the embeddings to the sequences that wait for them.
type images struct {
	*encoder
	cache *lru.Cache[imageKey, []float32]
}

// An imageKey identifies an image in the encoder cache. It includes the request's cache salt, because a fast reply
// would otherwise reveal that another user had sent the same image.
type imageKey struct {
	salt   string
	digest [32]byte
}

const (
	// usualEncoderTime is how long the tower may run between two steps.
	usualEncoderTime = 50 * time.Millisecond
	// An image gives way to another request's image that has a better priority, or that needs overtakeFactor times less
	// work. It then starts again from the beginning, so a request's images give way at most maxImageDelays times.
	overtakeFactor = 8
	maxImageDelays = 3
)

func newImages(v Vision) *images {
	return &images{encoder: newEncoder(v), cache: lru.New[imageKey, []float32](v.CacheBytes)}
}

func keyOf(q *sched.Seq, image int) imageKey {
	return imageKey{salt: q.Salt, digest: q.Images[image].Digest}
}

// encoderTime returns how long the tower may run after a step. That is usualEncoderTime, or the step latency goal if
// the goal is shorter. The tower always gets as long as the step took, so slow steps cannot starve it.
func (e *Engine) encoderTime(stepTime time.Duration) time.Duration {
	limit := usualEncoderTime
	if goal := e.config.StepLatencyGoal; goal != 0 {
		limit = min(limit, goal)
	}
	return max(limit, stepTime)
}

// encodeImages supplies the embeddings that the scheduler wants from the encoder cache, and then encodes one image for
// about the given time. It reports whether it did anything.
func (e *Engine) encodeImages(limit time.Duration) (bool, error) {
	if e.images == nil {
		return false, nil
	}
	supplied := e.supplyCachedImages()
	e.chooseImage()
	if e.images.job == nil || !e.images.job.pollReady() {
		return supplied, nil
	}

	e.sched.Interrupted()
	deadline := time.Now().Add(limit)
	for timeLeft := limit; timeLeft > 0; timeLeft = time.Until(deadline) {
		finished, err := e.images.runSlice(timeLeft)
		if err != nil {
			return false, err
		}
		if finished {
			e.finishImage()
			break
		}
	}
	return true, nil
}

func (e *Engine) supplyCachedImages() (supplied bool) {
	for q, i := range e.sched.WantedImages {
		if embeddings, ok := e.images.cache.Get(keyOf(q, i)); ok {
			q.Images[i].Embeddings = embeddings
			supplied = true
			e.mu.Lock()
			e.stats.ImageHits++
			e.mu.Unlock()
		}
	}
	return supplied
}

// A wantedImage is an image that a request is waiting for. The zero value means no image.
type wantedImage struct {
	*stream
	index     int // in the request's images
	flopsLeft float64
}

func (w wantedImage) key() imageKey { return keyOf(w.seq, w.index) }

// chooseImage points the encoder at the image that is due, unless a rival overtakes that image.
func (e *Engine) chooseImage() {
	chosen, rival := e.surveyImages()
	if chosen.stream == nil {
		e.images.dropJob()
		return
	}
	if rival.overtakes(chosen) {
		chosen.imageDelays++
		chosen = rival
	}
	if key := chosen.key(); !e.images.isEncoding(key) {
		e.images.startJob(chosen.images[chosen.index], key, e.wake)
	}
}

// surveyImages returns two of the wanted images, or zero values if none is wanted. due is the image that is being
// encoded if that is still wanted, and otherwise the most urgent image. rival starts as the most urgent image, and is
// replaced by any later image of another request that needs less work and has no worse a priority.
func (e *Engine) surveyImages() (due, rival wantedImage) {
	dueIsEncoding := false
	for q, i := range e.sched.WantedImages {
		s := e.streams[q]
		w := wantedImage{stream: s, index: i, flopsLeft: e.images.imageFlops(s.images[i])}
		encoding := e.images.isEncoding(w.key())
		if encoding {
			w.flopsLeft = e.images.job.flopsLeft
		}
		if due.stream == nil || encoding && !dueIsEncoding {
			due = w
			dueIsEncoding = encoding
		}
		if rival.stream == nil || w.isBetterRivalThan(rival) {
			rival = w
		}
	}
	return due, rival
}

func (w wantedImage) isBetterRivalThan(rival wantedImage) bool {
	return w.stream != rival.stream && w.seq.Priority <= rival.seq.Priority && w.flopsLeft < rival.flopsLeft
}

func (w wantedImage) overtakes(due wantedImage) bool {
	if w.stream == due.stream || due.imageDelays >= maxImageDelays {
		return false
	}
	return w.seq.Priority < due.seq.Priority || overtakeFactor*w.flopsLeft < due.flopsLeft
}

// finishImage hands out the embeddings of the finished job, and caches them.
func (e *Engine) finishImage() {
	job := e.images.job
	// The waiting sequences get the embeddings directly, because the cache may have no room for them.
	for q, i := range e.sched.WantedImages {
		if keyOf(q, i) == job.key {
			q.Images[i].Embeddings = job.embeddings
		}
	}
	e.images.cache.Add(job.key, job.embeddings, 4*len(job.embeddings))
	e.images.dropJob()

	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Encoded++
}
