package loader

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"lathe/internal/checkpoint"
	"lathe/internal/control"
	"lathe/internal/engine"
	"lathe/internal/testenv"
)

func expectSame(t *testing.T, when string, got, want outcome) {
	t.Helper()
	if !slices.Equal(got.scored, want.scored) || got.Fingerprint != want.Fingerprint || len(want.scored) == 0 {
		t.Fatalf("%s: got %s %v, want %s %v", when, got.Fingerprint, got.scored, want.Fingerprint, want.scored)
	}
}

func TestAReloadEqualsAFreshStartEvenIfTheFolderIsOverwritten(t *testing.T) {
	for name, adjust := range map[string]func(*Config){
		"llama":               func(c *Config) { c.Sizing.Speculation.Method = "self" },
		"qwen3_5":             func(c *Config) { c.Sizing.Speculation.Method = "mtp" },
		"qwen3_5-images":      func(*Config) {},
		"gpt_oss-mxfp4":       func(*Config) {},
		"quantized/gptq-int4": func(*Config) {},
		"mistral":             func(c *Config) { c.Sizing.Speculation.Model = c.Source.Model },
		"qwen4_exp":           func(*Config) {},
		"glm_moe_dsa":         func(c *Config) { c.Sizing.Layout.Ranks = 2 },
		"gemma4":              func(c *Config) { c.Engines = 2 },
		"qwen3":               func(c *Config) { c.Source.RandomWeights = true },
	} {
		t.Run(name, func(t *testing.T) {
			dir, ctx, request := trainedCopy(t, name, 0), t.Context(), numberedRequest(0, 8)
			c := controllable(dir)
			c.DiskDir, c.DiskBytes = t.TempDir(), 1<<24
			adjust(&c)
			m, _ := startModel(t, c)
			before := generate(t, m, request)

			train(t, dir, 9)
			mustSucceed(t, m.Control.Sleep(ctx, 2, control.Abort))
			_, err := m.Control.Wake(ctx, control.AllTags)
			mustSucceed(t, err)
			expectSame(t, "after sleep", generate(t, m, request), before)

			mustSucceed(t, m.Control.Reload(ctx, ""))
			after := generate(t, m, request)
			expectSame(t, "after the reload", after, fromFreshStart(t, c, dir, request)[0])
			unchanged := after.Fingerprint == before.Fingerprint || slices.Equal(after.scored, before.scored)
			if after.Cached > 0 || unchanged {
				t.Errorf("the old weights have left a trace: %+v", after)
			}
		})
	}
}

func TestAFolderWithoutMTPHeadOrTokenizerIsTaken(t *testing.T) {
	c, next := controllable(trainedCopy(t, "qwen3_5", 0)), trainedCopy(t, "qwen3_5", 5)
	c.Sizing.Speculation.Method = "mtp"
	editTensors(t, next, func(s *storedTensor) bool { return !strings.HasPrefix(s.name, "mtp.") })
	request := numberedRequest(1, 20)
	want := fromFreshStart(t, c, next, request)[0]
	mustSucceed(t, os.Remove(filepath.Join(next, checkpoint.TokenizerFile)))
	m, _ := startModel(t, c)
	mustSucceed(t, m.Control.Reload(t.Context(), next))
	expectSame(t, "after the reload", generate(t, m, request), want)
}

func TestATokenizerWithOtherRulesForTheSameTokensIsNotAdopted(t *testing.T) {
	c, next := controllable(trainedCopy(t, "llama", 0)), trainedCopy(t, "llama", 5)
	path := filepath.Join(next, checkpoint.TokenizerFile)
	text, err := os.ReadFile(path)
	mustSucceed(t, err)
	var file map[string]any
	mustSucceed(t, json.Unmarshal(text, &file))
	digits := map[string]any{"type": "Digits", "individual_digits": true}
	file["pre_tokenizer"] = map[string]any{"type": "Sequence", "pretokenizers": []any{digits, file["pre_tokenizer"]}}
	text, err = json.Marshal(file)
	mustSucceed(t, errors.Join(err, os.WriteFile(path, text, 0o600)))

	m, _ := startModel(t, c)
	mustSucceed(t, m.Control.Reload(t.Context(), next))
	request := numberedRequest(0, 4)
	got := generate(t, m, request)
	if got.Fingerprint == fromFreshStart(t, c, next, request)[0].Fingerprint {
		t.Error("the fingerprint claims a tokenizer that is not in use")
	}
	c.Text.Tokenizer = c.Source.Model
	expectSame(t, "with --tokenizer", got, fromFreshStart(t, c, next, request)[0])
}

