package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"
)

// A batch is a file of requests, and the command line that runs it.
type batch struct {
	input, output string
	lines         []string
	args          []string
}

func newBatch(t testing.TB, model string, lines []string, flags ...string) *batch {
	dir := t.TempDir()
	b := &batch{input: filepath.Join(dir, "in.jsonl"), output: filepath.Join(dir, "out.jsonl"), lines: lines}
	must(t, os.WriteFile(b.input, []byte(strings.Join(lines, "\n")), 0o600))
	b.args = append([]string{"run-batch", "-i", b.input, "-o", b.output, "--model", model}, flags...)
	return b
}

func batchLine(t testing.TB, n int, url string, body object) string {
	text, err := json.Marshal(object{"custom_id": fmt.Sprint("id", n), "method": "POST", "url": url, "body": body})
	must(t, err)
	return string(text)
}

func seededLines(t *testing.T, count, tokens int) (lines []string) {
	for n := range count {
		lines = append(lines, batchLine(t, n, "/v1/completions", object{"seed": n, "ignore_eos": true,
			"prompt": fmt.Sprint(n, " is the number of this very prompt"), "max_tokens": 1 + n%tokens}))
	}
	return lines
}

// run returns the log of a run that must succeed.
func (b *batch) run(t testing.TB, flags ...string) string {
	t.Helper()
	log, err := exec.Command(binary, append(b.args, flags...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, log)
	}
	return string(log)
}

func (b *batch) written() string {
	text, _ := os.ReadFile(b.output) // it may not exist yet
	return string(text)
}

// incidental matches the parts of a reply that depend on when it ran.
var incidental = regexp.MustCompile(
	`"(id|request_id|\w*created\w*|completed_at|cached_tokens|cache_\w+_tokens|input_tokens)":("[^"]*"|\d+)`)

func essence(text string) string { return incidental.ReplaceAllString(strings.TrimSpace(text), "") }

// postLine sends a line's request to a server.
func (p *process) postLine(line string) (status int, body string, _ error) {
	response, err := http.Post(p.url+gjson.Get(line, "url").Str, "application/json",
		strings.NewReader(gjson.Get(line, "body").Raw))
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

func TestABatchsRepliesAreTheServers(t *testing.T) {
	model := tinyModel(t, "llama")
	flags := []string{"--served-model-name", "m", "--chat-template", "{{ messages[0].content }}", "-tp", "2"}
	messages := []object{{"role": "user", "content": "hello"}}
	var lines []string
	add := func(url string, body object) { lines = append(lines, batchLine(t, len(lines), url, body)) }
	add("/v1/chat/completions", object{"model": "m", "messages": messages, "max_tokens": 9, "seed": 1, "n": 2,
		"logprobs": true})
	add("/v1/completions", object{"prompt": []string{"a", "b"}, "max_tokens": 9, "seed": 2, "logprobs": 3})
	add("/v1/responses", object{"input": "hello", "max_output_tokens": 16, "seed": 3})
	add("/v1/messages", object{"model": "m", "messages": messages, "max_tokens": 9, "seed": 4})
	good := len(lines)
	add("/v1/completions", object{"model": "another", "prompt": "a"})
	add("/v1/completions", object{"prompt": strings.Repeat("long ", 1e4)})
	add("/v1/messages", object{"model": "m"})

	b := newBatch(t, model, lines, flags...)
	if log := b.run(t, "--api-key", "k"); !strings.Contains(log, "requests=7 failed=3") ||
		!strings.Contains(log, "ignored flags=--api-key") || strings.Contains(log, "route=") {
		t.Errorf("the log is %s", log)
	}
	p := serve(t, model, flags...)
	results := slices.Collect(strings.Lines(b.written()))
	for n, line := range lines {
		status, want, err := p.postLine(line)
		must(t, err)
		result := gjson.Parse(results[n])
		got := result.Get("response.body")
		if n >= good {
			got = result.Get("error")
		}
		if result.Get("response.status_code").Int() != int64(status) || (status == http.StatusOK) != (n < good) ||
			essence(got.Raw) != essence(want) {
			t.Errorf("the batch gave %s and the server %s", result, want)
		}
	}

	before := b.written()
	log, err := exec.Command(binary, append(b.args, "--dtype", "float32")...).CombinedOutput()
	if err == nil || !bytes.Contains(log, []byte("another system_fingerprint")) || b.written() != before {
		t.Errorf("another fingerprint gave %v: %s", err, log)
	}
}

func TestABatchResumesAfterKillsAndAFullDisk(t *testing.T) {
	model, lines := tinyModel(t, "llama"), seededLines(t, 120, 40)
	whole := newBatch(t, model, lines)
	whole.run(t)

	b := newBatch(t, model, lines, "--max-inflight", "4")
	var saved []string
	save := func() {
		text := b.written()
		saved = slices.AppendSeq(saved, strings.Lines(text[:strings.LastIndex(text, "\n")+1]))
	}
	if runtime.GOOS == "linux" {
		// A limit on the size of files fails writes as a full disk does. The unit is 512 bytes.
		limited := append([]string{"-c", `ulimit -f 56 && exec "$@"`, "sh", binary}, b.args...)
		log, err := exec.Command("sh", limited...).CombinedOutput()
		if err == nil || !bytes.Contains(log, []byte("too large")) || !bytes.Contains(log, []byte("resumes")) ||
			!strings.HasSuffix(b.written(), "}\n") {
			t.Fatalf("a full disk gave %v: %s", err, log)
		}
		save()
	}
	random := rand.New(rand.NewPCG(1, 2))
	for _, signal := range []os.Signal{os.Kill, os.Interrupt, os.Kill, os.Kill} {
		goal := min(strings.Count(b.written(), "\n")+random.IntN(8), len(lines))
		command := exec.Command(binary, b.args...)
		must(t, command.Start())
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline) &&
			strings.Count(b.written(), "\n") < goal; {
			time.Sleep(time.Millisecond)
		}
		_ = command.Process.Signal(signal) // on a fast machine, the run may have ended
		_ = command.Wait()
		save()
	}
	b.run(t)
	final := b.written()
	if essence(final) != essence(whole.written()) {
		t.Errorf("the resumed run wrote\n%s\nand the whole run\n%s", final, whole.written())
	}
	for _, line := range saved { // a reply that was computed again would have new ids
		if !strings.Contains(final, line) {
			t.Fatalf("the line %s was lost", line)
		}
	}
}

