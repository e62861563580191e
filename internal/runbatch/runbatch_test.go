package runbatch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"

	"lathe/internal/testenv"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requestLine(id, prompt string) string {
	return fmt.Sprintf(`{"custom_id":%q,"method":"POST","url":"/v1/completions","body":{"prompt":%q}}`, id, prompt)
}

func numbered(count int) (lines []string) {
	for n := range count {
		lines = append(lines, requestLine(fmt.Sprint("id", n), fmt.Sprintf("%d is the number of this very prompt", n)))
	}
	return lines
}

// A fixture is a folder with an input, and a server that echoes prompts.
type fixture struct {
	t *testing.T
	Config
	fingerprint string
	inflight    int
	// before may answer a request in place of the echo.
	before func(w http.ResponseWriter, prompt string) (answered bool)
	sick   atomic.Bool

	mu      sync.Mutex
	prompts []string // as they arrived
}

func newFixture(t *testing.T, lines ...string) *fixture {
	dir := t.TempDir()
	f := &fixture{t: t, fingerprint: "fp_a", inflight: 8, Config: Config{Input: filepath.Join(dir, "in.jsonl"),
		Output: filepath.Join(dir, "out.jsonl"), Log: slog.New(slog.DiscardHandler)}}
	f.write(f.Input, strings.Join(lines, "\n")+"\n")
	return f
}

func (f *fixture) write(path, text string) { must(f.t, os.WriteFile(path, []byte(text), 0o600)) }

func (f *fixture) output() string {
	text, err := os.ReadFile(f.Output)
	must(f.t, err)
	return string(text)
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/health" {
		if f.sick.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		return
	}
	body, _ := io.ReadAll(r.Body)
	prompt := gjson.GetBytes(body, "prompt").Str
	f.mu.Lock()
	f.prompts = append(f.prompts, prompt)
	f.mu.Unlock()
	if f.before == nil || !f.before(w, prompt) {
		fmt.Fprintf(w, "{\"echo\":%q}\n", prompt)
	}
}

func fail(w http.ResponseWriter, status int) bool {
	w.WriteHeader(status)
	fmt.Fprintln(w, `{"error":{"message":"refused"}}`)
	return true
}

func (f *fixture) run(ctx context.Context) error {
	f.prompts = nil
	job, err := Open(ctx, f.Config)
	if err != nil {
		return err
	}
	defer job.Close()
	return job.Run(ctx, Server{Handler: f, Fingerprint: f.fingerprint, MaxInflight: f.inflight})
}

func (f *fixture) results() (results []gjson.Result) {
	f.t.Helper()
	must(f.t, f.run(f.t.Context()))
	for text := range strings.Lines(f.output()) {
		if !gjson.Valid(text) {
			f.t.Fatalf("the output has the line %s", text)
		}
		results = append(results, gjson.Parse(text))
	}
	return results
}

// expectRefused also checks that the output is left as it was.
func (f *fixture) expectRefused(words string) {
	f.t.Helper()
	before := f.output()
	if err := f.run(f.t.Context()); err == nil || !strings.Contains(err.Error(), words) {
		f.t.Errorf("got %v, want an error with %q", err, words)
	}
	if f.output() != before || len(f.prompts) > 0 {
		f.t.Errorf("the refusal %q ran %d requests, and left %q", words, len(f.prompts), f.output())
	}
}

