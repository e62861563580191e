package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"
	"github.com/tidwall/gjson"

	"lathe/internal/testenv"
)

const controlKey = "trainer"

func serveControlled(t *testing.T, dir string, flags ...string) *process {
	return serve(t, dir, append([]string{"--enable-sleep-mode", "--api-key", controlKey}, flags...)...)
}

// open sends a request with the key. route is a method and a path. The caller closes the body.
func (p *process) open(t *testing.T, route string, body any) *http.Response {
	t.Helper()
	method, path, _ := strings.Cut(route, " ")
	text, err := json.Marshal(body)
	must(t, err)
	request, err := http.NewRequestWithContext(t.Context(), method, p.url+path, bytes.NewReader(text))
	must(t, err)
	request.Header.Set("Authorization", "Bearer "+controlKey)
	response, err := http.DefaultClient.Do(request)
	must(t, err)
	return response
}

// expect sends a request with the key. The reply must have a status, and contain some words.
func (p *process) expect(t *testing.T, route string, body any, status int, words string) gjson.Result {
	t.Helper()
	response := p.open(t, route, body)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != status || !strings.Contains(string(reply), words) {
		t.Fatalf("%s gave %d %s (%v), want %d with %s", route, response.StatusCode, reply, err, status, words)
	}
	return gjson.ParseBytes(reply)
}

func reloadCall(folder any) object {
	return object{"method": "reload_weights", "kwargs": object{"weights_path": folder}}
}

// nudgeWeights changes the last bit of every number after a folder's header, all of which must be BF16.
func nudgeWeights(t *testing.T, dir string) {
	path := filepath.Join(dir, "model.safetensors")
	file, err := os.ReadFile(path)
	must(t, err)
	for i := 8 + int(file[0]) + int(file[1])<<8 + int(file[2])<<16; i < len(file); i += 2 {
		file[i] ^= 1
	}
	must(t, os.WriteFile(path, file, 0o600))
}

func TestControlRoutesAreOffByDefaultAndNeedTheKey(t *testing.T) {
	dir := tinyModel(t, "llama")
	off := serve(t, dir, "--api-key", controlKey)
	expectStartRefused(t, []string{dir, "--enable-sleep-mode"}, "--api-key")
	t.Setenv("VLLM_SERVER_DEV_MODE", "1")
	keyless := serve(t, dir)
	keyless.expect(t, "POST /reset_prefix_cache", nil, http.StatusOK, "")
	keyless.expect(t, "POST /sleep", nil, http.StatusNotFound, "--api-key")
	on := serve(t, dir, "--api-key", "another")
	for _, route := range []string{"POST /pause", "POST /resume", "GET /is_paused", "POST /sleep", "POST /wake_up",
		"GET /is_sleeping", "POST /collective_rpc", "POST /reset_prefix_cache"} {
		off.expect(t, route, nil, http.StatusNotFound, "no route")
		on.expect(t, route, nil, http.StatusUnauthorized, "API key")
	}
}

