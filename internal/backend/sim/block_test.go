package sim

import (
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/graph"
)

func TestABlockDraftersLayersRunOnceOnTheWholeBlock(t *testing.T) {
	shape := conformance.BlockCases()[0].Shape
	p := shape.Program()
	shape.RecordBlockDrafter(p, conformance.DFlash)
	drafter := Drafter{Drafter: p.Drafters[0], DraftPass: NewPass(p, graph.DraftPass(0))}
	work := drafter.DraftPass.Work
	const teraflops = 1
	m := Model{Bus: 1, Drafter: drafter,
		Kernels: only(backend.MatmulKernel, Price{Terabytes: 1e9, Teraflops: teraflops})}
	rows := drafter.Block.Rows
	for drafts := 1; drafts < rows; drafts++ {
		seq := graph.Seq{Rows: 1, Outputs: 1, DeviceDrafts: drafts, Lookahead: rows - 1 - drafts}
		got := New(m, backend.Limits{Slots: 1}, 0).draftSeconds(&graph.Batch{Seqs: []graph.Seq{seq}})
		if want := float64(rows*work.RowFlops+drafts*work.OutputFlops) / (teraflops * 1e12); !near(got, want, 1e-3) {
			t.Errorf("%d drafts take %g s, want %g", drafts, got, want)
		}
	}
}