func TestABadLineGetsAnErrorAndHarmsNoOther(t *testing.T) {
	const rest = `"method":"POST","url":"/v1/completions","body":{}}`
	type testCase struct {
		line, id, message string
		status            int64
	}
	cases := []testCase{
		{requestLine("a", "first"), "a", "", 200},
		{`{"custom_id":"torn","body":{`, "", "line 3: the line is not valid JSON", 400},
		{`[1]`, "", "must be a JSON object", 400},
		{`null`, "", "custom_id is required", 400},
		{`{` + rest, "", "custom_id is required", 400},
		{`{"custom_id":7,` + rest, "", "must be a string", 400},
		{`{"custom_id":"\u0061",` + rest, "", `"a" is already used on line 1`, 400},
		{`{"custom_id":"b","method":"GET","url":"/v1/completions","body":{}}`, "b", "must be POST", 400},
		{`{"custom_id":"c","url":"/reset_prefix_cache","body":{}}`, "c", "url must be one of", 400},
		{`{"custom_id":"d","url":"/v1/completions","body":"text"}`, "d", "must be an object", 400},
		{`{"custom_id":"e","url":"/v1/completions","body":{"stream":true}}`, "e", "stream must be false", 400},
		{`{"custom_id":"f","x":"caf` + "\xe9\"," + rest, "f", "not UTF-8", 400},
		{strings.Repeat("[", 1e6), "", "not valid JSON", 400},
		{requestLine("h", "refuse"), "h", "refused", 404},
		{requestLine("i", "panic"), "i", "no valid reply", 500},
		{requestLine("m", "cut short"), "m", "no valid reply", 500},
		{requestLine("j", "stream"), "j", "stream must be false", 400},
		{requestLine("k", "never room"), "k", "refused", 429},
		{requestLine("l", "last"), "l", "", 200},
	}
	if testenv.Long() {
		long := `{"custom_id":"g","x":"` + strings.Repeat("x", maxLineBytes) + `",` + rest
		cases = slices.Insert(cases, 2, testCase{long, "g", "exceeds 129 MiB", 413})
	}
	var lines []string
	for _, c := range cases {
		lines = append(lines, c.line, " ")
	}
	f := newFixture(t, lines...)
	f.before = func(w http.ResponseWriter, prompt string) bool {
		switch prompt {
		case "refuse":
			return fail(w, 404)
		case "never room":
			return fail(w, 429)
		case "cut short":
			fmt.Fprint(w, `{"a":["\"]}"]`)
			return true
		case "panic":
			panic("on purpose")
		case "stream":
			w.Header().Set("Content-Type", "text/event-stream")
		}
		return false
	}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(f.Log)
	results := f.results()
	if len(results) != len(cases) {
		t.Fatalf("%d lines for %d requests", len(results), len(cases))
	}
	for i, c := range cases {
		r := results[i]
		if r.Get("custom_id").Str != c.id || r.Get("response.status_code").Int() != c.status ||
			!strings.Contains(r.Get("error.error.message").Str, c.message) ||
			r.Get("response.body").IsObject() != (c.status == 200) || r.Get("error").IsObject() == (c.status == 200) {
			t.Errorf("%.80s got %s", c.line, r)
		}
	}
}

// A kill leaves some prefix of what a run has written, so the test cuts each stopped run's output at any byte.
func TestResumingLosesAndRepeatsNothing(t *testing.T) {
	const requests = 24
	reference := newFixture(t, numbered(requests)...)
	must(t, reference.run(t.Context()))
	want := reference.output()

	seeds := uint64(25)
	if testenv.Long() {
		seeds = 200
	}
	for seed := range seeds {
		random := rand.New(rand.NewPCG(seed, 0))
		f := newFixture(t, numbered(requests)...)
		f.inflight = 1 + random.IntN(8)
		saved := ""
		for finished := false; !finished; {
			ctx, stop := context.WithCancel(t.Context())
			var left atomic.Int64
			left.Store(1 + random.Int64N(requests))
			f.before = func(http.ResponseWriter, string) bool {
				if left.Add(-1) == 0 {
					stop()
				}
				return false
			}
			err := f.run(ctx)
			finished = err == nil
			if !finished && ctx.Err() == nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			stop()
			for _, prompt := range f.prompts {
				if strings.Contains(saved, `"`+prompt+`"}},"error":null}`) {
					t.Fatalf("seed %d: %q ran again", seed, prompt)
				}
			}
			if finished {
				break
			}

			written := f.output()
			if whole := saved[:strings.LastIndex(saved, "\n")+1]; !strings.HasPrefix(written, whole) {
				t.Fatalf("seed %d: %q became %q", seed, saved, written)
			}
			cut := []int{0, 1, 2, random.IntN(400), random.IntN(400)}[random.IntN(5)]
			saved = written[:max(0, len(written)-cut)]
			f.write(f.Output, saved+strings.Repeat("\x00", 50*random.IntN(2)))
			f.write(beside(f.Output, "sorted"), "left by a kill")
		}
		if f.output() != want {
			t.Fatalf("seed %d: got\n%s\nwant\n%s", seed, f.output(), want)
		}
		if files, _ := os.ReadDir(filepath.Dir(f.Output)); len(files) != 2 {
			t.Fatalf("seed %d left %v", seed, files)
		}
	}
}

