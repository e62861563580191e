package preprocess

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// maxTiledSide is the longest side to which Idefics3's processor scales an image, whatever its settings say.
const maxTiledSide = 4096

// A tiling is the sizing of Idefics3's processor. It scales an image's longer side to longestSide, stretches the result
// to a whole number of square tiles, and cuts those apart. A last tile, the global image, shows the whole image. If the
// image fits in one tile, or if split is not set, there is only the global image.
type tiling struct {
	side, longestSide int
	split             bool
}

func (t tiling) fit(image size) (content, canvas size) {
	// As in Python, each short side comes from a floating-point aspect ratio.
	withLongSide := func(s size, long int) size {
		aspect := ratio(s.width, s.height)
		if s.width >= s.height {
			return size{long, int(float64(long) / aspect)}
		}
		return size{int(float64(long) * aspect), long}
	}
	content = withLongSide(image, t.longestSide)
	if image.width >= image.height {
		content.height = max(content.height+content.height%2, 1)
	} else {
		content.width = max(content.width+content.width%2, 1)
	}
	if max(content.width, content.height) > maxTiledSide {
		content = withLongSide(content, maxTiledSide)
		content = size{max(content.width, 1), max(content.height, 1)}
	}
	if !t.split {
		return content, size{t.side, t.side}
	}
	canvas = withLongSide(content, t.roundUp(max(content.width, content.height)))
	return content, size{t.roundUp(canvas.width), t.roundUp(canvas.height)}
}

func (t tiling) roundUp(pixels int) int { return (max(pixels, 1) + t.side - 1) / t.side * t.side }

// maxArea bounds one tile, since the tower takes one at a time.
func (t tiling) maxArea() int { return t.side * t.side }

// maxTiles returns an upper bound on an image's tiles. A side that is rounded up to an even number may be one pixel
// longer than longestSide.
func (t tiling) maxTiles() int {
	across := t.roundUp(min(t.longestSide+t.longestSide%2, maxTiledSide)) / t.side
	if !t.split || across == 1 {
		return 1
	}
	return across*across + 1
}

// grid returns the rows and columns of the tiles that come before the global image.
func (t tiling) grid(canvas size) (rows, columns int) {
	if canvas.area() == t.maxArea() {
		return 0, 0
	}
	return canvas.height / t.side, canvas.width / t.side
}

// cut returns an image's tiles. It resizes as many times as transformers does, because each time rounds the pixels.
func (t tiling) cut(pixels raster, content, canvas size) (tiles []raster) {
	tile := size{t.side, t.side}
	pixels = pixels.resized(content, lanczos).resized(canvas, lanczos)
	rows, columns := t.grid(canvas)
	for i := range rows * columns {
		tiles = append(tiles, pixels.cropped(i%columns*t.side, i/columns*t.side, tile))
	}
	return append(tiles, pixels.resized(tile, lanczos))
}

// markers returns the text before each tile in a prompt, and the text after the last.
func (t tiling) markers(canvas size) (all []string) {
	const around = "<fake_token_around_image>"
	rows, columns := t.grid(canvas)
	newline := ""
	for row := range rows {
		for column := range columns {
			all = append(all, fmt.Sprintf("%s%s<row_%d_col_%d>", newline, around, row+1, column+1))
			newline = ""
		}
		newline = "\n"
	}
	return append(all, strings.Repeat(newline, 2)+around+"<global-img>", around)
}

// setTiling reads a setting that only Idefics3's processor has.
func (s *settings) setTiling(key string, value json.RawMessage) error {
	switch key {
	case "size":
		return parseLongestEdge(value, &s.tiling.longestSide)
	case "max_image_size":
		return parseLongestEdge(value, &s.tiling.side)
	case "do_image_splitting":
		return parseBool(value, &s.tiling.split)
	case "do_pad": // all tiles have one size, so none is ever padded
		return parseBool(value, new(bool))
	}
	return errUnknownKey
}

func parseLongestEdge(value json.RawMessage, to *int) error {
	var object map[string]json.RawMessage
	if json.Unmarshal(value, &object) != nil {
		return errLongestEdge
	}
	for key, value := range object {
		if key != "longest_edge" && string(value) != "null" {
			return errLongestEdge
		}
	}
	if parseCount(object["longest_edge"], to, 1<<16) != nil {
		return errLongestEdge
	}
	return nil
}

var errLongestEdge = errors.New(`must be like {"longest_edge": 512}, with a side of 1 to 65536 pixels`)
