package cuda

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/group"
	"lathe/internal/graph"
)

// Ranks are the GPUs of one tensor-parallel model. Together they serve one executor.
type Ranks struct {
	GPUs []*GPU
	// Executors has each rank's executor, once Compile has run.
	Executors []*Executor
	mesh      *driver.Mesh // nil if there is one GPU
	// abandoned is nil unless Compile has failed on several GPUs. It is closed once no rank uses its GPU.
	abandoned chan struct{}
}

// OpenRanks opens count GPUs, from number first on, and connects them.
func OpenRanks(first, count int) (_ *Ranks, err error) {
	r := &Ranks{}
	defer func() {
		if err != nil {
			r.Close()
		}
	}()
	var devices []*driver.Device
	for n := range count {
		g, err := OpenNumber(first + n)
		if err != nil {
			return nil, err
		}
		r.GPUs = append(r.GPUs, g)
		devices = append(devices, g.Device)
		if g.Identity() != r.GPUs[0].Identity() {
			return nil, fmt.Errorf("GPU %d is a %s and GPU %d a %s, which may round differently; "+
				"choose GPUs of one kind with CUDA_VISIBLE_DEVICES",
				first, r.GPUs[0].Name, first+n, g.Name)
		}
	}
	if count == 1 {
		return r, nil
	}
	r.mesh, err = driver.Connect(devices)
	if errors.Is(err, driver.ErrConnectTimeout) {
		r.GPUs = nil // closing the GPUs could hang
	}
	if err != nil {
		return nil, err
	}
	for n, g := range r.GPUs {
		g.link = r.mesh.Links[n]
	}
	return r, nil
}

// Compile compiles one program on each GPU, and returns an executor that drives them all. timeout is as in
// group.Options.
func (r *Ranks) Compile(programs []*graph.Program, limits backend.Limits, o Options,
	timeout time.Duration) (backend.Executor, error) {
	o.CustomAllReduce = o.CustomAllReduce && r.mesh != nil
	if o.CustomAllReduce {
		if err := r.openMailboxes(); err != nil {
			return nil, err
		}
	}
	options := slices.Repeat([]Options{o}, len(programs))
	executors := make([]*Executor, len(programs))
	for n := 1; o.Shuffle != nil && n < len(options); n++ {
		options[n].Shuffle = rand.New(rand.NewPCG(o.Shuffle.Uint64(), 0))
	}
	if r.mesh != nil {
		need, err := Footprint(r.GPUs[0].Device, programs[0], limits)
		if err != nil {
			return nil, err
		}
		tier := newHostTier(r.GPUs, limits, need.Page, o.Log)
		tier.pinWhileLoading()
		for n := range options {
			options[n].host = hostShare{hostTier: tier, rank: n}
		}
	}
	abandoned := make(chan struct{})
	e, err := group.Compile(group.Options{Ranks: len(programs), Break: r.abort, Timeout: timeout,
		Abandoned: func() { close(abandoned) },
		Compile: func(n int) (_ backend.Executor, err error) {
			executors[n], err = r.GPUs[n].Compile(programs[n], limits, options[n])
			if err != nil {
				return nil, err
			}
			return executors[n], nil
		}})
	if err != nil {
		if tier := options[0].host.hostTier; tier != nil {
			tier.discard()
			r.abandoned = abandoned
		}
		return nil, err
	}
	r.Executors = executors
	if !o.PinLater {
		r.PinHostTiers()
	}
	return e, nil
}

// PinHostTiers returns the most pages that the host tier can have. Several ranks first finish pinning their tier,
// because they cannot pin during steps: pinning may wait for every GPU to be idle, and a GPU in a collective is not. A
// lone GPU pins its tier in the background, as the tier fills.
func (r *Ranks) PinHostTiers() (pages int) {
	tier := r.Executors[0].host.hostTier
	if r.mesh != nil {
		return tier.finishPinning()
	}
	tier.pinOnDemand()
	return tier.pages
}

// Close must be called after the executor is closed. After an error, a rank may still be inside the driver, so Close
// then leaves everything to the end of the process.
func (r *Ranks) Close() {
	if r.mesh != nil && !r.mesh.Close() {
		return
	}
	for _, g := range r.GPUs {
		g.Close()
	}
}

// Discard is Close for a process that goes on. After a failed Compile it frees the GPUs as soon as that is safe, and
// waits for that only briefly, since a rank or NCCL may hang.
func (r *Ranks) Discard() {
	if r.abandoned == nil {
		r.Close()
		return
	}
	freed := make(chan struct{})
	go func() {
		defer close(freed)
		<-r.abandoned
		r.abort()
		for _, g := range r.GPUs {
			g.Close()
		}
	}()
	select {
	case <-freed:
	case <-time.After(2 * time.Second):
	}
}