func TestAFileThatIsNotThisRunsIsLeftAlone(t *testing.T) {
	f := newFixture(t, numbered(3)...)
	must(t, f.run(t.Context()))
	own := f.output()
	lines := slices.Collect(strings.Lines(own))
	for text, words := range map[string]string{
		"my thesis":                             "line 1 was not written",
		"{\n}\n":                                "line 1 was not written",
		`{"id":"batch_req_123","error":1}`:      "line 1 was not written",
		own + "a note":                          "line 4 was not written",
		own + lines[0]:                          "line 4 repeats",
		strings.Replace(own, "echo", "\x00", 1): "line 1 of",
		lines[0][:90] + "\n" + lines[1]:         "line 1 of",
		strings.Repeat("\x00", 2<<20) + " ":     "not written",
	} {
		f.write(f.Output, text)
		f.expectRefused(words)
	}

	f.write(f.Output, own[:len(own)-9])
	f.fingerprint = "fp_b"
	f.expectRefused("another system_fingerprint than fp_b")
	f.fingerprint = "fp_a"
	f.write(f.Input, strings.Join(numbered(4), "\n"))
	f.expectRefused("another input")
	f.Output = f.Input
	f.expectRefused("the same file")
}

func TestTwoRunsCannotWriteOneOutput(t *testing.T) {
	f := newFixture(t, numbered(3)...)
	first, err := Open(t.Context(), f.Config)
	must(t, err)
	f.expectRefused("another run is writing")
	if link := f.Output + ".link"; os.Symlink(f.Output, link) == nil {
		f.Output = link
		f.expectRefused("another run is writing")
	}
	first.Close()
	if _, err := os.Stat(f.Output); err == nil {
		t.Error("a job that never ran left an output")
	}
	if len(f.results()) != 3 {
		t.Errorf("after the lock was released, the output is %s", f.output())
	}
}

func TestALongTornLineLeavesNoTrace(t *testing.T) {
	f := newFixture(t, numbered(1)...)
	must(t, f.run(t.Context()))
	want := f.output()
	f.write(f.Output, want[:len(want)-20]+strings.Repeat("x", 500))
	must(t, f.run(t.Context()))
	if f.output() != want {
		t.Errorf("got %s", f.output())
	}
}

func TestDeletedLinesRunAgain(t *testing.T) {
	f := newFixture(t, numbered(3)...)
	must(t, f.run(t.Context()))
	want := f.output()
	_, rest, _ := strings.Cut(want, "\n")
	spaced := strings.NewReplacer(`":`, `": `, `,"`, `, "`).Replace // as Python's json.dumps writes
	for _, saved := range []string{strings.ReplaceAll(rest, "\n", "\r\n"), "\uFEFF" + rest, spaced(rest)} {
		var log bytes.Buffer
		f.Log = slog.New(slog.NewTextHandler(&log, nil))
		f.write(f.Output, saved)
		must(t, f.run(t.Context()))
		if len(f.prompts) != 1 || strings.ReplaceAll(f.output(), " ", "") != strings.ReplaceAll(want, " ", "") ||
			!strings.Contains(log.String(), "failed=0 resumed=2") {
			t.Errorf("after %q, ran %q, wrote %s and logged %s", saved, f.prompts, f.output(), &log)
		}
	}
}

