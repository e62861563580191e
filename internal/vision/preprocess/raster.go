package preprocess

type size struct{ width, height int }

func (s size) area() int { return s.width * s.height }

// A raster holds three bytes for each pixel, row by row.
type raster struct {
	size
	rgb []byte
}

func newRaster(s size) raster { return raster{s, make([]byte, 3*s.area())} }

func (r raster) row(y int) []byte { return r.rgb[3*y*r.width:][:3*r.width] }

// padded adds black at the right and the bottom.
func (r raster) padded(canvas size) raster {
	if canvas == r.size {
		return r
	}
	out := newRaster(canvas)
	for y := range r.height {
		copy(out.row(y), r.row(y))
	}
	return out
}

// cropped copies the part that has the given size and top left corner.
func (r raster) cropped(left, top int, s size) raster {
	out := newRaster(s)
	for y := range s.height {
		copy(out.row(y), r.row(top + y)[3*left:])
	}
	return out
}

func clamp(v int32) byte { return byte(min(max(v, 0), 255)) }
