package cuda

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/natefinch/atomic"
	"golang.org/x/sync/errgroup"

	"lathe/internal/backend"
	"lathe/internal/graph"
)

// DefaultFastKernelTimeout is about a thousand times what a fast kernel should take on one of a probe's trials. It
// leaves room for a card that other programs share, and for a library that loads its kernels on first use.
const DefaultFastKernelTimeout = 30 * time.Second

// GuardOptions configure a Guard.
type GuardOptions struct {
	// Timeout is how long one run of a fast kernel may take before it counts as hung. Compiling does not count.
	// Zero means DefaultFastKernelTimeout.
	Timeout time.Duration
	// Cache keeps the verdicts beside the compiled kernels, and uses those that it finds there.
	Cache bool
	// Revoked lists the families that a previous process passed to Restart.
	Revoked []string
	// Restart is called if a family passes its probes and then fails while the tuner runs it. By then other ranks may
	// have captured the family in their CUDA graphs, and the GPU may be hung or its context lost. Restart should
	// therefore replace the process with one that has these families as Revoked. It returns only if it cannot.
	Restart func(revoked []string) error
}

// A Guard keeps a process from loading or running a fast kernel until that kernel has given its twin's bits in a child
// process. Only a child can try a kernel safely: a fault destroys the CUDA context, and a hang cannot be interrupted.
//
// A family that fails on one layer is refused for all. One Guard serves all the ranks, engines and towers of a server,
// so they fall back together. Programs may be compiled concurrently, once every call of Probe has returned.
type Guard struct {
	GuardOptions
	log *slog.Logger

	verdicts map[string]verdict // by the file that keeps them
	files    map[string][]string
	// refusals says why each family that is not used has been refused.
	refusals map[string]string
	// unsettled has the refused families whose probes could not finish, for a reason that says nothing about them.
	unsettled map[string]bool
	revoking  sync.Mutex
	cards     sync.Map // the identity of each *GPU
}

// A probe is one family on one layer.
type probe struct {
	Family string
	Layer  layerDescription
}

func (p probe) encode() string {
	text, _ := json.Marshal(p) // a description has only finite numbers
	return string(text)
}

// A verdict is the result of a probe.
type verdict struct {
	// Refusal says how a kernel failed. It is empty if none did.
	Refusal string
	// Passed identifies the kernels that gave their twin's bits.
	Passed []string
	// Dropped counts a library's algorithms with other bits. They are no fault, since it promises no order of sums.
	Dropped int
}

// NewGuard returns a guard that allows no fast kernel yet.
func NewGuard(o GuardOptions, log *slog.Logger) *Guard {
	o.Timeout = cmp.Or(o.Timeout, DefaultFastKernelTimeout)
	return &Guard{GuardOptions: o, log: log, verdicts: map[string]verdict{}, files: map[string][]string{},
		refusals: map[string]string{}, unsettled: map[string]bool{}}
}

// A Workload is a program, with the limits that it will be compiled for.
type Workload struct {
	Program *graph.Program
	Limits  backend.Limits
}

// Probe gets a verdict for every fast kernel that some workloads could use on a kind of card. It reads no weight. A
// failing kernel is logged and refused. Probe itself fails only if a program cannot be planned, or if ctx ends.
func (g *Guard) Probe(ctx context.Context, gpu *GPU, workloads ...Workload) error {
	found := make([][]probe, len(workloads))
	var planning errgroup.Group
	for i, w := range workloads {
		planning.Go(func() error {
			p, err := newPlan(gpu.Device, w.Program, w.Limits, Options{})
			if err != nil {
				return err
			}
			for _, c := range p.choices {
				found[i] = append(found[i], c.probes(p)...)
			}
			return nil
		})
	}
	if err := planning.Wait(); err != nil {
		return err
	}
	families := map[string][]probe{}
	seen := map[string]bool{}
	for _, p := range slices.Concat(found...) {
		if text := p.encode(); !seen[text] {
			seen[text] = true
			families[p.Family] = append(families[p.Family], p)
		}
	}
	for _, family := range slices.Sorted(maps.Keys(families)) {
		if g.refusals[family] == "" {
			g.probeFamily(ctx, gpu, family, families[family])
		}
	}
	return context.Cause(ctx)
}

