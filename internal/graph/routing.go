package graph

import "slices"

// Routing is the shape of the routed experts that a program reports: [Layers, TopK] expert numbers for each token,
// best first. As in vLLM, a layer without a router has zeros.
type Routing struct{ Layers, TopK, Experts int }

// Width returns how many expert numbers a token has.
func (r Routing) Width() int { return r.Layers * r.TopK }

// Routing returns the shape of SeqResult.Experts. It is zero unless ReportRouting has been called.
func (p *Program) Routing() Routing {
	for _, op := range p.Ops {
		if router, ok := op.(*TopKRouter); ok && router.ReportLayers > 0 {
			return Routing{Layers: router.ReportLayers, TopK: router.TopK, Experts: router.In.Width}
		}
	}
	return Routing{}
}

// ReportRouting makes the target model's routers report their choices. layerOf has the layer of each router, and the
// routers must be alike. No logit changes.
func (p *Program) ReportRouting(layers int, layerOf map[*TopKRouter]int) {
	for router, layer := range layerOf {
		router.ReportLayers = layers
		router.Layer = layer
		if router.In.OutputRowsOnly {
			p.gatherLast()
		}
	}
}

// gatherLast moves the GatherOutputRows to the LM head's input. Some models drop the other rows before their last MLP,
// whose router would then never see most of a prompt.
func (p *Program) gatherLast() {
	from := slices.IndexFunc(p.Ops, func(op Op) bool {
		_, ok := op.(*GatherOutputRows)
		return ok
	})
	gather := p.Ops[from].(*GatherOutputRows)
	head := lmHead(p.Ops)
	to := slices.Index(p.Ops, Op(head)) - 1
	copy(p.Ops[from:to], p.Ops[from+1:])
	for _, op := range p.Ops[from:to] {
		Rewire(op, func(v *Value) *Value {
			if v == gather.Out {
				return gather.In
			}
			v.OutputRowsOnly = false
			return v
		})
	}
	p.Ops[to] = gather
	gather.In = head.In
	gather.Out.Width = head.In.Width
	head.In = gather.Out
}
