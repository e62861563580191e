package fingerprint

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"reflect"
	"slices"

	"lathe/internal/graph"
)

// An encoder turns Go values into bytes that differ whenever the values do. It uses reflection so that a new field of
// an operation is covered without any further code.
type encoder struct {
	out []byte
	// numbers numbers the pointers in the order in which they were first seen.
	numbers map[any]int
	// weights has the content of the weights in a program. It is nil for other values.
	weights *Weights
	err     error
}

func newEncoder(weights *Weights) *encoder { return &encoder{numbers: map[any]int{}, weights: weights} }

func (e *encoder) encodeAll(values ...any) []byte {
	e.encode(reflect.ValueOf(values))
	return e.out
}

func (e *encoder) number(n uint64) { e.out = binary.AppendUvarint(e.out, n) }

func (e *encoder) text(s string) {
	e.number(uint64(len(s)))
	e.out = append(e.out, s...)
}

func (e *encoder) encode(v reflect.Value) {
	switch kind := v.Kind(); {
	case v.CanInt():
		e.number(uint64(v.Int()))
	case v.CanUint():
		e.number(v.Uint())
	case v.CanFloat():
		e.number(math.Float64bits(v.Float()))
	case kind == reflect.Bool:
		e.text(fmt.Sprint(v.Bool()))
	case kind == reflect.String:
		e.text(v.String())
	case kind == reflect.Slice || kind == reflect.Array:
		e.number(uint64(v.Len()))
		for i := range v.Len() {
			e.encode(v.Index(i))
		}
	case kind == reflect.Map && v.Type().Key().Kind() == reflect.String:
		e.encodeMap(v)
	case kind == reflect.Struct:
		e.encodeStruct(v)
	case (kind == reflect.Interface || kind == reflect.Pointer) && v.IsNil():
		e.number(0)
	case kind == reflect.Interface:
		e.text(v.Elem().Type().String())
		e.encode(v.Elem())
	case kind == reflect.Pointer:
		e.encodePointer(v)
	default:
		panic(fmt.Sprintf("fingerprint: a %s is not plain data", v.Type()))
	}
}

func (e *encoder) encodeMap(v reflect.Value) {
	keys := v.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(a.String(), b.String()) })
	e.number(uint64(len(keys)))
	for _, key := range keys {
		e.encode(key)
		e.encode(v.MapIndex(key))
	}
}

// encodeStruct leaves out the fields that are zero or empty, and those that have the tag fingerprint:"-".
func (e *encoder) encodeStruct(v reflect.Value) {
	for i := range v.NumField() {
		value := v.Field(i)
		if kind := value.Kind(); value.IsZero() || (kind == reflect.Slice || kind == reflect.Map) && value.Len() == 0 {
			continue
		}
		if field := v.Type().Field(i); field.Tag.Get("fingerprint") != "-" {
			e.text(field.Name)
			e.encode(value)
		}
	}
	e.text("")
}

// encodePointer gives the pointer's number, which shows what is shared. What it points to follows only the first time.
func (e *encoder) encodePointer(v reflect.Value) {
	type typedAddress struct {
		reflect.Type
		address uintptr
	}
	key := typedAddress{v.Type(), v.Pointer()}
	if n, seen := e.numbers[key]; seen {
		e.number(uint64(n))
		return
	}
	e.numbers[key] = len(e.numbers) + 1
	e.number(uint64(len(e.numbers)))
	if v.Type() == reflect.TypeFor[*graph.Weight]() {
		e.encodeWeight((*graph.Weight)(v.UnsafePointer()))
	} else {
		e.encode(v.Elem())
	}
}

// encodeWeight leaves out where and under what name a checkpoint has the weight.
func (e *encoder) encodeWeight(w *graph.Weight) {
	e.encode(reflect.ValueOf(graph.Weight{Shape: w.Shape, Offset: w.Offset, DType: w.DType, Scheme: w.Scheme,
		Random: w.Random, Scales: w.Scales, ZeroPoints: w.ZeroPoints, GlobalScales: w.GlobalScales}))
	if w.Random != nil {
		return // a GPU generates such a weight without reading it, and Random says all that it holds
	}
	sum, err := e.weights.sum(w)
	e.err = cmp.Or(e.err, err)
	e.number(sum)
}
