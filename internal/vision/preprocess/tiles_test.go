package preprocess

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
)

func readTiledReference(t *testing.T) (r reference) {
	must(t, json.Unmarshal(testFile(t, "tiles.json"), &r))
	return r
}

// tiler returns a processor whose tiles are single patches, which then have the order of transformers' pixel_values.
func tiler(t *testing.T, config []byte) *Processor {
	var c struct {
		Tile struct {
			Side int `json:"longest_edge"`
		} `json:"max_image_size"`
	}
	c.Tile.Side = 364
	must(t, json.Unmarshal(config, &c))
	tower := Geometry{Patch: c.Tile.Side, Frames: 1, Merge: 1, Tile: c.Tile.Side}
	p, err := NewProcessor(Idefics3, tower, config, nil, 0)
	must(t, err)
	return p
}

func TestTilesHaveTransformersBits(t *testing.T) {
	r := readTiledReference(t)
	for _, c := range r.Cases {
		p, file := tiler(t, r.Configs[c.Config]), testFile(t, c.File)
		tiles, err := p.Admit(t.Context(), "", file)
		must(t, err)
		_, markers, err := p.Layout(file)
		must(t, err)
		if len(tiles) != c.Grid[0]*c.Grid[1]+1 || len(markers) != len(tiles)+1 || len(tiles) > p.MaxTokens() {
			t.Fatalf("%+v: %d tiles, with the markers %q", c, len(tiles), markers)
		}
		h, values := sha256.New(), make([]float32, 3*p.tower.Tile*p.tower.Tile)
		for _, tile := range tiles {
			readPatch, err := tile.Open(t.Context())
			must(t, err)
			readPatch(values, 0)
			must(t, binary.Write(h, binary.LittleEndian, values))
		}
		if fmt.Sprintf("%x", h.Sum(nil)) != c.SHA256 {
			t.Errorf("%s with %s: the tiles differ", c.File, c.Config)
		}
	}
}

func TestTileCountsAgreeWithTransformers(t *testing.T) {
	r := readTiledReference(t)
	for name, sizes := range r.Sizes {
		tiling := tiler(t, r.Configs[name]).sizing.(tiling)
		for _, s := range sizes {
			_, canvas := tiling.fit(size{s[0], s[1]})
			if rows, columns := tiling.grid(canvas); rows*columns != s[2] || s[2] >= tiling.maxTiles() {
				t.Errorf("%s: %dx%d has %dx%d tiles, want %d", name, s[0], s[1], columns, rows, s[2])
			}
		}
	}
}

func TestAnUncachedImageIsDecodedOnceForAllItsTiles(t *testing.T) {
	p := tiler(t, readTiledReference(t).Configs["whole-tiles"])
	tiles, err := p.Admit(t.Context(), "", slices.Clone(testFile(t, "rgb.png")))
	must(t, err)
	for _, tile := range tiles {
		_, err := tile.Open(t.Context())
		must(t, err)
		clear(tile.file) // so that decoding it again would fail
	}
	if p.opened.Load() != nil {
		t.Error("the pixels are kept after the last tile")
	}
}

func TestWrongSettingsOfTilesAreNamed(t *testing.T) {
	for changes, want := range map[string]string{
		`{"max_image_size": {"longest_edge": 512}}`:             "max_image_size is 512, but the vision tower's is 364",
		`{"size": {"height": 9, "width": 9}}`:                   "longest_edge",
		`{"size": {"longest_edge": 9, "shortest_edge": 9}}`:     "longest_edge",
		`{"size": {"longest_edge": 0}}`:                         "longest_edge",
		`{"resample": 3}`:                                       "only 1",
		`{"do_resize": false}`:                                  "do_resize is false",
		`{"max_pixels": 9000}`:                                  "size and do_image_splitting set",
		`{"image_processor_type": "Qwen2VLImageProcessorFast"}`: "takes Idefics3ImageProcessor",
	} {
		config := []byte(`{"image_processor_type": "SmolVLMImageProcessor", "do_pad": true}`)
		tower := Geometry{Patch: 14, Frames: 1, Merge: 2, Tile: 364}
		_, err := NewProcessor(Idefics3, tower, config, []byte(changes), 0)
		wantError(t, err, want)
	}
}