func TestATrainersCallsHaveVLLMsForms(t *testing.T) {
	dir := tinyModel(t, "llama")
	p := serveControlled(t, dir, "--step-timeout", "2s")
	const complete = "POST /v1/completions"
	request := object{"prompt": strings.Repeat("to be or not ", 4), "seed": 1, "logprobs": 1, "ignore_eos": true}
	first := p.expect(t, complete, request, 200, "")

	for _, route := range []string{"/pause?mode=stop", "/pause?clear_cache=2", "/sleep?level=3", "/wake_up?tags=all"} {
		p.expect(t, "POST "+route, nil, 400, "must")
	}
	p.expect(t, "POST /collective_rpc", object{"method": "exec"}, 400, "reload_weights")
	p.expect(t, "POST /collective_rpc", reloadCall(7), 400, "path of a folder")
	p.expect(t, "POST /collective_rpc", reloadCall(t.TempDir()), 400, "old weights are kept")

	p.expect(t, "POST /pause?clear_cache=False", nil, 200, `{"status":"paused"}`)
	p.expect(t, "GET /is_paused", nil, 200, `{"is_paused":true}`)
	p.expect(t, complete, request, 503, "/resume")
	p.expect(t, "POST /resume", nil, 200, `{"status":"resumed"}`)
	p.expect(t, complete, request, 200, `"cached_tokens":51`)
	p.expect(t, "POST /reset_prefix_cache", nil, 200, `{"success":true}`)
	p.expect(t, complete, request, 200, `"cached_tokens":0`)

	p.expect(t, "POST /sleep?level=2", nil, 200, `{"level":2,"status":"sleeping"}`)
	p.expect(t, "GET /health", nil, 200, "")
	p.expect(t, "GET /metrics", nil, 200, `sleep_state="discard_all"} 1`)
	p.expect(t, complete, request, 503, "/wake_up")
	p.expect(t, "POST /resume", nil, 409, "/wake_up")
	nudgeWeights(t, dir)
	p.expect(t, "POST /wake_up?tags=weights", nil, 200, `{"status":"sleeping","tags":["weights"]}`)
	p.expect(t, "GET /v1/models", nil, 200, first.Get("system_fingerprint").Raw)
	fingerprint := p.expect(t, "POST /collective_rpc", reloadCall(dir), 200, "").Get("system_fingerprint").Raw
	p.expect(t, "GET /v1/models", nil, 200, fingerprint)
	p.expect(t, "GET /is_sleeping", nil, 200, `{"is_sleeping":true}`)
	p.expect(t, "POST /wake_up?tags=kv_cache", nil, 200, `"awake"`)

	_, fresh := serve(t, dir).complete(t, request)
	got := p.expect(t, complete, request, 200, fingerprint)
	if fresh.Get("system_fingerprint").Raw != fingerprint || got.Get("choices").Raw != fresh.Get("choices").Raw ||
		got.Get("choices").Raw == first.Get("choices").Raw {
		t.Errorf("got  %s\nwant %s", got, fresh)
	}
	p.stop(t)
	if log := p.laterLog(); !strings.Contains(log, "has no config.json") {
		t.Errorf("the log does not say why a folder was refused: %s", log)
	}
}

func TestAPauseEndsOpenRepliesInEachDialectsWay(t *testing.T) {
	p := serveControlled(t, tinyModel(t, "llama"), "--hf-overrides", `{"max_position_embeddings": 65536}`,
		"--chat-template", "{{ messages[0].content }}", "--max-num-seqs", "1", "--shutdown-timeout", "1m")
	messages := []object{{"role": "user", "content": "hello"}}
	start := func(path string) (rest func() string) {
		request := object{"model": p.model, "messages": messages, "stream": true, "max_tokens": 60000,
			"ignore_eos": true}
		response := p.open(t, "POST "+path, request) //nolint:bodyclose // rest closes it
		return func() string {
			defer response.Body.Close()
			text, _ := io.ReadAll(response.Body)
			return string(text)
		}
	}
	endings := map[string]string{"/v1/chat/completions": `"finish_reason":"abort"`, "/v1/messages": "aborted"}
	for path, words := range endings {
		rest := start(path)
		p.expect(t, "POST /pause", nil, 200, "")
		if text := rest(); !strings.Contains(text, words) {
			t.Errorf("%s ended with %s", path, text[max(0, len(text)-400):])
		}
		p.expect(t, "POST /resume", nil, 200, "")
	}

	// A shutdown does not wait for a frozen reply.
	rest := start("/v1/chat/completions")
	p.expect(t, "POST /sleep?mode=keep", nil, 200, "")
	began := time.Now()
	must(t, p.Process.Signal(syscall.SIGTERM))
	if !strings.Contains(rest(), `"abort"`) || time.Since(began) > 30*time.Second {
		t.Error("the frozen reply was not aborted")
	}
	p.laterLog()
	must(t, p.Wait())
}

func TestAStructuredReplyIsTheSameAcrossSleep(t *testing.T) {
	p := serveControlled(t, tinyModel(t, "gemma4"))
	request := object{"prompt": "hello", "seed": 3, "max_tokens": 450, "n": 2, "logprobs": 1, "echo": true,
		"structured_outputs": object{"regex": "([a-f][0-9]){220}"}}
	want := p.expect(t, "POST /v1/completions", request, 200, "").Get("choices").Raw
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.expect(t, "POST /v1/completions", request, 200, want)
	}()
	for range 4 {
		time.Sleep(10 * time.Millisecond)
		p.expect(t, "POST /sleep?mode=keep", nil, 200, "")
		p.expect(t, "POST /wake_up", nil, 200, "")
	}
	<-done
}

