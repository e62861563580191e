package plan

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/sim"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/loader/sizing"
	"lathe/internal/model"
	"lathe/internal/parallel"
)

// Config describes the model, the hardware and the load to make estimates for.
type Config struct {
	// ModelConfig is the text of the model's config.json.
	ModelConfig []byte
	// DrafterConfig is the config.json of a separate drafter, or nil.
	DrafterConfig []byte
	// GPU is a key of sim.GPUs, or cpu for this machine. GPUs is how many the node has.
	GPU  string
	GPUs int
	// Calibration, if not nil, describes the GPU in place of that key, and prices Lathe's kernels.
	Calibration *Calibration
	// HostMemory is the bytes that a server on GPUs may use on the host. Zero means DefaultHostMemory.
	HostMemory int
	// Sizing is as for a server, except that every number of ranks is tried if Layout.Ranks is zero.
	Sizing sizing.Options
	// DraftAcceptance is the chance that a draft token is accepted, given that the earlier ones were.
	DraftAcceptance float64
	Scenario        Scenario
	// Ablation also simulates the scheduler without each of its mechanisms, and without them all.
	Ablation bool
	// Progress may be nil.
	Progress *Progress
}

// DefaultHostMemory is the limit in deploy/kubernetes.yaml.
const DefaultHostMemory = 256 << 30

func (c Config) onCPU() bool { return c.GPU == "cpu" }

func (c Config) hardware() sim.Hardware {
	switch {
	case c.onCPU():
		return sim.Hardware{Name: "CPU"}
	case c.Calibration != nil:
		return c.Calibration.Hardware
	}
	return sim.GPUs[c.GPU]
}

func (c Config) hostMemory() (int, error) {
	if c.onCPU() {
		return capacity.Memory()
	}
	return cmp.Or(c.HostMemory, DefaultHostMemory), nil
}

// A simulatedGPU is one rank's GPU, as far as sizing goes.
type simulatedGPU struct {
	sim.Hardware
	ranks int
	// share is the part of its memory that may be used.
	share float64
}

func (g simulatedGPU) Defaults() sizing.Defaults { return sizing.GPUDefaults(g.Memory, g.Bandwidth) }

func (g simulatedGPU) Measure(p *graph.Program, limits backend.Limits, d *capacity.Demand) (_ int, err error) {
	d.GPU = true
	// A recent cuBLASLt has a grouped GEMM for Hopper and the B200, which needs scratch memory.
	card := &driver.Device{Capability: g.Capability, SMs: g.SMs, SharedBytes: g.SharedBytes,
		GroupedBLAS: g.Capability == 90 || g.Capability == 100}
	d.Footprint, err = cuda.Footprint(card, p, limits)
	return max(0, int(g.share*float64(g.Memory))-sizing.CUDAContextBytes(g.ranks)), err
}

// device returns one rank's device in the node n.
func (c Config) device(n sizing.Node) sizing.Device {
	if c.onCPU() {
		return sizing.NewCPU(0, n)
	}
	return simulatedGPU{c.hardware(), n.Ranks, c.Sizing.GPUShare()}
}

// A deployment is the model in one layout. Its Server simulates one of its engines.
type deployment struct {
	Server
	node sizing.Node
	// flags are those of lathe serve that give this layout.
	flags   string
	drafter string
	demand  capacity.Demand
	// hostMemory is the bytes that the node has for the host tier and for weights on the host.
	hostMemory int
	// openKernels are the baseline's.
	openKernels sim.Kernels
	// stats are nil until the scenario has been simulated with Lathe's scheduler and kernels.
	stats *Stats
	// err says why the layout cannot be used.
	err error
}

// cacheTokens returns the capacity of all the engines' KV caches together.
func (d deployment) cacheTokens() int {
	return d.node.Engines * d.Policy.Groups.Capacity(d.Policy.Limits.Pages, d.Policy.Limits.Context)
}

// buildModel gives the weights the formats that the config declares. Their random values are made only when read.
func (c Config) buildModel() (*model.Model, error) {
	m, err := model.Build(c.ModelConfig)
	if err != nil {
		return nil, err
	}
	m.Randomize()
	return m, nil
}

// deployments returns the layouts that the config allows, those with the most ranks first. At least one is usable.
func (c Config) deployments(log *slog.Logger) ([]deployment, error) {
	m, err := c.buildModel()
	if err != nil {
		return nil, err
	}
	c.Sizing.Speculation = c.Sizing.Speculation.Resolve(m, nil, log)
	var all []deployment
	for _, layout := range c.layouts(m) {
		options := c.Sizing
		options.Layout = layout
		d, err := c.deploy(options, log)
		d.err = err
		all = append(all, d)
	}
	if len(all) == 0 {
		engines := c.GPUs / cmp.Or(c.Sizing.Layout.Ranks, 1)
		return nil, fmt.Errorf("%d engines cannot share this workload evenly; raise --tensor-parallel-size", engines)
	}
	if !slices.ContainsFunc(all, func(d deployment) bool { return d.err == nil }) {
		return nil, c.Sizing.SuggestLayouts(all[0].err, m, all[0].node, c.device)
	}
	return all, nil
}

