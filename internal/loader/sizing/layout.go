package sizing

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/parallel"
)

// A Node is all the devices of a server: data-parallel engines, each with the same number of tensor-parallel ranks.
type Node struct{ Engines, Ranks int }

// Devices returns the number of ranks in all the engines together.
func (n Node) Devices() int { return n.Engines * n.Ranks }

// Flags returns the flags of lathe serve that ask for this node.
func (n Node) Flags() string {
	if n.Engines == 1 {
		return fmt.Sprint("-tp ", n.Ranks)
	}
	return fmt.Sprintf("-tp %d -dp %d", n.Ranks, n.Engines)
}

// CheckGPUs refuses a node that has more devices than there are GPUs.
func (n Node) CheckGPUs(gpus int) error {
	if n.Devices() <= gpus {
		return nil
	}
	var layouts []string
	for _, ranks := range parallel.Counts {
		if ranks <= gpus {
			layouts = append(layouts, fmt.Sprintf("-tp %d with -dp up to %d", ranks, gpus/ranks))
		}
	}
	return fmt.Errorf("--tensor-parallel-size %d and --data-parallel-size %d need %d GPUs, "+
		"and CUDA_VISIBLE_DEVICES leaves %d; use %s", n.Ranks, n.Engines, n.Devices(), gpus,
		strings.Join(layouts, ", or "))
}

// CheckLayout refuses a layout that no model could have.
func CheckLayout(l parallel.Layout) error {
	switch {
	case !slices.Contains(parallel.Counts, l.Ranks):
		return errors.New("--tensor-parallel-size must be 1, 2, 4 or 8")
	case l.Context > 0 && l.Ranks%l.Context != 0:
		return fmt.Errorf("--decode-context-parallel-size must divide --tensor-parallel-size, which is %d", l.Ranks)
	}
	return nil
}

// A TooFewRanksError says that a model does not fit on one engine's devices, but would if the engines were larger.
type TooFewRanksError struct {
	error
	// Widest is the layout of the same devices that has the most ranks, and fits.
	Widest Node
}

// SuggestLayouts takes the error from sizing m on the node n. If m would fit in other layouts of the same devices, it
// returns a TooFewRanksError that names them. deviceIn returns one of those devices as it would be in another layout.
func (o Options) SuggestLayouts(cause error, m *model.Model, n Node, deviceIn func(Node) Device) error {
	var layouts []string
	var widest Node
	for _, ranks := range slices.Backward(parallel.Counts) {
		wider := Node{Engines: n.Devices() / ranks, Ranks: ranks}
		if ranks <= n.Ranks || wider.Engines == 0 {
			continue
		}
		o.Layout.Ranks = ranks
		if _, err := o.Size(m, deviceIn(wider)); err == nil {
			layouts = append(layouts, wider.Flags())
			widest = cmp.Or(widest, wider)
		}
	}
	if len(layouts) == 0 {
		return cause
	}
	reason := cause.Error()
	if errors.Is(cause, capacity.ErrNoRoom) {
		reason, _, _ = strings.Cut(reason, ";") // the rest suggests a smaller model
	}
	err := fmt.Errorf("%s; each data-parallel engine holds the whole model, so in place of %s use %s, which would fit",
		reason, n.Flags(), strings.Join(layouts, " or "))
	return TooFewRanksError{err, widest}
}