func TestFilesAsUsersSaveThemGiveTheSameOutput(t *testing.T) {
	lines := append(numbered(3), requestLine("é", "naïve"))
	f := newFixture(t, lines...)
	must(t, f.run(t.Context()))
	want := f.output()
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.Join(lines, "\r\n"))
	must(t, err)
	withMark, withBlanks := "\uFEFF"+strings.Join(lines, "\r\n"), "\n"+strings.Join(lines, " \n\n\t")
	for _, text := range []string{withMark, withBlanks, utf16} {
		f.write(f.Input, text)
		f.write(f.Output, "")
		must(t, f.run(t.Context()))
		if f.output() != want {
			t.Errorf("%q gave %s", text, f.output())
		}
	}
}

func TestAnInputThatChangesStopsTheRun(t *testing.T) {
	f := newFixture(t, numbered(3)...)
	f.inflight = 1
	f.before = func(http.ResponseWriter, string) bool {
		f.write(f.Input, strings.ToUpper(strings.Join(numbered(3), "\n")))
		return false
	}
	if err := f.run(t.Context()); err == nil || !strings.Contains(err.Error(), "has changed") ||
		strings.Count(f.output(), "\n") != 1 {
		t.Errorf("got %v after %s", err, f.output())
	}
}

func TestNeitherLoadNorAFailedEngineBecomesAResult(t *testing.T) {
	f := newFixture(t, numbered(6)...)
	var arrived atomic.Int64
	refused := make(chan struct{})
	f.before = func(w http.ResponseWriter, _ string) bool {
		switch arrived.Add(1) {
		case 1:
			<-refused
		case 2:
			defer close(refused)
			return fail(w, http.StatusTooManyRequests)
		case 3:
			return fail(w, http.StatusServiceUnavailable)
		}
		return false
	}
	if len(f.results()) != 6 || strings.Contains(f.output(), "refused") {
		t.Errorf("a busy server gave %s", f.output())
	}

	f.write(f.Output, "")
	f.sick.Store(true)
	f.before = func(w http.ResponseWriter, _ string) bool { return fail(w, http.StatusServiceUnavailable) }
	if err := f.run(t.Context()); !errors.Is(err, errEngine) || f.output() != "" {
		t.Errorf("a failed engine gave %v and %s", err, f.output())
	}
}

func TestRequestsThatShareAPrefixRunTogether(t *testing.T) {
	const documents, questions = 10, 6
	system := strings.Repeat("Be brief. ", 900)
	var lines []string
	for n := range documents * questions {
		document := strings.Repeat(fmt.Sprint("document ", n%documents), 300)
		lines = append(lines, requestLine(fmt.Sprint(n), system+document+strings.Repeat(fmt.Sprint(n), 9*n)))
	}
	f := newFixture(t, lines...)
	f.inflight = 1
	for n, r := range f.results() {
		if r.Get("custom_id").Str != fmt.Sprint(n) {
			t.Fatalf("line %d of the output is for %s", n, r.Get("custom_id"))
		}
	}
	sameDocument := func(a, b string) bool { return a[:len(system)+10] == b[:len(system)+10] }
	if stretches := len(slices.CompactFunc(f.prompts, sameDocument)); stretches != documents {
		t.Errorf("%d documents ran in %d stretches", documents, stretches)
	}
}

