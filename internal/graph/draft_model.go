package graph

import "slices"

// RecordDraftModel gives the program a smaller model as a drafter. The program takes over that model's weights and
// states, so the model must not be used again. The two must have the same vocabulary.
func (p *Program) RecordDraftModel(model *Program) {
	for _, w := range model.Weights {
		w.Draft = true
		p.Weights = append(p.Weights, w)
	}
	for _, s := range model.States {
		s.ID = len(p.States)
		p.States = append(p.States, s)
	}

	// A draft model sees an image only as its placeholder tokens, because the embeddings are the target model's.
	copyOps := func(ops []Op) (*copier, []Op) {
		c := &copier{Program: p, values: map[*Value]*Value{}, ops: map[Op]Op{}}
		return c, p.recordApart(func() {
			for _, op := range ops {
				if features, ok := op.(*AddImageFeatures); ok {
					c.values[features.Out] = c.value(features.In)
					continue
				}
				c.copy(op)
				if embed, ok := c.ops[op].(*Embed); ok {
					embed.TokensOnly = true
				}
			}
		})
	}
	last := len(model.Ops) - 1
	c, ops := copyOps(model.Ops[:last])
	ops = append(ops, &DraftSample{Logits: c.value(model.Ops[last].(*Sample).Logits)})
	_, extend := copyOps(model.Ops[:lastStateful(model.Ops)+1])
	p.addDrafter(&Drafter{Kind: DraftModel, Ops: ops, Extend: extend})
}

// lastStateful returns the index of the last operation that has state, or -1 if there is none.
func lastStateful(ops []Op) int {
	for i, op := range slices.Backward(ops) {
		if op.Traits().State != nil {
			return i
		}
	}
	return -1
}
