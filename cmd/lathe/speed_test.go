package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/testenv"
)

// BenchmarkServe measures the built server through HTTP, without drafts, and reports the median
// of its rounds. docs/performance.md gives the method.
func BenchmarkServe(b *testing.B) {
	dir := testenv.Model(b, cmp.Or(os.Getenv("LATHE_BENCH_MODEL"), testenv.ChatModelName))
	files, m, err := openModel(dir)
	must(b, err)
	weights, err := files.Weights()
	must(b, err)
	defer weights.Close()
	must(b, m.Bind(weights))

	testenv.ReportMedians(b, func() map[string]float64 { return measure(b, dir, m.Program) })
}

// BenchmarkArchitectures does the same for a few layers of each large model, with random weights.
func BenchmarkArchitectures(b *testing.B) {
	for _, name := range shapes.Names() {
		benchmarkSlice(b, name, shapes.Slice(name, `"quantization_config": null`))
		if strings.HasPrefix(name, "glm") {
			benchmarkSlice(b, name+"-fp8", shapes.Slice(name, ""))
		}
	}
}

// BenchmarkFamilies is BenchmarkArchitectures for the other families. It cuts their released configs down.
func BenchmarkFamilies(b *testing.B) {
	readJSON := func(path string, into any) {
		text, err := os.ReadFile(path)
		must(b, err)
		must(b, json.Unmarshal(text, into))
	}
	var changes map[string]object
	readJSON(filepath.Join("testdata", "family_slices.json"), &changes)
	for _, name := range slices.Sorted(maps.Keys(changes)) {
		var config map[string]any
		readJSON(testenv.Data(b, filepath.Join("released", name, "config.json")), &config)
		text := config
		if nested, ok := config["text_config"].(map[string]any); ok {
			text = nested
		}
		maps.Copy(text, changes[name])
		maps.Copy(text, object{"vocab_size": 4096, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0})
		encoded, err := json.Marshal(config)
		must(b, err)
		benchmarkSlice(b, name, encoded)
	}
}

func benchmarkSlice(b *testing.B, name string, config []byte) {
	b.Run(name, func(b *testing.B) {
		dir := b.TempDir()
		must(b, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
		_, m, err := openModel(dir)
		must(b, err)
		m.Randomize()
		p := serve(b, dir, "--load-format", "dummy", "--max-model-len", "4096", "--language-model-only")
		testenv.ReportMedians(b, func() map[string]float64 {
			const short, long, reply = 8, 1024, 65
			decode := p.timeStreams(b, m.Program.Vocab(), 1, short, reply).decode
			f := map[string]float64{"decode1-tok/s": (reply - 1) / decode.Seconds()}
			addCeilings(b, f)
			f["prefill-tok/s"] = long / p.timeStreams(b, m.Program.Vocab(), 1, long, 1).first.Seconds()
			addUtilization(f, m.Program.Work())
			return f
		})
	})
}

func addCeilings(b *testing.B, f map[string]float64) {
	if bandwidth, flops := testenv.Ceilings(b); bandwidth > 0 {
		f["read-GB/s"], f["fma-GFLOP/s"] = bandwidth/1e9, flops/1e9
	}
}

// addUtilization adds the shares of the machine's memory bandwidth and FMA rate that f's speeds reach. It counts the
// weights that a decode step reads, and a prefill token's operations in the layers apart from attention.
func addUtilization(f map[string]float64, w graph.Work) {
	if f["read-GB/s"] > 0 {
		f["decode1-%read"] = 100 * (w.StepWeights(1) + float64(w.OutputWeights)) * f["decode1-tok/s"] / (f["read-GB/s"] * 1e9)
		f["prefill-%fma"] = 100 * float64(w.RowFlops) * f["prefill-tok/s"] / (f["fma-GFLOP/s"] * 1e9)
	}
}

// measure starts a server and takes each figure once.
func measure(b *testing.B, dir string, program *graph.Program) map[string]float64 {
	const short, long, reply = 32, 512, 128
	f := map[string]float64{}
	started := time.Now()
	p := serve(b, dir, speculative, noDrafts)
	f["start-s"] = time.Since(started).Seconds()
	defer p.stop(b)

	f["decode1-tok/s"] = (reply - 1) / p.timeStreams(b, program.Vocab(), 1, short, reply).decode.Seconds()
	addCeilings(b, f)
	f["prefill-tok/s"] = long / p.timeStreams(b, program.Vocab(), 1, long, 1).first.Seconds()
	f["decode4-tok/s"] = 4 * (reply - 1) / p.timeStreams(b, program.Vocab(), 4, short, reply).decode.Seconds()
	f["decode4/decode1"] = f["decode4-tok/s"] / f["decode1-tok/s"]

	addUtilization(f, program.Work())
	if peak := p.peakBytes(b); peak > 0 {
		page := cpu.Footprint(program, backend.Limits{}, 0).Page
		cache := (5*(short+reply) + long) / graph.PageTokens * page
		f["peak-MB"], f["budget-MB"] = peak/1e6, (1.15*float64(program.WeightBytes())+float64(cache))/1e6+150
	}
	return f
}

// timing is the mean, over requests, of the wait for the first token and of the time from it to the last.
type timing struct{ first, decode time.Duration }

// timeStreams streams replies to fresh prompts, all at once, sampling with the model's defaults.
func (p *process) timeStreams(b *testing.B, vocab, requests, promptTokens, replyTokens int) (mean timing) {
	var clients sync.WaitGroup
	var mu sync.Mutex
	for range requests {
		prompt := make([]int, promptTokens)
		for i := range prompt {
			prompt[i] = rand.IntN(vocab)
		}
		clients.Go(func() {
			sent := time.Now()
			response := p.post(b,
				object{"prompt": prompt, "max_tokens": replyTokens, "ignore_eos": true, "stream": true,
					"return_token_ids": true})
			defer response.Body.Close()
			var arrivals []time.Duration
			lines := bufio.NewScanner(response.Body)
			for lines.Buffer(nil, 16<<20); lines.Scan(); { // the first event repeats the prompt
				for range gjson.Get(strings.TrimPrefix(lines.Text(), "data: "), "choices.0.token_ids.#").Int() {
					arrivals = append(arrivals, time.Since(sent))
				}
			}
			if len(arrivals) != replyTokens {
				b.Errorf("got %d tokens, want %d", len(arrivals), replyTokens)
				return
			}
			mu.Lock()
			defer mu.Unlock()
			mean.first += arrivals[0] / time.Duration(requests)
			mean.decode += (arrivals[replyTokens-1] - arrivals[0]) / time.Duration(requests)
		})
	}
	clients.Wait()
	return mean
}

// peakBytes returns the most memory that the server has had resident, or zero if the system does not say.
func (p *process) peakBytes(b *testing.B) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
	if err != nil {
		return 0
	}
	var kiB float64
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(peak, &kiB)
	must(b, err)
	return kiB * 1024
}

// openModel builds the model of a checkpoint, without its weights.
func openModel(dir string) (*checkpoint.Checkpoint, *model.Model, error) {
	files, err := checkpoint.Open(dir)
	if err != nil {
		return nil, nil, err
	}
	m, err := model.Build(files.Config)
	return files, m, err
}
