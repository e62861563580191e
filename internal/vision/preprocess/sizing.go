package preprocess

import (
	"math"
	"sort"
)

// A sizing implements an image processor's smart_resize. Its floating-point operations are in the same order as in
// Python, because their exact results are often whole numbers, where a rounding error would change the size.
type sizing interface {
	// fit returns the size that an image is resized to, and the size of the canvas that it then fills.
	fit(image size) (content, canvas size)
	// maxArea returns an upper bound on the area of the tower's input, for any image that readHeader accepts.
	maxArea() int
	// cut turns an image's pixels into the tower's inputs, given the results of fit.
	cut(pixels raster, content, canvas size) []raster
}

// bounds requires that a canvas's sides are multiples of unit, and that its area is from minPixels to maxPixels.
type bounds struct{ unit, minPixels, maxPixels int }

func (bounds) cut(pixels raster, content, canvas size) []raster {
	return []raster{pixels.resized(content, bicubic).padded(canvas)}
}

// qwenSizing stretches the image to fill the canvas.
type qwenSizing struct{ bounds }

func (s qwenSizing) fit(image size) (content, canvas size) {
	unit := float64(s.unit)
	sides := func(units func(side float64) float64) size {
		return size{int(units(float64(image.width))) * s.unit, int(units(float64(image.height))) * s.unit}
	}
	canvas = sides(func(side float64) float64 { return math.RoundToEven(side / unit) })
	switch {
	case canvas.area() > s.maxPixels:
		beta := math.Sqrt(ratio(image.area(), s.maxPixels))
		canvas = sides(func(side float64) float64 { return max(1, math.Floor(side/beta/unit)) })
	case canvas.area() < s.minPixels:
		beta := math.Sqrt(ratio(s.minPixels, image.area()))
		canvas = sides(func(side float64) float64 { return math.Ceil(side * beta / unit) })
	}
	return canvas, canvas
}

// maxArea allows for the two ways in which Qwen's processor exceeds its own limit. When it shrinks an image, it keeps
// at least one unit of the short side. When it enlarges an image, it rounds both sides up. Both errors are largest for
// the thinnest image.
func (s qwenSizing) maxArea() int {
	long := func(area int) int { return int(math.Sqrt(float64(area*maxAspectRatio))) + 1 }
	short := int(math.Sqrt(ratio(s.minPixels, maxAspectRatio))) + 1
	shrunk := long(s.maxPixels) * s.unit
	enlarged := s.minPixels + (long(s.minPixels)+short+s.unit)*s.unit
	return max(s.maxPixels, shrunk, enlarged)
}

// glmSizing keeps the image's aspect ratio and pads the rest of the canvas. If the bounds allow, the image is not
// resized at all.
type glmSizing struct{ bounds }

func (p glmSizing) fit(image size) (content, canvas size) {
	canvas = p.roundUp(image)
	if canvas.area() < p.minPixels {
		canvas = p.roundUp(scaled(image, math.Sqrt(ratio(p.minPixels, image.area())), math.Ceil))
	}
	if canvas.area() > p.maxPixels {
		at := func(height int) size { return p.roundUp(size{max(1, image.width*height/image.height), height}) }
		tallest := sort.Search(image.height, func(i int) bool { return at(i+1).area() > p.maxPixels })
		canvas = size{p.unit, p.unit}
		if tallest > 0 {
			canvas = at(tallest)
		}
	}
	scale := min(ratio(canvas.width, image.width), ratio(canvas.height, image.height))
	if image.area() >= p.minPixels {
		scale = min(scale, 1)
	}
	content = scaled(image, scale, math.Floor)
	return size{min(content.width, canvas.width), min(content.height, canvas.height)}, canvas
}

func (p glmSizing) maxArea() int { return p.maxPixels }

func (p glmSizing) roundUp(s size) size {
	return size{(s.width + p.unit - 1) / p.unit * p.unit, (s.height + p.unit - 1) / p.unit * p.unit}
}

func scaled(s size, by float64, round func(float64) float64) size {
	return size{max(1, int(round(float64(s.width)*by))), max(1, int(round(float64(s.height)*by)))}
}

func ratio(a, b int) float64 { return float64(a) / float64(b) }
