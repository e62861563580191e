package loader

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"lathe/internal/backend"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/kvcache/disk"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
)

// hostTierPages returns the size of each engine's host tier.
func (c *Config) hostTierPages(sized sizing.Result, defaults sizing.Defaults) (int, error) {
	limits, demand := sized.Limits, sized.Demand
	if !c.PrefixCaching || demand.Page == 0 {
		return 0, nil
	}
	available, err := capacity.Memory()
	if err != nil {
		return 0, err
	}
	pages, err := c.Sizing.HostTierPages(sized, defaults, c.node(), available)
	if err != nil {
		return 0, err
	}
	if c.DiskDir != "" {
		// Pages pass through the host tier to and from the disk, so it must hold the pages of a few steps.
		pages = max(pages, 4*kvcache.PagesFor(limits.Rows)*demand.Groups.BlockPages()+64)
	}
	return pages, nil
}

// diskContents is the part of the disk tier's identity that comes from the checkpoint.
type diskContents struct {
	// settings are config.json, the scales of an FP8 KV cache, and the image processor's settings.
	settings []byte
	weights  weightDigest
}

// A weightDigest hashes weights while a back end reads them. Neither the order of the reads nor repeats change it.
type weightDigest struct {
	seen sync.Map
	sum  atomic.Uint64
}

// watch adds all later reads of w to the digest.
func (d *weightDigest) watch(w *graph.Weight) { w.Data = digestedWeight{w.Data, w.Name, d} }

type digestedWeight struct {
	io.ReaderAt
	name   string
	digest *weightDigest
}

func (w digestedWeight) ReadAt(p []byte, offset int64) (int, error) {
	n, err := w.ReaderAt.ReadAt(p, offset)
	hash := xxhash.Sum64(fmt.Append(nil, w.name, " ", offset, xxhash.Sum64(p[:n])))
	if _, repeated := w.digest.seen.LoadOrStore(hash, nil); !repeated {
		w.digest.sum.Add(hash)
	}
	return n, err
}

// affectsKVCache reports whether the cached pages depend on a weight. They depend on an MTP head's weights, since the
// head has KV cache of its own, but not on a self-drafter's 4-bit copies.
func affectsKVCache(p *graph.Program, w *graph.Weight) bool { return !w.Draft || p.Drafter.Lead() > 0 }

// openDiskTier opens one engine's disk tier, after the weights have been read. If there are several engines, each
// has a subfolder.
func (c *Config) openDiskTier(engineIndex int, e backend.Executor, config engine.Config, d device,
	contents *diskContents, log *slog.Logger) (*disk.Store, error) {
	if config.Limits.HostPages == 0 {
		return nil, errors.New("there is no host tier for its pages to pass through")
	}
	identity, err := c.diskIdentity(config, d, contents)
	if err != nil {
		return nil, err
	}
	dir := c.DiskDir
	if c.Engines > 1 {
		dir = filepath.Join(dir, fmt.Sprint("engine-", engineIndex))
	}
	return disk.Open(disk.Options{
		Dir:       dir,
		Bytes:     c.DiskBytes / c.Engines,
		Identity:  [sha256.Size]byte(identity),
		HostPage:  e.HostPage,
		HostPages: config.Limits.HostPages,
		Log:       log,
	})
}

// diskIdentity hashes everything that the bits of a page depend on: this very binary, the device, the layout, the KV
// cache's format, the model's settings and its weights. Pages that were written under another identity are not used.
func (c *Config) diskIdentity(config engine.Config, d device, contents *diskContents) ([]byte, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	binary, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer binary.Close()
	identity := sha256.New()
	if _, err := io.Copy(identity, binary); err != nil {
		return nil, err
	}
	fmt.Fprintf(identity, "%q %v %v %q %d %t", d.identity(), c.Sizing.Layout, config.Limits.Cache,
		contents.settings, contents.weights.sum.Load(), c.Source.RandomWeights)
	for _, w := range config.Program.Weights {
		if affectsKVCache(config.Program, w) {
			fmt.Fprint(identity, w.DType, w.Scheme)
		}
	}
	for _, op := range config.Program.Ops {
		if op, ok := op.(*graph.NGram); ok {
			fmt.Fprint(identity, *op.Multipliers, *op.Sizes, *op.Offsets)
		}
	}
	return identity.Sum(nil), nil
}
