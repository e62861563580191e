package graph

import "reflect"

// A copier records operations again, on new values but with the same weights and states.
type copier struct {
	*Program
	values map[*Value]*Value
	ops    map[any]Op
	// selects makes the copies work on the output rows alone.
	selects bool
}

func (c *copier) copy(op Op) {
	if pick, ok := op.(*Select); ok && c.selects {
		c.values[pick.Out] = c.value(pick.In)
		return
	}
	if _, out := op.Operands(); out != nil {
		c.values[out] = c.Program.value(out.Width, out.Selected || c.selects)
	}
	twin := reflect.New(reflect.TypeOf(op).Elem())
	twin.Elem().Set(reflect.ValueOf(op).Elem())
	c.rewire(twin.Elem())
	c.ops[op] = twin.Interface().(Op)
	c.record(c.ops[op], true)
}

func (c *copier) rewire(op reflect.Value) {
	for i := range op.NumField() {
		field := op.Field(i)
		switch old := field.Interface().(type) {
		case Window:
			c.rewire(field)
		case *Value:
			if old != nil {
				field.Set(reflect.ValueOf(c.value(old)))
			}
		case *Route, *Index:
			if !field.IsNil() {
				field.Set(reflect.ValueOf(c.ops[old]))
			}
		}
	}
}

// value returns what stands for one of the originals.
func (c *copier) value(old *Value) *Value {
	if c.selects && !c.values[old].Selected {
		c.values[old] = c.Select(c.values[old])
	}
	return c.values[old]
}