const refusedMessage = "a fast kernel failed on this GPU, so its slower twin serves instead; replies are unchanged"

// probeFamily starts one child for all the probes that have no verdict, unless the family has already failed another.
func (g *Guard) probeFamily(ctx context.Context, gpu *GPU, family string, probes []probe) {
	var missing []probe
	for _, p := range probes {
		file := g.fileOf(gpu, p)
		g.files[family] = append(g.files[family], file)
		if !g.restore(file) {
			missing = append(missing, p)
		}
	}
	if g.refuseIfFailed(family) {
		return
	}
	if slices.Contains(g.Revoked, family) { // its verdict could not be cached
		g.refusals[family] = "it failed before the server restarted"
		g.log.Warn(refusedMessage, "family", family, "cause", g.refusals[family])
		return
	}
	if len(missing) > 0 {
		g.log.Info("comparing a fast kernel with its twin in a child process", "family", family, "layers", len(missing))
		verdicts, err := runChild(ctx, gpu, missing, g.Timeout)
		for i, v := range verdicts {
			file := g.fileOf(gpu, missing[i])
			g.verdicts[file] = v
			g.save(file, v)
		}
		if ctx.Err() != nil || g.refuseIfFailed(family) {
			return
		}
		if err != nil {
			g.refusals[family] = err.Error()
			g.unsettled[family] = true
			g.log.Warn("a fast kernel could not be probed, so its slower twin serves until the next start",
				"family", family, "cause", err)
			return
		}
	}
	if outcome := g.Outcome(family); outcome.Status == Refused {
		g.log.Info(refusedMessage, "family", family, "cause", outcome.Cause)
	}
}

func (g *Guard) refuseIfFailed(family string) bool {
	for _, file := range g.files[family] {
		if refusal := g.verdicts[file].Refusal; refusal != "" {
			g.refusals[family] = refusal
			fields := []any{"family", family, "cause", refusal}
			if _, err := os.Stat(file); err == nil {
				fields = append(fields, "to_retry_delete", file)
			}
			g.log.Warn(refusedMessage, fields...)
			return true
		}
	}
	return false
}

// passed identifies the kernels that have passed a probe. A nil guard has passed none.
func (g *Guard) passed(gpu *GPU, p probe) []string {
	if g == nil || len(g.files[p.Family]) == 0 || g.refusals[p.Family] != "" {
		return nil
	}
	return g.verdicts[g.fileOf(gpu, p)].Passed
}

// revoke refuses a family that has failed in this process, and restarts the process. It returns only if it cannot.
func (g *Guard) revoke(family, cause string) error {
	g.revoking.Lock()
	defer g.revoking.Unlock()
	g.save(g.files[family][0], verdict{Refusal: cause}) // one refusal is enough for the whole family
	failure := fmt.Errorf("the %s kernel passed its probe, but then %s", family, cause)
	if g.Restart == nil {
		return failure
	}
	g.log.Warn("a fast kernel passed its probe and then failed; restarting with its slower twin",
		"family", family, "cause", cause)
	err := g.Restart(append(slices.Clip(g.Revoked), family))
	return fmt.Errorf("%w, and the server could not restart (%w); start it again", failure, err)
}

// A FamilyStatus says whether a family of fast kernels may serve. The values are stored in reports.
type FamilyStatus string

// The statuses.
const (
	// InUse families have passed. The tuner uses them wherever they are the fastest.
	InUse   FamilyStatus = "in use"
	Refused FamilyStatus = "refused"
	// NotProbed means that the child could not start, could not open the GPU, or ran out of memory.
	NotProbed FamilyStatus = "not probed"
	// Unsupported means that the family serves no probed layer with this card and these libraries.
	Unsupported FamilyStatus = "not for this card"
)

