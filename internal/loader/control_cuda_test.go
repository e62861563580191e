package loader

import (
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/control"
	"lathe/internal/testenv"
)

// holdMemory takes all but some bytes of a GPU's free memory, as a trainer might.
func holdMemory(t *testing.T, gpu, leave int) (release func()) {
	device, err := driver.Open(gpu)
	mustSucceed(t, err)
	free, _, err := device.Memory()
	mustSucceed(t, err)
	s := device.NewStream()
	s.Alloc(free - leave)
	mustSucceed(t, s.Err())
	return func() {
		s.Close()
		device.Close()
	}
}

func TestSleepFreesAGPUAndAWakeWithoutRoomCanBeRetried(t *testing.T) {
	t.Run("one GPU", func(t *testing.T) { sleepOnGPUs(t, "qwen3", 1) })
	if testenv.Long() {
		t.Run("two ranks", func(t *testing.T) { sleepOnGPUs(t, "llama", 2) })
		t.Run("a tower", func(t *testing.T) { sleepOnGPUs(t, "qwen3_5-images", 1) })
		t.Run("an MTP head", func(t *testing.T) { sleepOnGPUs(t, "qwen3_5", 1) })
	}
}

func sleepOnGPUs(t *testing.T, name string, ranks int) {
	count := cudatest.Counter(t)
	cudatest.EmulateQuickly(t)
	t.Setenv("EMULATOR_GPUS", "2")
	t.Setenv("EMULATOR_MEGABYTES", "500")
	c, next, ctx := controllable(trainedCopy(t, name, 0)), trainedCopy(t, name, 7), t.Context()
	c.Device = "cuda"
	c.FastKernels.Disabled = true
	c.Sizing.Layout.Ranks = ranks
	c.Sizing.MaxSeqs = 2
	if name == "qwen3" {
		c.Sizing.CacheDType = arith.F32 // which has the fewest kernels to compile and to tune
		c.Sizing.Speculation.Method = "none"
	}
	request := numberedRequest(0, 3)
	request.Prompt = request.Prompt[:18]
	wantNext := fromFreshStart(t, c, next, request)[0]
	m, _ := startModel(t, c)
	want := generate(t, m, request)
	awake := int(count("device bytes"))

	mustSucceed(t, m.Control.Sleep(ctx, 1, control.Abort))
	asleep := int(count("device bytes"))
	t.Logf("device bytes: %d awake, %d asleep; pinned bytes asleep: %d", awake, asleep, count("pinned bytes"))
	if awake-asleep < c.Sizing.CacheBytes || count("pinned bytes") > 0 {
		t.Errorf("sleep has not freed the memory")
	}

	// The first shortage is found beforehand, and the second only by an allocation.
	for leave, words := range map[int]string{1 << 10: "one has only", awake - asleep - 4096: "memory ran out"} {
		release := holdMemory(t, ranks-1, leave)
		_, err := m.Control.Wake(ctx, control.AllTags)
		release()
		if err == nil || !strings.Contains(err.Error(), words) || !m.Control.State().Asleep() {
			t.Fatalf("got the error %v, want one with %q", err, words)
		}
	}
	_, err := m.Control.Wake(ctx, control.AllTags)
	mustSucceed(t, err)
	expectSame(t, "after sleep", generate(t, m, request), want)
	if testenv.Long() {
		expectFailedReload(t, m, next, 1, "the old weights are back")
		expectSame(t, "after a failed load", generate(t, m, request), want)
	}
	if now := int(count("device bytes")); now != awake {
		t.Errorf("the failed loads have left %d bytes", now-awake)
	}

	defer holdMemory(t, 0, 4096)() // so that two copies of the weights could not fit
	mustSucceed(t, m.Control.Reload(ctx, next))
	expectSame(t, "after the reload", generate(t, m, request), wantNext)
}
