package loader

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"lathe/internal/backend"
	"lathe/internal/engine"
	"lathe/internal/fingerprint"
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

// drafterHasKVCache reports whether the cached pages depend on a drafter's weights. Only a self-drafter has no KV cache
// of its own.
func drafterHasKVCache(p *graph.Program) bool { return len(p.StateOps()) > len(p.Ops) }

// openDiskTier opens one engine's disk tier, after the weights have been read. If there are several engines, each
// has a subfolder.
func (c *Config) openDiskTier(engineIndex int, e backend.Executor, config engine.Config,
	diskIdentity func() ([sha256.Size]byte, error), log *slog.Logger) (*disk.Store, error) {
	if config.Limits.HostPages == 0 {
		return nil, errors.New("there is no host tier for its pages to pass through")
	}
	identity, err := diskIdentity()
	if err != nil {
		return nil, err
	}
	dir := c.DiskDir
	if c.Engines > 1 {
		dir = filepath.Join(dir, fmt.Sprint("engine-", engineIndex))
	}
	hostPage := e.HostPage
	if config.Experts != nil {
		hostPage = func(n int32) [][]byte { return append(slices.Clip(e.HostPage(n)), config.Experts.HostPage(n)) }
	}
	return disk.Open(disk.Options{
		Dir:       dir,
		Bytes:     c.DiskBytes / c.Engines,
		Identity:  identity,
		HostPage:  hostPage,
		HostPages: config.Limits.HostPages,
		Log:       log,
	})
}

// diskIdentity hashes everything that the bits of a page depend on: this very binary, the device, the KV cache's
// format, the programs with their weights, the drafters that have KV cache, and the image processor. Pages that were
// written under another identity are not used. It is stricter than the fingerprint, since a page's layout may change
// while its numbers do not.
func (c *Config) diskIdentity(d device, v *Vision, programs []programHash, weights *fingerprint.Weights,
	ranks []*graph.Program) (none [sha256.Size]byte, _ error) {
	binary, err := hashOfBinary()
	if err != nil {
		return none, err
	}
	identity := sha256.New()
	identity.Write(binary)
	fmt.Fprintf(identity, "%q %v %x", d.identity(), c.Sizing.CacheDType, programs)
	if v != nil {
		fmt.Fprint(identity, fingerprint.Of(v.Processor.Settings()))
	}
	for _, p := range ranks {
		if !drafterHasKVCache(p) {
			continue
		}
		drafters, err := weights.Hash(p.StateOps()[len(p.Ops):])
		if err != nil {
			return none, err
		}
		identity.Write(drafters[:])
	}
	return [sha256.Size]byte(identity.Sum(nil)), nil
}

// hashOfBinary reads the file only once, because an upgrade may have replaced it by the time that a server wakes.
var hashOfBinary = sync.OnceValues(func() ([]byte, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	binary, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer binary.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, binary)
	return hash.Sum(nil), err
})
