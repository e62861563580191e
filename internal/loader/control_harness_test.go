package loader

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/sample"
)

func mustSucceed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A storedTensor is one entry of a safetensors file.
type storedTensor struct {
	name, dtype string
	shape       json.RawMessage
	data        []byte
}

// editTensors rewrites a folder's weights in place, as a trainer does. edit may change or drop each tensor.
func editTensors(t testing.TB, dir string, edit func(*storedTensor) (keep bool)) {
	path := filepath.Join(dir, checkpoint.WeightsFile)
	file, err := os.ReadFile(path)
	mustSucceed(t, err)
	start := 8 + binary.LittleEndian.Uint64(file)
	header := map[string]any{}
	var data []byte
	for name, entry := range gjson.ParseBytes(file[8:start]).Map() {
		offsets := entry.Get("data_offsets").Array()
		if len(offsets) == 0 {
			continue
		}
		s := storedTensor{name, entry.Get("dtype").Str, json.RawMessage(entry.Get("shape").Raw),
			file[start+offsets[0].Uint() : start+offsets[1].Uint()]}
		if edit(&s) {
			header[s.name] = map[string]any{"dtype": s.dtype, "shape": s.shape,
				"data_offsets": []int{len(data), len(data) + len(s.data)}}
			data = append(data, s.data...)
		}
	}
	text, err := json.Marshal(header)
	mustSucceed(t, err)
	file = append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
	mustSucceed(t, os.WriteFile(path, append(file, data...), 0o600))
}

// train changes the low bits of every BF16 number in a folder. Each version from 1 to 127 gives other weights.
func train(t testing.TB, dir string, version byte) {
	editTensors(t, dir, func(s *storedTensor) bool {
		for i := 0; s.dtype == "BF16" && i < len(s.data); i += 2 {
			s.data[i] ^= version
		}
		return true
	})
}

// trainedCopy returns a folder with a version of a tiny model's weights, and a tokenizer if the model has none.
func trainedCopy(t testing.TB, name string, version byte) string {
	dir := t.TempDir()
	mustSucceed(t, os.CopyFS(dir, os.DirFS(filepath.Join("..", "model", "testdata", name))))
	tokenizer, err := os.ReadFile(filepath.Join("..", "model", "testdata", "qwen3_5-images", checkpoint.TokenizerFile))
	mustSucceed(t, err)
	if !strings.HasSuffix(name, "-images") {
		mustSucceed(t, os.WriteFile(filepath.Join(dir, checkpoint.TokenizerFile), tokenizer, 0o600))
	}
	train(t, dir, version)
	return dir
}

func controllable(dir string) Config {
	c := configFor(dir, "")
	c.Controllable = true
	c.PrefixCaching = true
	c.StepTimeout = time.Minute
	c.Sizing.CacheDType = arith.BF16
	c.Sizing.MaxModelLen = 256
	c.Sizing.MaxSeqs = 3
	c.Sizing.MaxBatchedTokens = 16
	return c
}

// startModel loads and runs a model until stop is called or the test ends.
func startModel(t testing.TB, c Config) (m *Model, stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	m, err := Load(ctx, c, slog.New(slog.DiscardHandler))
	mustSucceed(t, err)
	ended := make(chan error, 1)
	go func() { ended <- m.Run(ctx, func(error) {}) }()
	stop = func() {
		if ctx.Err() != nil {
			return
		}
		cancel()
		if err := <-ended; err != nil {
			t.Error(err)
		}
		m.Close()
	}
	t.Cleanup(stop)
	return m, stop
}

// numberedRequest returns one of a few requests, whose prompts share their first pages.
func numberedRequest(n, maxTokens int) engine.Request {
	prompt := make([]int32, 36+5*n)
	for i := range prompt {
		prompt[i] = int32(3 + (i*7+i/33*n)%100)
	}
	return engine.Request{Prompt: prompt, MaxTokens: maxTokens, Logprobs: true,
		Sampling: sample.Params{Temperature: 1, TopP: 1, RepetitionPenalty: 1.1, Seed: uint64(n)}}
}

// An outcome is a whole reply.
type outcome struct {
	engine.Update
	scored []sample.Scored
}

// submit sends a request through the gate, as the front end does. The function that it returns waits for the reply, and
// calls began, which may be nil, after the first tokens.
func submit(ctx context.Context, m *Model, r engine.Request) (func(began func()) (outcome, error), error) {
	leave, err := m.Control.Enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	updates, err := m.Engine.Submit(ctx, r)
	return func(began func()) (o outcome, _ error) {
		for u, err := range updates {
			if err != nil {
				return o, err
			}
			o.Update = u
			for _, token := range u.Tokens {
				o.scored = append(o.scored, sample.Scored{Token: token.ID, Logprob: token.Logprob})
			}
			if began != nil {
				began()
				began = nil
			}
		}
		return o, nil
	}, err
}

func generate(t testing.TB, m *Model, r engine.Request) outcome {
	t.Helper()
	wait, err := submit(t.Context(), m, r)
	mustSucceed(t, err)
	o, err := wait(nil)
	mustSucceed(t, err)
	return o
}

// fromFreshStart returns the replies of a new server on a folder, which otherwise has the configuration c.
func fromFreshStart(t testing.TB, c Config, dir string, requests ...engine.Request) (replies []outcome) {
	t.Helper()
	c.Source.Model = dir
	c.Source.RandomWeights = false
	c.DiskDir = ""
	m, stop := startModel(t, c)
	defer stop()
	for _, r := range requests {
		replies = append(replies, generate(t, m, r))
	}
	return replies
}
