package kernel

import (
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/sample"
)

// hostHeader returns host.cuh: the constants and types that kernels share with Go.
func hostHeader() string {
	h := header{declared: map[reflect.Type]bool{}}
	h.WriteString("#pragma once\n#include \"types.cuh\"\n")
	for _, c := range []struct {
		name  string
		value any
	}{
		{"PAGE_TOKENS", graph.PageTokens}, {"SPAN_TOKENS", graph.SpanTokens}, {"UNMERGED", graph.Unmerged},
		{"PATCH_WORDS", PatchWords},
		{"NO_TOKEN", sample.None}, {"RARE_BITS", fmt.Sprintf("%#xull", uint64(sample.RareBits))},
		{"COMMON_NOISE", floats(sample.CommonNoise)},
		{"EXP_MIN", floats(arith.ExpMin)}, {"EXP_MAX", floats(arith.ExpMax)}, {"EXP_ROUNDER", floats(arith.ExpRounder)},
		{"LOG2_E", floats(math.Log2E)}, {"LN2_HIGH", floats(arith.Ln2High)}, {"LN2_LOW", floats(arith.Ln2Low)},
		{"EXP_SERIES", floats(arith.ExpSeries[:]...)}, {"FP8_UNIT", arith.FP8Unit}, {"FORMAT_F32", int(arith.F32)},
		{"FORMAT_BF16", int(arith.BF16)},
		{"FORMAT_FP8", int(arith.FP8)}, {"GELU_CUBE", floats(arith.GELUCube)}, {"GELU_SCALE", floats(arith.GELUScale)},
		{"TAIL_STEP", floats(arith.TailStep)}, {"TAIL_SERIES", floats(arith.TailSeries[:]...)},
		{"HALF_PI_HIGH", doubles(arith.HalfPiHigh)}, {"HALF_PI_LOW", doubles(arith.HalfPiLow)},
		{"TWO_OVER_PI", doubles(2 / math.Pi)},
		{"ROUNDER_64", doubles(arith.Rounder64)}, {"SIN_SERIES", doubles(arith.SinSeries...)},
		{"COS_SERIES", doubles(arith.CosSeries...)},
		{"DELTA_CHAINS", graph.DeltaChains}, {"DELTA_COLUMNS", graph.DeltaColumns},
		{"LONG_SPANS_FROM", LongSpansFrom}, {"LONG_SPAN_TOKENS", LongSpanTokens},
		{"SHARD_SPAN_TOKENS", ShardSpanTokens},
		{"PEER_ROWS", PeerRows}, {"PEER_WIDTH", PeerWidth},
		{"INT4_GROUP", quant.Int4Group}, {"INT8_FLOOR", floats(quant.MinAbsMax)},
		{"WHOLE_ROW", WholeRow}, {"PER_BLOCK", PerBlock},
		{"GLOBAL_FACTOR", int(quant.GlobalFactor)}, {"GLOBAL_DIVISOR", int(quant.GlobalDivisor)},
		{"DRAFT_FLOOR", floats(sample.DraftFloor)}, {"MIN_WINNING_SCORE", floats(sample.MinWinningScore)},
		{"REPORT_LOGITS", sample.Logits}, {"REPORT_PROCESSED", sample.Processed},
	} {
		fmt.Fprintf(&h, "#define %s %v\n", c.name, c.value)
	}
	for _, t := range []reflect.Type{reflect.TypeFor[GroupedGEMM](), reflect.TypeFor[ExpertSum](),
		reflect.TypeFor[ConvState](), reflect.TypeFor[Peers](), reflect.TypeFor[GEMMGroups](),
		reflect.TypeFor[Step](), reflect.TypeFor[Patch](), reflect.TypeFor[Transfer](), reflect.TypeFor[Frequency](),
		reflect.TypeFor[AttentionWork]()} {
		h.name(t)
	}
	return h.String()
}

func floats(values ...float32) string { return literals("%xf", values) }

func doubles(values ...float64) string { return literals("%x", values) }

func literals[T any](format string, values []T) string {
	var all []string
	for _, v := range values {
		all = append(all, fmt.Sprintf(format, v))
	}
	return strings.Join(all, ", ")
}

type header struct {
	strings.Builder
	declared map[reflect.Type]bool
}

type pointer interface{ target() reflect.Type }

func (Pointer[T]) target() reflect.Type { return reflect.TypeFor[T]() }

var (
	scalars = map[reflect.Kind]string{reflect.Int32: "int", reflect.Uint32: "u32", reflect.Uint64: "u64",
		reflect.Float32: "float", reflect.Float64: "double", reflect.Uint16: "u16"}
	wordEdge = regexp.MustCompile(`([a-z])([A-Z])`)
)

// name returns a type's name in C, and declares the type if this is its first use.
func (h *header) name(t reflect.Type) string {
	if p, ok := reflect.Zero(t).Interface().(pointer); ok {
		return h.name(p.target()) + "*"
	}
	if t.Kind() != reflect.Struct {
		return scalars[t.Kind()]
	}
	if !h.declared[t] {
		h.declared[t] = true
		var fields string
		for field := range t.Fields() {
			kind := field.Type
			name := strings.ToLower(wordEdge.ReplaceAllString(field.Name, "${1}_$2"))
			if kind.Kind() == reflect.Array {
				name = fmt.Sprintf("%s[%d]", name, kind.Len())
				kind = kind.Elem()
			}
			fields += fmt.Sprintf(" %s %s;", h.name(kind), name)
		}
		fmt.Fprintf(h, "struct %s {%s };\nstatic_assert(sizeof(%[1]s) == %[3]d);\n", t.Name(), fields, t.Size())
	}
	return t.Name()
}
