package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"lathe/internal/testenv"
)

// BenchmarkQuantized compares quantized checkpoints of one model with the original, through HTTP and without drafts.
// LATHE_BENCH_MODELS lists their folders as PATH does, the original first. The servers take turns, because the
// machine's speed drifts. Each decode and prefill speed is reported as a multiple of the original's.
func BenchmarkQuantized(b *testing.B) {
	const short, long, reply = 32, 512, 64
	dirs := filepath.SplitList(os.Getenv("LATHE_BENCH_MODELS"))
	if len(dirs) == 0 {
		b.Skip("LATHE_BENCH_MODELS is not set")
	}
	_, m, err := openModel(dirs[0])
	must(b, err)
	vocab := m.Program.Vocab()
	var servers []*process
	for _, dir := range dirs {
		started := time.Now()
		p := serve(b, dir, speculative, noDrafts, "--max-model-len", "1024", "--kv-cache-memory-bytes", "256M")
		b.Logf("%s: ready in %.1f s, with a peak of %.3f times its files' size", filepath.Base(dir),
			time.Since(started).Seconds(), p.peakBytes(b)/weightFileBytes(b, dir))
		servers = append(servers, p)
	}
	testenv.ReportMedians(b, func() map[string]float64 {
		f := map[string]float64{}
		compare := func(name string, tokensPerSecond func(p *process) float64) {
			original := tokensPerSecond(servers[0])
			f[name+"-tok/s"] = original
			for _, p := range servers[1:] {
				f[name+"-"+filepath.Base(p.model)] = tokensPerSecond(p) / original
			}
		}
		compare("decode", func(p *process) float64 {
			return (reply - 1) / p.timeStreams(b, vocab, 1, short, reply).decode.Seconds()
		})
		compare("prefill", func(p *process) float64 {
			return long / p.timeStreams(b, vocab, 1, long, 1).first.Seconds()
		})
		return f
	})
}

func weightFileBytes(b *testing.B, dir string) (total float64) {
	files, err := filepath.Glob(filepath.Join(dir, "*.safetensors"))
	must(b, err)
	for _, file := range files {
		info, err := os.Stat(file)
		must(b, err)
		total += float64(info.Size())
	}
	return total
}
