package loader

import (
	"context"
	"crypto/sha256"
	"io"
	"iter"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/kvcache/disk"
	"lathe/internal/loader/sizing"
	"lathe/internal/parallel"
	"lathe/internal/replica"
)

// A worker is one data-parallel engine, with the resources that it runs on.
type worker struct {
	engine   *engine.Engine
	config   engine.Config
	executor backend.Executor
	// hostPages is the size of the host tier. It is smaller than planned if the memory could not all be pinned.
	hostPages int
	disk      *disk.Store    // may be nil
	vision    *engine.Vision // may be nil
}

type workers []worker

// startWorkers reads the weights onto the devices, and returns workers that have all but their engines. It also returns
// the hashes of what it loaded. v may be nil.
func (c *Config) startWorkers(ctx context.Context, d device, sized sizing.Result, v *Vision,
	log *slog.Logger) (workers, []programHash, error) {
	ranks, err := parallel.Split(sized.Model.Program, c.Sizing.Layout)
	if err != nil {
		return nil, nil, err
	}
	programs := ranks
	if v != nil {
		programs = append(slices.Clip(ranks), v.tower.Program)
	}
	makeInterruptible(ctx, programs)
	weights := c.watchWeights(programs)

	var workloads []cuda.Workload
	for _, p := range ranks {
		workloads = append(workloads, cuda.Workload{Program: p, Limits: sized.Limits})
	}
	if v != nil {
		workloads = append(workloads, cuda.Workload{Program: v.tower.Program, Limits: v.towerLimits(sized.Limits, d)})
	}
	if err := d.probe(ctx, workloads, log); err != nil {
		return nil, nil, err
	}

	all := make(workers, c.Engines)
	err = all.compile(d, ranks, sized.Limits, log)
	if err == nil && v != nil {
		err = all.compileTowers(d, engine.Vision{
			Program:    v.tower.Program,
			Limits:     v.towerLimits(sized.Limits, d),
			CacheBytes: c.Images.CacheBytes / 2 / len(all),
		}, log)
	}
	var hashes []programHash
	if err == nil {
		hashes, err = hashPrograms(weights, programs)
	}
	if err != nil {
		all.close()
		return nil, nil, err
	}

	identity := sync.OnceValues(func() ([sha256.Size]byte, error) {
		return c.diskIdentity(d, v, hashes, weights, ranks)
	})
	for n, hostPages := range d.pinHostTiers(sized.Limits.HostPages) {
		w := &all[n]
		w.hostPages = hostPages
		config := sized.Config
		config.Limits.HostPages = hostPages
		config.Vision = w.vision
		config.Experts = engine.NewExpertCache(config.Program, config.Limits)
		if c.DiskDir != "" {
			w.disk, err = c.openDiskTier(n, w.executor, config, identity, log)
			if err != nil {
				log.Warn("serving without the disk cache", "cause", err)
			} else {
				config.Disk = w.disk
			}
		}
		w.config = config
	}
	return all, hashes, nil
}

func makeInterruptible(ctx context.Context, programs []*graph.Program) {
	for _, p := range programs {
		for _, w := range p.Stored() {
			w.Data = interruptible{ctx, w.Data}
		}
	}
}

// interruptible makes the reads of a weight fail once its context ends, so that a signal stops a long load.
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

// compile gives every worker its executor, concurrently.
func (all workers) compile(d device, ranks []*graph.Program, limits backend.Limits, log *slog.Logger) error {
	var group errgroup.Group
	for n := range all {
		group.Go(func() (err error) {
			all[n].executor, err = d.compile(n, ranks, limits, log)
			return err
		})
	}
	return group.Wait()
}

// compileTowers gives every worker a copy of vision with an encoder of its own.
func (all workers) compileTowers(d device, vision engine.Vision, log *slog.Logger) error {
	for n := range all {
		encoder, err := d.compileTower(n, vision.Program, vision.Limits, log)
		if err != nil {
			return err
		}
		vision.Encoder = encoder
		all[n].vision = new(vision)
	}
	return nil
}

// asOneEngine returns the only engine, or a router over all of them.
func (all workers) asOneEngine() replica.Engine {
	if len(all) == 1 {
		return all[0].engine
	}
	var engines []replica.Engine
	for _, w := range all {
		engines = append(engines, w.engine)
	}
	var onDisk replica.OnDisk
	if all[0].disk != nil {
		onDisk = func(n int, key kvcache.Key) bool { return all[n].disk != nil && all[n].disk.Has(key) }
	}
	return replica.New(engines, onDisk)
}

func (all workers) run(ctx context.Context, failed func(error)) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, w := range all {
		group.Go(func() error {
			err := w.engine.Run(ctx)
			if err != nil {
				failed(err)
			}
			return err
		})
	}
	return group.Wait()
}

func (all workers) close() {
	var disks errgroup.Group
	for _, w := range all {
		if w.disk != nil {
			disks.Go(w.disk.Close)
		}
	}
	if err := disks.Wait(); err != nil {
		// A hung disk may still use the executors' host memory, so the executors stay open until the process ends.
		slog.Warn("stopping without the disk cache's last writes", "cause", err)
		return
	}
	for _, w := range all {
		if w.vision != nil {
			w.vision.Close()
		}
		if w.executor != nil {
			w.executor.Close()
		}
	}
}

// withoutPriorities gives every request the same priority.
type withoutPriorities struct{ replica.Engine }

func (e withoutPriorities) Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error) {
	r.Priority = 0
	return e.Engine.Submit(ctx, r)
}