// An Outcome is what a guard has found out about a family.
type Outcome struct {
	Family string       `json:"family"`
	Status FamilyStatus `json:"status"`
	Cause  string       `json:"cause,omitempty"`
	// Layers counts the distinct layers on which a family that is in use has passed.
	Layers int `json:"layers,omitempty"`
}

// Outcome sums up a family's probes so far.
func (g *Guard) Outcome(family string) Outcome {
	if g.unsettled[family] {
		return Outcome{Family: family, Status: NotProbed, Cause: g.refusals[family]}
	}
	if cause := g.refusals[family]; cause != "" {
		return Outcome{Family: family, Status: Refused, Cause: cause}
	}
	layers, dropped := 0, 0
	for _, file := range slices.Compact(slices.Sorted(slices.Values(g.files[family]))) {
		layers += min(1, len(g.verdicts[file].Passed))
		dropped += g.verdicts[file].Dropped
	}
	switch {
	case layers > 0:
		return Outcome{Family: family, Status: InUse, Layers: layers}
	case dropped > 0:
		return Outcome{Family: family, Status: Refused, Cause: "none of its algorithms gives its twin's bits"}
	}
	return Outcome{Family: family, Status: Unsupported}
}

// fileOf returns the file for a probe's verdict. Its name covers all that the verdict depends on.
func (g *Guard) fileOf(gpu *GPU, p probe) string {
	card, known := g.cards.Load(gpu)
	if !known {
		card = gpu.probeIdentity()
		g.cards.Store(gpu, card)
	}
	key := sha256.Sum256(fmt.Appendln(nil, card, p.encode()))
	name := fmt.Sprintf("%x.json", key[:16])
	if !g.Cache || gpu.builder.CacheDir == "" {
		return name
	}
	return filepath.Join(filepath.Dir(gpu.builder.CacheDir), "verdicts", name)
}

// probeIdentity covers the card, the driver, the compiler, the libraries and the kernels' source. It also covers the
// binary, which has the code that launches the kernels and that probes them.
func (g *GPU) probeIdentity() string { return fmt.Sprintln(g.platform(), binaryHash()) }

var binaryHash = sync.OnceValue(func() uint64 {
	hash := xxhash.New()
	if file, err := os.Open("/proc/self/exe"); err == nil {
		defer file.Close()
		_, _ = io.Copy(hash, file) // a partial hash only misses the cache
	}
	return hash.Sum64()
})

// A storedVerdict is a verdict's file. The checksum shows any damage that still leaves valid JSON.
type storedVerdict struct {
	Verdict  verdict
	Checksum string
}

func (v verdict) checksum(file string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%s %#v", filepath.Base(file), v)))
}

func isCached(file string) bool { return filepath.Base(file) != file }

// restore reports whether a verdict is known, or could be read from its file.
func (g *Guard) restore(file string) bool {
	if _, known := g.verdicts[file]; known || !isCached(file) {
		return known
	}
	var stored storedVerdict
	text, err := os.ReadFile(file)
	if err != nil || json.Unmarshal(text, &stored) != nil || stored.Checksum != stored.Verdict.checksum(file) {
		return false
	}
	g.verdicts[file] = stored.Verdict
	return true
}

// save writes a verdict's file. If that fails, the next start only probes again.
func (g *Guard) save(file string, v verdict) {
	if !isCached(file) {
		return
	}
	v.Refusal = strings.ToValidUTF8(v.Refusal, "") // JSON would change it, and so the checksum
	text, err := json.Marshal(storedVerdict{v, v.checksum(file)})
	if errors.Join(err, os.MkdirAll(filepath.Dir(file), 0o700)) == nil {
		_ = atomic.WriteFile(file, bytes.NewReader(text))
	}
}
