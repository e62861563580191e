package graph

// KVScales are a layer's scales for an FP8 KV cache. The cache holds each key divided by Key, and each value divided by
// Value. In MLA the keys are the values, so only Key counts.
type KVScales struct{ Key, Value float32 }

// ScaleKVCache gives the attention layers of every pass the scales of their caches, and leaves the other layers alone.
//
// It surrounds each layer by Scale operations, so that back ends need know nothing of the scales, and layers still
// share their specs. The queries make up for the keys' scale, and the output for the values'.
func (p *Program) ScaleKVCache(scales map[*State]KVScales) {
	rewrite := func(ops []Op) []Op {
		return p.recordApart(func() {
			for _, op := range ops {
				if layer, ok := op.(*Attention); ok && scales[layer.Cache] != (KVScales{}) {
					p.recordScaled(layer, scales[layer.Cache])
				} else {
					p.record(op, true)
				}
			}
		})
	}
	p.Ops = rewrite(p.Ops)
	for _, d := range p.Drafters {
		d.Ops = rewrite(d.Ops)
		d.Extend = rewrite(d.Extend)
	}
}

func (p *Program) recordScaled(layer *Attention, scales KVScales) {
	layer.Q = p.Scale(layer.Q, scales.Key)
	layer.K = p.Scale(layer.K, 1/scales.Key)
	if layer.Latent {
		scales.Value = scales.Key
	} else {
		layer.V = p.Scale(layer.V, 1/scales.Value)
	}
	p.record(layer, true)
	if scales.Value != 1 {
		out := layer.Out // later operations read this value
		layer.Out = p.like(out)
		p.record(&Scale{In: layer.Out, Factor: scales.Value, Out: out}, true)
	}
}
