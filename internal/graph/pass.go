package graph

import "slices"

// Pass names one of a program's lists of operations: the target model's, or one of the two that each drafter has.
//
// A step runs one drafter's DraftPass first, then TargetPass, and then every drafter's ExtendPass.
type Pass uint8

const (
	// TargetPass is Program.Ops.
	TargetPass Pass = 0
	// Passes is the number of passes. AllOps lists them in the order of their numbers.
	Passes Pass = 1 + 2*MaxDrafters
)

// ExtendPass returns the pass that is a drafter's Extend. drafter is an index in Program.Drafters.
func ExtendPass(drafter int) Pass { return Pass(1 + 2*drafter) }

// DraftPass returns the pass that is a drafter's Ops.
func DraftPass(drafter int) Pass { return ExtendPass(drafter) + 1 }

// Drafter returns the index of the drafter that has the pass, which must not be TargetPass.
func (p Pass) Drafter() int { return int(p-1) / 2 }

// Extends reports whether the pass is an ExtendPass.
func (p Pass) Extends() bool { return p%2 == 1 }

// Pass returns a pass's operations, or nil if the program lacks that pass.
func (p *Program) Pass(pass Pass) []Op {
	switch {
	case pass == TargetPass:
		return p.Ops
	case pass.Drafter() >= len(p.Drafters):
		return nil
	case pass.Extends():
		return p.Drafters[pass.Drafter()].Extend
	}
	return p.Drafters[pass.Drafter()].Ops
}

// AllOps returns the operations of every pass.
func (p *Program) AllOps() (all []Op) {
	for pass := range Passes {
		all = append(all, p.Pass(pass)...)
	}
	return all
}

// StateOps returns the operations of the passes that keep the program's states up to date. Each state has its
// operations here exactly once.
func (p *Program) StateOps() []Op {
	ops := slices.Clone(p.Ops)
	for _, d := range p.Drafters {
		ops = append(ops, d.Extend...)
	}
	return ops
}
