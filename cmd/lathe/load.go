package main

import (
	"context"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/checkpoint"
	"lathe/internal/checkpoint/hub"
	"lathe/internal/disk"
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
	disk     *disk.Store // may be nil
	summary  []any       // for the log
}

func (l *loaded) close() {
	// The disk uses the executor's memory, so a disk that hangs leaves both to the process's end.
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		if l.disk != nil {
			l.disk.Close()
		}
	}()
	select {
	case <-closed:
		l.executor.Close()
	case <-time.After(diskCloseTime):
	}
}

const diskCloseTime = 5 * time.Second

func (c *serveCommand) dummy() bool { return c.LoadFormat == "dummy" }

type withoutPriorities struct{ server.Engine }

func (e withoutPriorities) Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error) {
	r.Priority = 0
	return e.Engine.Submit(ctx, r)
}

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
func (c *serveCommand) load(ctx context.Context, d device, log *slog.Logger) (*loaded, error) {
	vet := func(dir string) error { return c.vet(dir, d) }
	dir, err := c.fetch(ctx, c.Model, hub.Options{Revision: c.Revision, SkipWeights: c.dummy(), Vet: vet}, log)
	if err != nil {
		return nil, err
	}
	files, m, err := c.open(dir)
	if err != nil {
		return nil, err
	}
	var weights *checkpoint.Weights
	if c.dummy() {
		m.Randomize()
	} else {
		if weights, err = files.Weights(); err != nil {
			return nil, err
		}
		defer weights.Close()
		if err := m.Bind(weights); err != nil {
			return nil, err
		}
	}
	sized, err := c.speculate(m, weights, d, log)
	if err != nil {
		return nil, err
	}
	config, err := c.complete(sized, d)
	if err != nil {
		return nil, err
	}
	pageBytes := sized.demand.Page
	if c.MaxModelLen == 0 && config.MaxLen < m.MaxLen {
		log.Warn("the cache cannot hold the model's whole context; serving a shorter one", "context", config.MaxLen, "model_context", m.MaxLen)
	}
	l := &loaded{Model: server.Model{Names: c.ServedModelName, Root: c.Model, MaxLen: config.MaxLen,
		Vocab: m.Program.Vocab(), PageTokens: graph.PageTokens, Recurrent: c.EnablePrefixCaching && m.Program.Cells().Count > 0}}
	if len(l.Names) == 0 {
		l.Names = []string{c.Model}
	}
	if err := c.loadText(ctx, files, &l.Model, log); err != nil {
		return nil, err
	}
	if l.Tokenizer.Size() > l.Vocab {
		log.Warn("the tokenizer has tokens that the model lacks; prompts with those will be refused", "tokenizer", l.Tokenizer.Size(), "vocab_size", l.Vocab)
	}
	debug.FreeOSMemory() // parsing left garbage that would otherwise add to the peak

	var digest weightDigest
	for _, w := range m.Program.Stored() {
		if w.Data = (interruptible{ctx, w.Data}); c.KVDiskCache != "" && fillsPages(m.Program, w) {
			digest.watch(w)
		}
	}
	if l.executor, err = d.compile(m.Program, config.Limits, log); err != nil {
		return nil, err
	}
	if c.KVDiskCache != "" {
		if l.disk, err = c.openDisk(l.executor, config, d, files.Config, &digest, log); err != nil {
			log.Warn("serving without the disk cache", "cause", err)
		} else {
			config.Disk = l.disk
		}
	}
	l.engine = engine.New(l.executor, config)
	if l.Engine = l.engine; c.SchedulingPolicy == "fcfs" {
		l.Engine = withoutPriorities{l.engine}
	}
	l.summary = []any{
		"model", l.Names[0], "architecture", m.Type, "weights", c.describeWeights(m.Program),
		"kernels", d.String(),
		"cache", fmt.Sprintf("%s, %d tokens, %s", config.Limits.Cache, config.Limits.Pages*graph.PageTokens,
			humanize.IBytes(uint64(config.Limits.Pages*pageBytes))),
		"context", config.MaxLen, "drafts", sized.drafts,
	}
	if pages := l.executor.StatePages(); pages > 0 {
		l.summary = append(l.summary, "state_per_sequence", humanize.IBytes(uint64(pages*pageBytes)))
	}
	if config.Limits.HostPages > 0 {
		l.summary = append(l.summary, "host_tier", humanize.IBytes(uint64(config.Limits.HostPages*pageBytes)))
	}
	if l.disk != nil {
		l.summary = append(l.summary, "disk_cache", humanize.IBytes(uint64(l.disk.Used()))+" of "+humanize.IBytes(uint64(c.KVDiskCacheBytes)))
	}
	return l, nil
}

// vet refuses, before its weights are downloaded, a model that could not be served.
func (c *serveCommand) vet(dir string, d device) error {
	_, m, err := c.open(dir)
	if err != nil {
		return err
	}
	m.Guess()
	sized, err := c.size(m, d, false)
	if err == nil {
		_, err = c.complete(sized, d)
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

// complete adds the settings that only serving has.
func (c *serveCommand) complete(s sizing, d device) (_ engine.Config, err error) {
	s.PrefixCaching, s.MaxRequests = c.EnablePrefixCaching, int(c.MaxNumQueuedReqs)
	s.StepTimeout = time.Duration(c.StepTimeout)
	s.Limits.HostPages, err = c.hostPages(s.Limits, s.demand, d.defaults())
	return s.Config, err
}

func (c *serveCommand) describeWeights(p *graph.Program) string {
	var parts []string
	for _, format := range arith.Formats {
		if slices.ContainsFunc(p.Weights, func(w *graph.Weight) bool { return w.Format == format && !w.Draft }) {
			parts = append(parts, format.String())
		}
	}
	if c.dummy() {
		parts = append(parts, "random")
	}
	return strings.Join(append(parts, humanize.IBytes(uint64(p.WeightBytes()))), ", ")
}
