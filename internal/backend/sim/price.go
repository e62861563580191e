package sim

import (
	"math"

	"lathe/internal/backend"
)

// A Price gives the time of one kind of kernel from the size of its work.
type Price struct {
	// LaunchMicroseconds is the time of a launch that has almost no work.
	LaunchMicroseconds float64
	// Terabytes and Teraflops are the rates, in a second, of memory traffic and of arithmetic. If Teraflops is zero,
	// arithmetic is free. A collective's Terabytes is the rate at which one rank sends.
	Terabytes, Teraflops float64
	// SerialMicroseconds is the time for each token that a kernel must take one after another.
	SerialMicroseconds float64
}

// Usage is the size of some launches' work.
type Usage struct {
	Launches, Bytes, Flops float64
	// Serial adds up, over the launches, the most tokens that one block takes in turn.
	Serial float64
}

// gpuSharpness is the Kernels.Sharpness that all the prices for GPUs assume.
const gpuSharpness = 2

// seconds is a smoothed roofline. Where reading and arithmetic take about equally long, neither hides the other
// completely, so their times are combined by the norm that sharpness gives.
func (p Price) seconds(u Usage, sharpness float64) float64 {
	launching := u.Launches * p.LaunchMicroseconds * 1e-6
	reading := u.Bytes / (p.Terabytes * 1e12)
	arithmetic := u.Serial * p.SerialMicroseconds * 1e-6
	if p.Teraflops > 0 {
		arithmetic = max(arithmetic, u.Flops/(p.Teraflops*1e12))
	}
	if sharpness == 2 { // math.Pow would be most of the cost of a simulated step
		return launching + math.Sqrt(reading*reading+arithmetic*arithmetic)
	}
	return launching + math.Pow(math.Pow(reading, sharpness)+math.Pow(arithmetic, sharpness), 1/sharpness)
}

// A Quote is a Price with its origin.
type Quote struct {
	Price
	// Source says where the price comes from, for a reader.
	Source string
}

// Kernels describes one engine's kernels on one device.
type Kernels struct {
	Quotes map[backend.KernelKind]Quote
	// Sharpness says how well reading and arithmetic overlap. At 1 their times add up, at 2 they combine like the sides
	// of a right triangle, and at infinity only the longer time counts.
	Sharpness float64
	// ActivationBytes is the size of a number that one kernel passes to the next. It is zero on the CPU, where such
	// numbers stay in the processor's caches.
	ActivationBytes int
	// OrderedAllReduce says that an all-reduce is made of exchanges of FP32, so that it can add in the order of the
	// ranks. Otherwise it is one call on BF16.
	OrderedAllReduce bool
	// SharesPrefixes says that attention with wide heads reads a prefix once for all the decodes that share it.
	SharesPrefixes bool
	// SparseGatherRate, unless it is zero, bounds the bytes a second that sparse attention's rows gather. Its price
	// then counts each key once, as a report of lathe check does. Otherwise it counts a key once for each row.
	SparseGatherRate float64
	// GathersKeys says that long prefills gather the keys of a sharded KV cache, as backend.KeyGather decides.
	GathersKeys bool
	// RereadsState says that a sequence with drafts reads its recurrent state once more, to replay the accepted rows.
	RereadsState bool
}

// CPUKernels returns the kernels of a processor that reads some bytes a second, and multiplies matrices at some flops
// a second.
func CPUKernels(bandwidth, flops, sharpness float64) Kernels {
	const attentionShare = 0.6 // of a matmul's flops
	k := Kernels{Quotes: map[backend.KernelKind]Quote{}, Sharpness: sharpness, RereadsState: true}
	for _, kind := range backend.KernelKinds {
		price := Price{Terabytes: bandwidth / 1e12, Teraflops: flops / 1e12}
		if readsKVCache(kind) {
			price.Teraflops *= attentionShare
		}
		k.Quotes[kind] = Quote{price, "measured"}
	}
	return k
}