func TestImagesAreEncodedAgainAfterAReload(t *testing.T) {
	dir, conversation := visionModel(t, "qwen3_5")
	p := serveControlled(t, dir)
	request := object{"model": dir, "messages": json.RawMessage(conversation.Get("messages").Raw), "seed": 1,
		"max_tokens": 2, "logprobs": true}
	p.expect(t, "POST /v1/chat/completions", request, 200, "")
	encoded := p.metric(t, "lathe_images_encoded_total")
	nudgeWeights(t, dir)
	p.expect(t, "POST /collective_rpc", object{"method": "reload_weights"}, 200, "")
	p.expect(t, "POST /v1/chat/completions", request, 200, serve(t, dir).chatOK(t, request).Get("choices").Raw)
	if now := p.metric(t, "lathe_images_encoded_total"); encoded == 0 || now != 2*encoded {
		t.Errorf("%d images were encoded before the reload, and %d in all", encoded, now)
	}
}

func TestASubscriberLearnsThatTheCacheWasCleared(t *testing.T) {
	subscriber := testenv.Python(t, "tools/cache_events.py")
	out, err := subscriber.StdoutPipe()
	must(t, err)
	must(t, subscriber.Start())
	t.Cleanup(func() { _ = subscriber.Wait() })
	lines, types := bufio.NewScanner(out), make(chan string, 10000)
	lines.Scan()
	p := serveControlled(t, tinyModel(t, "llama"), "--kv-events-config",
		fmt.Sprintf(`{"enable_kv_cache_events": true, "endpoint": %q, "topic": "kv@"}`, lines.Text()))
	go func() {
		for lines.Scan() {
			types <- gjson.Get(lines.Text(), "type").Str
		}
	}()
	request := object{"prompt": rand.Text(), "max_tokens": 1}
	var seen string
	await(t, "the same page is stored again after a reload", func() bool {
		p.expect(t, "POST /v1/completions", request, 200, "")
		p.expect(t, "POST /collective_rpc", reloadCall(nil), 200, "")
		for len(types) > 0 {
			seen += <-types + " "
		}
		return strings.Contains(seen, "BlockStored AllBlocksCleared BlockStored")
	})
}

func TestSleepGivesTheCPUsMemoryBack(t *testing.T) {
	const weightBytes = 2 * 2 * 3 * 32 * 300_000 // two layers of three BF16 matrices
	p := serveControlled(t, tinyModel(t, "llama"), "--load-format", "dummy",
		"--hf-overrides", `{"intermediate_size": 300000}`, "--max-num-batched-tokens", "4")
	resident := func() int {
		memory, err := (&ps.Process{Pid: int32(p.Process.Pid)}).MemoryInfo()
		must(t, err)
		return int(memory.RSS)
	}
	for range 2 {
		awake := resident()
		p.expect(t, "POST /sleep", nil, 200, "")
		if asleep := resident(); awake-asleep < weightBytes*9/10 || asleep > weightBytes {
			t.Errorf("%d bytes are resident awake, and %d asleep", awake, asleep)
		}
		p.expect(t, "POST /wake_up", nil, 200, `{"status":"awake","tags":null}`)
	}
}

func TestOnlyTheFlagDemandsRoomForACopy(t *testing.T) {
	dir := tinyModel(t, "llama")
	t.Setenv("TMPDIR", filepath.Join(dir, "missing"))
	expectStartRefused(t, []string{dir, "--enable-sleep-mode", "--api-key", controlKey, "--log-level", "error"},
		"TMPDIR")
	t.Setenv("VLLM_SERVER_DEV_MODE", "1")
	p := serve(t, dir, "--api-key", controlKey)
	p.expect(t, "POST /reset_prefix_cache", nil, http.StatusOK, "")
	p.expect(t, "POST /sleep", nil, http.StatusNotFound, "--enable-sleep-mode")
}
