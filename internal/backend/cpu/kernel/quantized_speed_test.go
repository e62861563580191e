package kernel

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// BenchmarkQuantizedTiles times one thread's matmuls on weights that are in the cache, which leaves the cost of
// converting them. It reports the best time for one row of a BF16 panel, which is 32 weights.
func BenchmarkQuantizedTiles(b *testing.B) {
	const panels, inputs = 16, 2048
	rng := rand.New(rand.NewPCG(1, 2))
	for _, s := range []quant.Scheme{{}, quant.NVFP4(quant.GlobalDivisor),
		quant.Integers(quant.UInt4, 128, arith.BF16, false), quant.Integers(quant.UInt8, 128, arith.BF16, false),
		quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 128})} {
		w := Panels{DType: arith.BF16, Inputs: inputs, Data: make([]byte, panels*Width*inputs*2)}
		name := "BF16"
		if s.Quantized() {
			w = newQuantizedCase(rng, s, panels, inputs).w
			name = s.Element.String()
		}
		scratch := make([]byte, w.WidenedBytes())
		for _, isa := range supported() {
			b.Run(fmt.Sprint(isa, "/", name), func(b *testing.B) {
				for _, rows := range []int{1, 2, 3, 4, 6, 8, 12, 24, 128} {
					x := Inputs{Rows{make([]float32, rows*(inputs+Width)), inputs + Width, rows}, true}
					dst := Rows{make([]float32, rows*(panels+1)*Width), (panels + 1) * Width, rows}
					times := make([]time.Duration, b.N)
					for i := range times {
						began := time.Now()
						if s.Quantized() {
							isa.LinearQuantized(dst, x, w, scratch)
						} else {
							isa.Linear(dst, x, w)
						}
						times[i] = time.Since(began)
					}
					b.ReportMetric(float64(slices.Min(times))/(panels*inputs/2), fmt.Sprintf("ns/%03d-rows", rows))
				}
			})
		}
	}
}