func TestABatchReadsAndWritesPipes(t *testing.T) {
	command := exec.Command(binary, "run-batch", tinyModel(t, "llama"), "-i", "-", "-o", "-",
		"--output_tmp_dir", t.TempDir())
	command.Stdin = strings.NewReader(strings.Join(seededLines(t, 3, 2), "\n"))
	out, err := command.Output()
	if ids := gjson.Get(string(out), "..#.custom_id").Raw; err != nil || ids != `["id0","id1","id2"]` {
		t.Errorf("got %v and %s", err, out)
	}
}

func TestABatchServesOnlyItsMetrics(t *testing.T) {
	model := tinyModel(t, "llama")
	b := newBatch(t, model, seededLines(t, 5000, 100), "--enable-metrics", "--port", "0", "--max-inflight", "1")
	p := startServer(t, model, exec.Command(binary, b.args...))
	await(t, "a request is done", func() bool { return b.written() != "" })
	status, _, err := p.postLine(b.lines[0])
	must(t, err)
	if p.metric(t, "vllm:generation_tokens_total") == 0 || status != http.StatusNotFound {
		t.Errorf("a completion got status %d, and the metrics are %s", status, p.get(t, "/metrics"))
	}
	must(t, p.Process.Signal(os.Interrupt))
	if log, err := p.laterLog(), p.Wait(); err == nil || !strings.Contains(log, "the same command resumes") {
		t.Errorf("an interrupt gave %v: %s", err, log)
	}
}

func TestABatchsMistakesAreReportedBeforeTheModelLoads(t *testing.T) {
	b := newBatch(t, "", seededLines(t, 1, 1))
	for args, words := range map[string]string{
		"-i " + b.input:                           "--output-file",
		"-i missing.jsonl -o " + b.output:         "missing.jsonl",
		"-i " + b.input + " -o " + b.input:        "the same file",
		"-i " + b.input + " -o " + b.output + "/": "--output-file",
		"-i a -o b --enable-lora":                 "--enable-lora",
	} {
		log, err := exec.Command(binary, strings.Fields("run-batch --model ./no-model "+args)...).CombinedOutput()
		if err == nil || !bytes.Contains(log, []byte(words)) || bytes.Count(log, []byte("\n")) != 1 {
			t.Errorf("%s gave %v: %s", args, err, log)
		}
	}
}