func TestABadFolderLeavesTheOldWeightsServing(t *testing.T) {
	m, _ := startModel(t, controllable(trainedCopy(t, "llama", 0)))
	request := numberedRequest(0, 4)
	want := generate(t, m, request)
	inFile := func(name, old, replacement string) func(string) {
		return func(dir string) {
			text, _ := os.ReadFile(filepath.Join(dir, name))
			text = []byte(strings.Replace(string(text), old, replacement, 1))
			mustSucceed(t, os.WriteFile(filepath.Join(dir, name), text, 0o600))
		}
	}
	inTensor := func(edit func(*storedTensor) bool) func(string) {
		return func(dir string) {
			editTensors(t, dir, func(s *storedTensor) bool { return s.name != "model.embed_tokens.weight" || edit(s) })
		}
	}
	for words, damage := range map[string]func(dir string){
		"does not exist": func(dir string) { mustSucceed(t, os.RemoveAll(dir)) },
		"truncated":      func(dir string) { mustSucceed(t, os.Truncate(filepath.Join(dir, "model.safetensors"), 9000)) },
		"lacks tensor":   inTensor(func(*storedTensor) bool { return false }),
		"has shape": inTensor(func(s *storedTensor) bool {
			s.shape = []byte("[32,128]")
			return true
		}),
		"has type F32": inTensor(func(s *storedTensor) bool {
			s.dtype, s.data = "F32", make([]byte, 2*len(s.data))
			return true
		}),
		"differ: rope_parameters.rope_theta": inFile("config.json", "10000.0", "500.0"),
		"tokenizer differs":                  inFile("tokenizer.json", `"a"`, `"aaa"`),
		"chat template differs":              inFile("chat_template.jinja", "", "{{ messages }}"),
		"sampling defaults":                  inFile("generation_config.json", "{", `{"top_k": 3,`),
	} {
		dir := trainedCopy(t, "llama", 3)
		damage(dir)
		err := m.Control.Reload(t.Context(), dir)
		if !errors.Is(err, control.ErrRefused) || !strings.Contains(err.Error(), words) {
			t.Errorf("got the error %v, want one with %q", err, words)
		}
		got := generate(t, m, request)
		expectSame(t, words, got, want)
		if got.Cached == 0 {
			t.Errorf("%s: the prefix cache was lost", words)
		}
	}
}

// freezeMidReply starts a reply, and returns once a pause has frozen it after its first tokens.
func freezeMidReply(t *testing.T, m *Model, r engine.Request) (wait func() outcome) {
	for {
		read, err := submit(t.Context(), m, r)
		mustSucceed(t, err)
		began, done := make(chan struct{}), make(chan outcome, 1)
		go func() {
			o, _ := read(func() { close(began) })
			done <- o
		}()
		<-began
		mustSucceed(t, m.Control.Pause(t.Context(), control.Keep, false))
		if m.Engine.Stats().Running == 1 {
			return func() outcome { return <-done }
		}
		mustSucceed(t, m.Control.Resume(t.Context())) // the reply was faster than the pause
	}
}

func TestAFrozenReplyOutlivesSleepButNotAReload(t *testing.T) {
	c, ctx, request := controllable(trainedCopy(t, "qwen3_5", 0)), t.Context(), numberedRequest(0, 200)
	m, _ := startModel(t, c)
	want := generate(t, m, request)

	wait := freezeMidReply(t, m, request)
	mustSucceed(t, m.Control.Sleep(ctx, 1, control.Keep))
	if err := m.Control.Pause(ctx, control.Wait, false); !errors.Is(err, control.ErrAsleep) {
		t.Errorf("waiting for a reply that sleeps gave %v", err)
	}
	_, err := m.Control.Wake(ctx, control.AllTags)
	mustSucceed(t, err)
	expectSame(t, "after sleep", wait(), want)

	wait = freezeMidReply(t, m, request)
	mustSucceed(t, m.Control.Reload(ctx, trainedCopy(t, "qwen3_5", 1)))
	got := wait()
	want.scored = want.scored[:len(got.scored)]
	expectSame(t, "the aborted reply", got, want)
	if got.Finish != engine.FinishAbort || !m.Control.State().Paused() {
		t.Errorf("the reply ended with %v, and the state is %+v", got.Finish, m.Control.State())
	}
}

func TestRandomControlCallsBesideTraffic(t *testing.T) {
	seeds, calls := 3, 25
	if testenv.Long() {
		seeds, calls = 16, 80
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { tryRandomCalls(t, uint64(seed), calls) })
	}
}

