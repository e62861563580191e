package cuda

import (
	"unsafe"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// stepBuffers hold the kernel.Step on the device, and the tables that it points to.
type stepBuffers struct {
	step, rows, outputs, seeds, seqs, sampled, slots *buffer
	// tokens and pages have room for slotTokens tokens and slotPages page numbers for each slot. Those are the
	// main page table and then the window tables, with tablePages entries each.
	tokens, pages            *buffer
	slotTokens, slotPages    int
	tablePages, windowTables int
	// extendValues are the values of the drafters' Extend. Their output rows are listed in seeds, not in outputs.
	extendValues map[*graph.Value]bool
}

func newStepBuffers(m *memory, program *graph.Program, limits backend.Limits) stepBuffers {
	b := stepBuffers{
		step:         reserve[kernel.Step](m, 1),
		rows:         reserve[kernel.Row](m, limits.Rows),
		outputs:      reserve[kernel.Output](m, limits.Outputs),
		seeds:        reserve[kernel.Output](m, limits.Slots),
		seqs:         reserve[kernel.Seq](m, limits.Slots),
		sampled:      reserve[int32](m, limits.Outputs),
		slots:        reserve[kernel.Slot](m, limits.Slots),
		slotTokens:   limits.Context + 1,
		tablePages:   limits.Context/graph.PageTokens + 1,
		extendValues: map[*graph.Value]bool{},
	}
	groups, _ := program.CacheGroups()
	b.windowTables = groups.WindowTables
	b.slotPages = (1 + b.windowTables) * b.tablePages
	b.tokens = reserve[int32](m, limits.Slots*b.slotTokens)
	b.pages = reserve[int32](m, limits.Slots*b.slotPages)
	for _, d := range program.Drafters {
		for _, op := range d.Extend {
			_, out := op.Operands()
			b.extendValues[out] = true
		}
	}
	return b
}

// live returns the address of the field of kernel.Step that counts a value's rows in the running step.
func (b *stepBuffers) live(like *graph.Value) driver.Address {
	switch {
	case !like.OutputRowsOnly:
		return b.field(unsafe.Offsetof(kernel.Step{}.Rows))
	case b.extendValues[like]:
		return b.field(unsafe.Offsetof(kernel.Step{}.Seeds))
	}
	return b.field(unsafe.Offsetof(kernel.Step{}.Outputs))
}

func (b *stepBuffers) field(offset uintptr) driver.Address { return b.step.at + driver.Address(offset) }

// outputsOf returns the table that lists the rows of a value that has only output rows.
func (b *stepBuffers) outputsOf(v *graph.Value) *buffer {
	if b.extendValues[v] {
		return b.seeds
	}
	return b.outputs
}
