package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/capacity"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/server"
)

// loaded is a model that is ready to serve.
type loaded struct {
	server.Model
	engine   *engine.Engine
	executor backend.Executor
	summary  []any // for the log
}

func (c *serveCommand) dummy() bool { return c.LoadFormat == "dummy" }

// An interruptible weight stops being readable when its context ends.
type interruptible struct {
	ctx context.Context
	io.ReaderAt
}

func (r interruptible) ReadAt(p []byte, offset int64) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.ReaderAt.ReadAt(p, offset)
}

// load makes every check that can fail before it reads the weights.
func (c *serveCommand) load(ctx context.Context, log *slog.Logger) (*loaded, error) {
	if c.Threads == 0 {
		c.Threads = count(capacity.Threads())
	}
	dir, err := hub.Resolve(ctx, c.Model, hub.Options{Revision: c.Revision, SkipWeights: c.dummy(), Vet: c.vet, Progress: os.Stderr})
	if err != nil {
		return nil, err
	}
	files, m, err := open(dir)
	if err != nil {
		return nil, err
	}
	if c.dummy() {
		m.Randomize()
	} else {
		weights, err := files.Weights()
		if err != nil {
			return nil, err
		}
		defer weights.Close()
		if err := m.Bind(weights); err != nil {
			return nil, err
		}
	}
	config, pageBytes, err := c.fit(m)
	if err != nil {
		return nil, err
	}
	if c.MaxModelLen == 0 && config.MaxLen < m.MaxLen {
		log.Warn("the cache cannot hold the model's whole context; serving a shorter one", "context", config.MaxLen, "model_context", m.MaxLen)
	}
	l := &loaded{Model: server.Model{Names: c.ServedModelName, Root: c.Model, MaxLen: config.MaxLen,
		Vocab: m.Program.Vocab(), PageTokens: graph.PageTokens}}
	if len(l.Names) == 0 {
		l.Names = []string{c.Model}
	}
	if err := c.loadText(files, &l.Model); err != nil {
		return nil, err
	}
	if l.Tokenizer.Size() > l.Vocab {
		log.Warn("the tokenizer has tokens that the model lacks; prompts with those will be refused", "tokenizer", l.Tokenizer.Size(), "vocab_size", l.Vocab)
	}
	debug.FreeOSMemory() // parsing left garbage that would otherwise add to the peak

	options := cpu.Options{Threads: int(c.Threads), ISA: kernel.Available()[0]}
	if options.ISA == kernel.Plain {
		log.Warn("this processor lacks AVX2 and FMA; replies will be exact but very slow")
	}
	// Compute threads never yield, so HTTP needs processors of its own.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), options.Threads+2))
	for _, w := range m.Program.Weights {
		w.Data = interruptible{ctx, w.Data}
	}
	if l.executor, err = cpu.Compile(m.Program, config.Limits, options); err != nil {
		return nil, err
	}
	l.engine = engine.New(l.executor, config)
	l.Engine = l.engine
	l.summary = []any{
		"model", l.Names[0], "architecture", m.Type, "weights", c.describeWeights(m.Program),
		"kernels", fmt.Sprintf("%s, %d threads", options.ISA, options.Threads),
		"cache", fmt.Sprintf("%s, %d tokens, %s", config.Limits.Cache, config.Limits.Pages*graph.PageTokens,
			humanize.IBytes(uint64(config.Limits.Pages*pageBytes))),
		"context", config.MaxLen,
	}
	return l, nil
}

// vet refuses, before its weights are downloaded, a model that could not be served.
func (c *serveCommand) vet(dir string) error {
	_, m, err := open(dir)
	if err == nil {
		_, _, err = c.fit(m) // unbound weights count as BF16, the smallest format
	}
	return err
}

func open(dir string) (*checkpoint.Checkpoint, *model.Model, error) {
	files, err := checkpoint.Open(dir)
	if err != nil {
		return nil, nil, err
	}
	m, err := model.Build(files.Config)
	return files, m, err
}

// fit sizes the engine for this machine.
func (c *serveCommand) fit(m *model.Model) (config engine.Config, pageBytes int, err error) {
	rows := int(c.MaxNumBatchedTokens)
	seqs := min(int(c.MaxNumSeqs), rows)
	// Scoring a prompt takes an output row for each token, even where few sequences may run.
	limits := backend.Limits{Rows: rows, Slots: seqs, Outputs: min(max(seqs, 64), rows), Cache: arith.BF16}
	if c.Dtype == "float32" {
		limits.Cache = arith.F32
	}
	demand := capacity.Demand{ModelLen: m.MaxLen, Seqs: seqs, MaxLen: int(c.MaxModelLen), CacheBytes: int(c.KVCacheMemoryBytes)}
	demand.Weights, demand.Activations, demand.Page = cpu.Footprint(m.Program, limits, int(c.Threads))
	available, err := capacity.Memory()
	if err != nil {
		return config, 0, err
	}
	plan, err := capacity.Fit(demand, available)
	limits.Pages = plan.Pages
	return engine.Config{Program: m.Program, Limits: limits, MaxLen: plan.MaxLen,
		PrefixCaching: c.EnablePrefixCaching, BusyRows: cpu.BusyRows}, demand.Page, err
}

func (c *serveCommand) describeWeights(p *graph.Program) string {
	var parts []string
	for _, format := range arith.Formats {
		if slices.ContainsFunc(p.Weights, func(w *graph.Weight) bool { return w.Format == format }) {
			parts = append(parts, format.String())
		}
	}
	if c.dummy() {
		parts = append(parts, "random")
	}
	return strings.Join(append(parts, humanize.IBytes(uint64(p.WeightBytes()))), ", ")
}
