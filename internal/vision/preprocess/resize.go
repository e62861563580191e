package preprocess

import (
	"math"

	"lathe/internal/arith"
)

// A filter gives an input's weight by its distance from an output. The weight is zero from radius on.
type filter struct {
	radius float64
	weight func(distance float64) float64
}

var (
	bicubic = filter{2, cubic}
	lanczos = filter{3, lanczos3}
)

// resized matches PyTorch's antialiased resize of bytes, bit for bit. It resizes the width and then the height, each
// time with 16-bit weights, and rounds back to bytes after each pass. Go's imaging libraries are not used because they
// work in floating point, whose results depend on the architecture.
func (r raster) resized(to size, f filter) raster {
	if to.width != r.width {
		r = r.withWidth(to.width, f)
	}
	if to.height != r.height {
		r = r.withHeight(to.height, f)
	}
	return r
}

func (r raster) withWidth(width int, f filter) raster {
	out := newRaster(size{width, r.height})
	windows, bits := f.windows(r.width, width)
	half := int32(1) << (bits - 1)
	for y := range r.height {
		from, to := r.row(y), out.row(y)
		for x, w := range windows {
			red := half
			green := half
			blue := half
			pixels := from[3*w.first:]
			for i, weight := range w.weights {
				p := pixels[3*i : 3*i+3 : 3*i+3]
				red += weight * int32(p[0])
				green += weight * int32(p[1])
				blue += weight * int32(p[2])
			}
			p := to[3*x:][:3]
			p[0], p[1], p[2] = clamp(red>>bits), clamp(green>>bits), clamp(blue>>bits)
		}
	}
	return out
}

func (r raster) withHeight(height int, f filter) raster {
	out := newRaster(size{r.width, height})
	windows, bits := f.windows(r.height, height)
	half := int32(1) << (bits - 1)
	sums := make([]int32, 3*r.width)
	for y, w := range windows {
		for at := 0; at < len(w.weights); at += 4 { // four rows at a time, which saves most passes over sums
			var k [4]int32
			last := w.first + at + copy(k[:], w.weights[at:]) - 1
			row := func(i int) []byte { return r.row(min(w.first+at+i, last)) }
			accumulate(sums, row(0), row(1), row(2), row(3), k)
		}
		to := out.row(y)[:len(sums)]
		for i, sum := range sums {
			to[i] = clamp((sum + half) >> bits)
		}
		clear(sums)
	}
	return out
}

func accumulate(sums []int32, a, b, c, d []byte, k [4]int32) {
	a = a[:len(sums)]
	b = b[:len(sums)]
	c = c[:len(sums)]
	d = d[:len(sums)]
	for i := range sums {
		sums[i] += k[0]*int32(a[i]) + k[1]*int32(b[i]) + k[2]*int32(c[i]) + k[3]*int32(d[i])
	}
}

// A window holds the weights of the consecutive inputs, starting at first, that make up one output.
type window struct {
	first   int
	weights []int32
}

// windows returns each output's window, and the number of fractional bits in the weights. Here and in cubic, the
// float64 conversions stop the compiler from fusing a multiplication with an addition.
func (f filter) windows(inputs, outputs int) (windows []window, bits uint) {
	scale := ratio(inputs, outputs)
	reach := float64(f.radius * max(scale, 1))
	squeeze := 1 / max(scale, 1)
	windows = make([]window, outputs)
	exact := make([][]float64, outputs)
	var largest float64
	for o := range windows {
		centre := float64(scale * (float64(o) + 0.5))
		first := max(int(centre-reach+0.5), 0)
		end := min(int(centre+reach+0.5), inputs)
		weights := make([]float64, end-first)
		var total float64
		for i := range weights {
			weights[i] = f.weight(math.Abs((float64(first+i) - centre + 0.5) * squeeze))
			total += weights[i]
		}
		for i := range weights {
			weights[i] /= total
			largest = max(largest, weights[i])
		}
		windows[o] = window{first, make([]int32, len(weights))}
		exact[o] = weights
	}
	for bits < 22 && math.Round(math.Ldexp(largest, int(bits)+1)) <= math.MaxInt16 {
		bits++
	}
	for o, weights := range exact {
		for i, w := range weights {
			windows[o].weights[i] = int32(math.Round(math.Ldexp(w, int(bits))))
		}
	}
	return windows, bits
}

// cubic is Keys' kernel with a = -0.5, at a distance x.
func cubic(x float64) float64 {
	switch {
	case x < 1:
		return float64((float64(1.5*x)-2.5)*x*x) + 1
	case x < 2:
		return float64((float64((float64(-0.5*x)+2.5)*x)-4)*x) + 2
	}
	return 0
}

// lanczos3 is Lanczos' kernel with three lobes, at a distance x. math.Sin would differ between architectures.
func lanczos3(x float64) float64 {
	sinc := func(x float64) float64 {
		angle := float64(x * math.Pi)
		sin, _ := arith.Sincos(angle)
		return sin / angle
	}
	switch {
	case x == 0:
		return 1
	case x < 3:
		return float64(sinc(x) * sinc(x/3))
	}
	return 0
}