func TestTheSorterMergesItsRuns(t *testing.T) {
	scratch := &scratchFiles{dir: t.TempDir()}
	defer scratch.close()
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{0, 1, 7, 14, 500} {
		s, err := newSorter(scratch, 1)
		must(t, err)
		s.runRecords = 7
		var want, got [][2]int
		for n := range count {
			key := random.IntN(20)
			want = append(want, [2]int{key, n})
			must(t, s.add([]byte{byte(key)}, int64(n)))
		}
		slices.SortStableFunc(want, func(a, b [2]int) int { return a[0] - b[0] })
		must(t, s.each(func(key []byte, n int64) error {
			got = append(got, [2]int{int(key[0]), int(n)})
			return nil
		}))
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestMemoryDoesNotGrowWithTheFiles(t *testing.T) {
	heapAtTheEnd := func(requests int) (live int64) {
		f := newFixture(t, numbered(requests)...)
		f.inflight = 1
		f.before = func(http.ResponseWriter, string) bool {
			f.prompts = nil
			requests--
			if requests == 0 {
				var stats runtime.MemStats
				runtime.GC()
				runtime.GC() // the second empties the pools
				runtime.ReadMemStats(&stats)
				live = int64(stats.HeapAlloc)
			}
			return false
		}
		must(t, f.run(t.Context()))
		return live
	}
	const more = 25000
	if few, many := heapAtTheEnd(100), heapAtTheEnd(100+more); many-few > 6*more {
		t.Errorf("the heap grew from %d to %d bytes", few, many)
	}
}

// Logprobs make a reply far longer than the memory that the server has reserved for it.
func TestALongReplyIsNeverHeldInMemory(t *testing.T) {
	const pieces = 256
	piece := bytes.Repeat([]byte(`{"}\"":[0]},   `), 4<<10)
	f := newFixture(t, numbered(2)...)
	f.TempDir = filepath.Join(t.TempDir(), "new")
	f.before = func(w http.ResponseWriter, _ string) bool {
		fmt.Fprint(w, `{"logprobs":[`)
		for range pieces {
			_, _ = w.Write(piece) // a failure shows in the output
		}
		fmt.Fprintln(w, `null]}`)
		return true
	}
	runLightly := func(wantRequests int) {
		t.Helper()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		must(t, f.run(t.Context()))
		runtime.ReadMemStats(&after)
		allocated := int(after.TotalAlloc - before.TotalAlloc)
		if allocated > pieces*len(piece) || len(f.prompts) != wantRequests {
			t.Errorf("%d requests allocated %d bytes", len(f.prompts), allocated)
		}
	}
	runLightly(2)
	want := f.output()
	first, second, _ := strings.Cut(want, "\n")
	if !gjson.Valid(second) || gjson.Get(second, "response.body.logprobs.#").Int() != pieces*4<<10+1 {
		t.Fatalf("the second line has %d bytes", len(second))
	}

	// Resuming reads a whole line and a torn one, and then sorts.
	f.write(f.Output, second+first[:len(first)-1])
	runLightly(1)
	if f.output() != want {
		t.Error("the resumed output differs")
	}
}

func TestURLsAreReadAndWrittenAndAFailedUploadResumes(t *testing.T) {
	f := newFixture(t, numbered(3)...)
	must(t, f.run(t.Context()))
	want := f.output()

	var uploaded []byte
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodGet:
			fmt.Fprint(w, strings.Join(numbered(3), "\n"))
		case r.URL.Query().Get("signature") == "expired" || r.ContentLength < 0:
			w.WriteHeader(http.StatusForbidden)
		default:
			uploaded, _ = io.ReadAll(r.Body)
		}
	}))
	defer store.Close()
	f.Input, f.Output, f.TempDir = store.URL+"/in", store.URL+"/out?signature=expired", t.TempDir()
	if err := f.run(t.Context()); err == nil || !strings.Contains(err.Error(), "403") ||
		strings.Contains(err.Error(), "expired") {
		t.Errorf("a refused upload gave %v", err)
	}
	f.Output = store.URL + "/out?signature=fresh"
	must(t, f.run(t.Context()))
	if files, _ := os.ReadDir(f.TempDir); string(uploaded) != want || len(f.prompts) > 0 || len(files) > 0 {
		t.Errorf("ran %q, left %v, and uploaded %s", f.prompts, files, uploaded)
	}
}

func TestProgressIsABarOrALine(t *testing.T) {
	f := newFixture(t, numbered(4)...)
	var terminal, log bytes.Buffer
	f.Terminal = &terminal
	f.Log = slog.New(slog.NewTextHandler(&log, nil))
	job, err := Open(t.Context(), f.Config)
	must(t, err)
	defer job.Close()
	logProgress := job.progressLines()
	must(t, job.Run(t.Context(), Server{Handler: f, MaxInflight: 2}))
	logProgress(tally{lines: 3, failed: 1})
	if !strings.Contains(terminal.String(), "4/4") ||
		!strings.Contains(log.String(), "done=3 requests=4 failed=1 per_second=") {
		t.Errorf("the terminal shows %q, and the log %q", terminal.String(), log.String())
	}
}
