package graph

import "testing"

func TestADraftersLMHeadIsFoundBehindElementwiseOperations(t *testing.T) {
	for name, c := range map[string]struct {
		finish  func(p *Program, logits *Value) *Value
		trimmed bool
	}{
		"direct": {func(_ *Program, x *Value) *Value { return x }, true},
		"scaled": {func(p *Program, x *Value) *Value { return p.Scale(p.Scale(x, 2), 3) }, true},
		// A norm reads every column, so none may be skipped.
		"normed": {func(p *Program, x *Value) *Value { return p.Norm(Norm{In: x, GroupSize: x.Width}) }, false},
	} {
		p := &Program{}
		table := p.Weight("table", Replicated, 8, 4)
		p.Sample(c.finish(p, p.Linear(p.GatherOutputRows(p.Embed(table, false)), table, nil)))
		p.RecordSelfDrafter()
		if got := p.Drafters[0].Ops[2].(*Linear).Trimmed; got != c.trimmed {
			t.Errorf("%s: Trimmed is %v", name, got)
		}
	}
}
