package graph

import "fmt"

// The methods in this file record a program. Shapes that disagree are a bug in the model, which
// has checked its configuration by now, so they panic.

// Weight declares a tensor.
func (p *Program) Weight(name string, shard Shard, shape ...int) *Weight {
	w := &Weight{Name: name, Shape: shape, Shard: shard}
	p.Weights = append(p.Weights, w)
	return w
}

// State declares what a layer keeps between steps.
func (p *Program) State(kind StateKind, heads, width int) *State {
	s := &State{ID: len(p.States), Kind: kind, Heads: heads, Width: width}
	p.States = append(p.States, s)
	return s
}

// Embed records an Embed.
func (p *Program) Embed(table *Weight) *Value {
	return p.record(&Embed{table, p.value(table.Shape[1], false)}, true)
}

// Norm records a Norm.
func (p *Program) Norm(x *Value, scale *Weight, eps float32) *Value {
	return p.record(&Norm{x, scale, eps, p.like(x)}, x.Width%scale.Len() == 0)
}

// Linear records a Linear. bias may be nil.
func (p *Program) Linear(x *Value, matrix, bias *Weight) *Value {
	out := p.value(matrix.Shape[0], x.Selected)
	return p.record(&Linear{x, matrix, bias, out}, matrix.Shape[1] == x.Width && (bias == nil || bias.Len() == out.Width))
}

// Add records an Add.
func (p *Program) Add(a, b *Value) *Value {
	return p.record(&Add{a, b, p.like(a)}, alike(a, b))
}

// SwiGLU records a SwiGLU.
func (p *Program) SwiGLU(gate, up *Value) *Value {
	return p.record(&SwiGLU{gate, up, p.like(gate)}, alike(gate, up))
}

// Rotary records a Rotary.
func (p *Program) Rotary(x *Value, rope *Rope) *Value {
	fits := !x.Selected && x.Width%rope.HeadDim == 0 && 2*len(rope.Freqs) <= rope.HeadDim
	return p.record(&Rotary{x, rope, p.like(x)}, fits)
}

// Attention records an Attention over heads of width dim, and declares its cache.
func (p *Program) Attention(q, k, v *Value, dim int, scale float32) *Value {
	cache := p.State(PerToken, k.Width/dim, 2*dim)
	fits := !q.Selected && !k.Selected && alike(k, v) && k.Width%dim == 0 && q.Width%k.Width == 0
	return p.record(&Attention{q, k, v, cache, scale, p.like(q)}, fits)
}

// Select records a Select.
func (p *Program) Select(x *Value) *Value {
	return p.record(&Select{x, p.value(x.Width, true)}, !x.Selected)
}

// Sample records the Sample that ends the program.
func (p *Program) Sample(logits *Value) {
	p.record(&Sample{logits}, logits.Selected)
}

func (p *Program) record(op Op, fits bool) *Value {
	if !fits {
		panic(fmt.Sprintf("graph: the operands of operation %d, %T, do not fit", len(p.Ops), op))
	}
	p.Ops = append(p.Ops, op)
	_, out := op.Operands()
	return out
}

func (p *Program) value(width int, selected bool) *Value {
	v := &Value{ID: len(p.Values), Width: width, Selected: selected}
	p.Values = append(p.Values, v)
	return v
}

func (p *Program) like(x *Value) *Value { return p.value(x.Width, x.Selected) }

func alike(a, b *Value) bool { return a.Width == b.Width && a.Selected == b.Selected }
