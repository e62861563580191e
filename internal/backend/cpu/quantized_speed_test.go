package cpu

import (
	"fmt"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

// benchmarkFormats starts with the baseline. A block of 8,192 inputs is a scale for each row.
var benchmarkFormats = []struct {
	name   string
	scheme quant.Scheme
}{
	{name: "bf16"},
	{"nvfp4", quant.NVFP4(quant.GlobalDivisor)},
	{"mxfp4", quant.MXFP4},
	{"int4", quant.Integers(quant.UInt4, 128, arith.BF16, false)},
	{"awq", quant.Integers(quant.UInt4, 128, arith.F16, true)},
	{"int8", quant.Integers(quant.UInt8, 128, arith.BF16, false)},
	{"fp8row", quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 8192})},
	{"fp8block", quant.BlockFP8(quant.Block{Outputs: 128, Inputs: 128})},
}

// compileQuantized loads SmolLM2-1.7B's shape with random weights. The tied embedding stays in BF16, as in releases.
func compileQuantized(b *testing.B, scheme quant.Scheme) backend.Executor {
	m, err := model.Build([]byte(configs["smollm2-1.7b"]))
	if err != nil {
		b.Fatal(err)
	}
	m.Randomize()
	for _, op := range m.Program.Ops {
		if op, ok := op.(*graph.Linear); ok && scheme.Quantized() && op.Out.Width != m.Program.Vocab() {
			op.Matrix.RandomizeQuantized(scheme)
		}
	}
	limits := backend.Limits{Rows: 256, Outputs: 1, Slots: 1, Pages: 24}
	e, err := Compile(m.Program, limits, Options{Threads: capacity.Threads(), ISA: kernel.Available()[0]})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(e.Close)
	clear(e.(*executor).cache) // untouched pages would all be one page of zeros
	return e
}

// BenchmarkFormats reports each quantized format's speed as a multiple of BF16's, for decode (one row), for verifying
// drafts, and for prefill. The formats take turns, because the machine's speed drifts. It needs 14 GB of memory.
func BenchmarkFormats(b *testing.B) {
	var executors []backend.Executor
	for _, format := range benchmarkFormats {
		executors = append(executors, compileQuantized(b, format.scheme))
	}
	for _, rows := range []int{1, 2, 4, 8, 16, 256} {
		b.Run(fmt.Sprint("rows=", rows), func(b *testing.B) {
			batch := stepAt(1, rows, 96, 0)
			testenv.ReportMedians(b, func() map[string]float64 {
				figures := map[string]float64{}
				for i, e := range executors {
					began := time.Now()
					runBatch(e, batch)
					speed := float64(rows) / time.Since(began).Seconds()
					if i == 0 {
						figures["bf16-tok/s"] = speed
					} else {
						figures[benchmarkFormats[i].name+"/bf16"] = speed / figures["bf16-tok/s"]
					}
				}
				return figures
			})
		})
	}
}