// tryRandomCalls checks that each reply is the one that a fresh start with the reply's fingerprint gives, or the
// beginning of it if the reply was aborted.
func tryRandomCalls(t *testing.T, seed uint64, calls int) {
	name := []string{"llama", "qwen3_5", "gemma4", "glm_moe_dsa"}[seed%4]
	folders := []string{trainedCopy(t, name, 0), trainedCopy(t, name, 6), trainedCopy(t, name, 17)}
	c := controllable(folders[0])
	c.Engines = 1 + int(seed%3)%2
	c.Sizing.Layout.Ranks = 1 + int(seed%5)/3
	if seed%7 < 3 {
		c.DiskDir, c.DiskBytes = t.TempDir(), 1<<24
	}
	requests := []engine.Request{numberedRequest(0, 30), numberedRequest(1, 5), numberedRequest(2, 60)}
	want := map[string][]outcome{}
	for _, dir := range folders {
		replies := fromFreshStart(t, c, dir, requests...)
		want[replies[0].Fingerprint] = replies
	}
	m, _ := startModel(t, c)

	var traffic, controllers sync.WaitGroup
	var over atomic.Bool
	for client := range uint64(5) {
		traffic.Go(func() {
			random := rand.New(rand.NewPCG(seed, client))
			for !over.Load() {
				n := random.IntN(len(requests))
				patience := []time.Duration{time.Millisecond, time.Minute, time.Minute}[random.IntN(3)]
				got, err := ask(t.Context(), m, requests[n], patience)
				if errors.Is(err, engine.ErrPaused) || err != nil && patience < time.Minute {
					time.Sleep(time.Millisecond)
					continue
				}
				aborted := got.Finish == engine.FinishAbort
				if aborted && len(got.scored) == 0 {
					continue
				}
				if err != nil || want[got.Fingerprint] == nil {
					t.Errorf("got %+v, %v", got, err)
					return
				}
				scored := want[got.Fingerprint][n].scored
				if aborted {
					scored = scored[:len(got.scored)]
				}
				if !slices.Equal(got.scored, scored) {
					t.Errorf("request %d got %+v, want %v", n, got, scored)
					return
				}
			}
		})
	}
	for caller := range uint64(2) {
		controllers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 100+caller))
			for range calls {
				if err := randomCall(t.Context(), m.Control, random, folders); err != nil {
					t.Error(err)
				}
				time.Sleep(time.Duration(random.IntN(6)) * time.Millisecond)
			}
		})
	}
	controllers.Wait()
	_, err := m.Control.Wake(t.Context(), control.AllTags)
	over.Store(true)
	traffic.Wait()
	mustSucceed(t, err)
	expectSame(t, "at the end", generate(t, m, requests[0]), want[m.Identity().Fingerprint][0])
}

func ask(ctx context.Context, m *Model, r engine.Request, patience time.Duration) (outcome, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	wait, err := submit(ctx, m, r)
	if err != nil {
		return outcome{}, err
	}
	return wait(nil)
}

// randomCall makes one control call, whose caller sometimes gives up. It returns any error that should not occur.
func randomCall(ctx context.Context, c *control.Controller, random *rand.Rand, folders []string) (err error) {
	if random.IntN(8) == 0 {
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, time.Duration(random.IntN(5000))*time.Microsecond)
		defer cancel()
	}
	mode := []control.Mode{control.Abort, control.Wait, control.Keep, control.Keep}[random.IntN(4)]
	switch random.IntN(12) {
	case 0:
		err = c.Pause(ctx, mode, random.IntN(2) == 0)
	case 1:
		err = c.Sleep(ctx, random.IntN(3), mode)
	case 2:
		err = c.Resume(ctx)
	case 3:
		_, err = c.Wake(ctx, control.Tags(random.IntN(3)))
	case 4, 5:
		_, err = c.ClearCache(ctx, random.IntN(3) > 0)
	case 6, 7:
		err = c.Reload(ctx, folders[random.IntN(len(folders))])
	case 8:
		if c.Reload(ctx, filepath.Join(folders[0], "missing")) == nil {
			return errors.New("a missing folder was loaded")
		}
	default:
		_, err = c.Wake(ctx, control.AllTags)
	}
	if errors.Is(err, control.ErrAsleep) || errors.Is(err, context.DeadlineExceeded) {
		return nil
	}
	return err
}

func TestAModelThatDoesNotFitIsRefusedBeforeItIsCopied(t *testing.T) {
	c := controllable(trainedCopy(t, "llama", 0))
	c.Sizing.CacheBytes = 1
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	_, err := Load(t.Context(), c, slog.New(slog.DiscardHandler))
	if err == nil || !strings.Contains(err.Error(), "KV cache") {
		t.Errorf("got %v", err)
	}
}
