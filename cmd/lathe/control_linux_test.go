package main

import (
	"os"
	"strings"
	"testing"

	ps "github.com/shirou/gopsutil/v4/process"
	"golang.org/x/sys/unix"
)

// limit lowers one of a server's resource limits, until lift is called.
func (p *process) limit(t *testing.T, resource int, bytes uint64) (lift func()) {
	var before unix.Rlimit
	must(t, unix.Prlimit(p.Process.Pid, resource, nil, &before))
	must(t, unix.Prlimit(p.Process.Pid, resource, &unix.Rlimit{Cur: bytes, Max: before.Max}, nil))
	return func() { must(t, unix.Prlimit(p.Process.Pid, resource, &before, nil)) }
}

func TestAWakeWithoutMemoryOnTheCPUCanBeRetried(t *testing.T) {
	// The weights take 220 MiB.
	p := serveControlled(t, tinyModel(t, "llama"), "--load-format", "dummy", "--kv-cache-memory-bytes", "8M",
		"--hf-overrides", `{"intermediate_size": 600000}`, "--max-num-batched-tokens", "4")
	p.expect(t, "POST /sleep", nil, 200, "")
	mapped, err := (&ps.Process{Pid: int32(p.Process.Pid)}).MemoryInfoEx()
	must(t, err)
	lift := p.limit(t, unix.RLIMIT_DATA, mapped.Data+128<<20)
	p.expect(t, "POST /wake_up", nil, 503, "MiB is free")
	p.expect(t, "GET /is_sleeping", nil, 200, "true")
	lift()
	p.expect(t, "POST /wake_up", nil, 200, `"awake"`)
	p.expect(t, "POST /v1/completions", object{"prompt": "a", "max_tokens": 1}, 200, "")
}

func TestAReloadWithoutRoomForItsCopyChangesNothing(t *testing.T) {
	dir, temporary := tinyModel(t, "llama"), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	p := serveControlled(t, dir)
	request := object{"prompt": "hello", "seed": 1, "logprobs": 1}
	before := p.expect(t, "POST /v1/completions", request, 200, "").Get("choices").Raw
	nudgeWeights(t, dir)

	lift := p.limit(t, unix.RLIMIT_FSIZE, 4096)
	p.expect(t, "POST /collective_rpc", reloadCall(dir), 503, "TMPDIR")
	p.expect(t, "POST /v1/completions", request, 200, before)
	open, err := (&ps.Process{Pid: int32(p.Process.Pid)}).OpenFiles()
	must(t, err)
	copies := 0
	for _, file := range open {
		if strings.HasPrefix(file.Path, temporary) {
			copies++
		}
	}
	if named, _ := os.ReadDir(temporary); copies != 1 || len(named) > 0 {
		t.Errorf("the open files are %v, and TMPDIR has %v", open, named)
	}
	lift()
	p.expect(t, "POST /collective_rpc", reloadCall(dir), 200, "")
}