// layouts returns the layouts worth simulating, those with the most ranks first.
func (c Config) layouts(m *model.Model) []parallel.Layout {
	given := c.Sizing.Layout
	var layouts []parallel.Layout
	for _, ranks := range slices.Backward(parallel.Counts) {
		engines := c.GPUs / ranks
		if engines == 0 || given.Ranks != 0 && given.Ranks != ranks || !c.Scenario.dividesAmong(engines) {
			continue
		}
		layout := given
		layout.Ranks = ranks
		layouts = append(layouts, layout)
		// An MLA cache is either split by token or copied to every rank. The way that is not the default is tried too.
		options := c.Sizing
		options.Layout = layout
		if options.ChoosesContextRanks(m) {
			layout.Context = 1
			if options.DefaultLayout(m, c.device(sizing.Node{Engines: engines, Ranks: ranks})) == layout {
				layout.Context = ranks
			}
			layouts = append(layouts, layout)
		}
	}
	return layouts
}

func serveFlags(n sizing.Node, l parallel.Layout) string {
	flags := n.Flags()
	if l.Context > 0 && l.Ranks > 1 {
		flags += fmt.Sprint(" -dcp ", l.Context)
	}
	if l.WholeExperts && l.Ranks > 1 {
		flags += " -ep"
	}
	return flags
}

// deploy sizes the model in options.Layout. Even with an error, the result has its node and flags.
func (c Config) deploy(options sizing.Options, log *slog.Logger) (deployment, error) {
	d := deployment{node: sizing.Node{Engines: c.GPUs / options.Layout.Ranks, Ranks: options.Layout.Ranks}}
	d.flags = serveFlags(d.node, options.Layout)
	if c.GPUs > 1 {
		log = log.With("layout", d.flags)
	}
	if err := sizing.CheckLayout(options.Layout); err != nil {
		return d, err
	}
	m, err := c.buildModel()
	if err != nil {
		return d, err
	}
	device := c.device(d.node)
	options.Layout = options.DefaultLayout(m, device)
	target := sizing.Target{Model: m, Rebuild: c.buildModel}
	if c.DrafterConfig != nil {
		target.Drafter = &model.SeparateDrafter{Config: c.DrafterConfig}
	}
	// A simulation has one drafter, so no second is added.
	sized, err := options.SizeWithDrafter(target, device, log)
	if err != nil {
		return d, err
	}
	d.hostMemory, err = c.hostMemory()
	if err != nil {
		return d, err
	}
	sized.Limits.HostPages, err = c.hostTierPages(sized, d.node, d.hostMemory)
	if err != nil {
		return d, err
	}
	sized.PrefixCaching = true
	d.demand = sized.Demand
	d.drafter = sized.Drafter
	d.Policy = sized.Policy(d.demand.StatePages)

	p := sized.Program
	d.Model.Target = sim.NewPass(p, graph.TargetPass)
	d.Model.Cache = sized.Limits.Cache
	if len(p.Drafters) > 0 {
		d.Model.Drafter = sim.Drafter{
			Drafter:    p.Drafters[0],
			DraftPass:  sim.NewPass(p, graph.DraftPass(0)),
			ExtendPass: sim.NewPass(p, graph.ExtendPass(0)),
			Acceptance: c.DraftAcceptance,
		}
		d.Speculation = sized.Speculation
	}
	err = c.priceKernels(&d, device)
	return d, err
}

// hostTierPages sizes the host tier as lathe serve would on a host with some available bytes.
func (c Config) hostTierPages(sized sizing.Result, n sizing.Node, available int) (int, error) {
	const maxHostPages = 1 << 24 // the simulation keeps a record of each page
	if err := sizing.CheckHostWeights(n.Devices()*sized.Demand.Host, available); err != nil && !c.onCPU() {
		return 0, fmt.Errorf("%w; raise --host-memory", err)
	}
	pages, err := c.Sizing.HostTierPages(sized, c.device(n).Defaults(), n, available)
	if err != nil && !c.onCPU() {
		return 0, fmt.Errorf("%w, or raise --host-memory", err)
	}
	return min(pages, maxHostPages), err
}

// priceKernels gives a deployment Lathe's kernels and the baseline's. On the CPU, both are this machine's.
func (c Config) priceKernels(d *deployment, device sizing.Device) error {
	if cpu, ok := device.(sizing.CPU); ok {
		withoutDrafter, err := c.buildModel()
		if err != nil {
			return err
		}
		d.Model.Kernels, d.Model.Bus, err = MeasureCPU(withoutDrafter.Program, d.Model.Cache, cpu.Options)
		d.openKernels = d.Model.Kernels
		return err
	}
	hardware := c.hardware()
	d.Model.Bus = hardware.Bus
	d.Model.Kernels = sim.EstimatedKernels(hardware, d.node.Ranks)
	if c.Calibration != nil {
		d.Model.Kernels = d.Model.Kernels.Calibrated(hardware, c.Calibration.Timings)
	}
	d.openKernels = sim.OpenKernels(hardware, d.node.Ranks)
	return nil
}
