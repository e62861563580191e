package graph

import "reflect"

// CloneOp copies an operation, replaces each of its values v by value(v), and enters the copy in clones. If the
// operation refers to another operation, clones must already have the copy of that one.
func CloneOp(op Op, value func(*Value) *Value, clones map[Op]Op) Op {
	fields := reflect.New(reflect.TypeOf(op).Elem())
	fields.Elem().Set(reflect.ValueOf(op).Elem())
	clone := fields.Interface().(Op)
	Rewire(clone, value)
	Rewire(clone, func(old *TopKRouter) *TopKRouter { return clones[old].(*TopKRouter) })
	Rewire(clone, func(old *SparseIndexer) *SparseIndexer { return clones[old].(*SparseIndexer) })
	clones[op] = clone
	return clone
}

// Rewire replaces each non-nil field of type *T in an operation, including those of embedded structs.
func Rewire[T any](op Op, replace func(*T) *T) { rewire(reflect.ValueOf(op).Elem(), replace) }

func rewire[T any](fields reflect.Value, replace func(*T) *T) {
	for _, field := range fields.Fields() {
		if old, _ := field.Interface().(*T); old != nil {
			field.Set(reflect.ValueOf(replace(old)))
		} else if field.Kind() == reflect.Struct {
			rewire(field, replace)
		}
	}
}

// A copier records operations again, on new values but with the same weights and states.
type copier struct {
	*Program
	values map[*Value]*Value
	ops    map[Op]Op
	// selects makes the copies work on the output rows only.
	selects bool
	// allRows makes the copies work on every row.
	allRows bool
}

func (c *copier) copy(op Op) {
	if gather, ok := op.(*GatherOutputRows); ok && c.selects {
		c.values[gather.Out] = c.value(gather.In)
		return
	}
	if _, out := op.Operands(); out != nil {
		c.values[out] = c.Program.value(out.Width, out.OutputRowsOnly && !c.allRows || c.selects)
	}
	clone := CloneOp(op, c.value, c.ops)
	if router, ok := clone.(*TopKRouter); ok {
		router.ReportLayers = 0 // the copies are a drafter's, and only the target model's choices are reported
	}
	c.record(clone, true)
}

// value returns the copy of an original value.
func (c *copier) value(old *Value) *Value {
	if c.selects && !c.values[old].OutputRowsOnly {
		c.values[old] = c.GatherOutputRows(c.values[old])
	}
	return c.values[old]
}

// AllRows returns a value of the pass ops for every row. If the pass computes the value only for its output rows,
// AllRows records the operations between the GatherOutputRows and the value again.
func (p *Program) AllRows(ops []Op, v *Value) *Value {
	if !v.OutputRowsOnly {
		return v
	}
	c := copier{Program: p, values: map[*Value]*Value{}, ops: map[Op]Op{}, allRows: true}
	for _, op := range ops {
		if gather, ok := op.(*GatherOutputRows); ok {
			c.values[gather.Out] = gather.In
		} else if Rows(op).OutputRowsOnly {
			c.copy(op)
		}
		if c.values[v] != nil {
			break
		}
	}
	return c.values[v]
}
