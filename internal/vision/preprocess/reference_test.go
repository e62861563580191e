package preprocess

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// reference is what tools/image_reference.py recorded.
type reference struct {
	Configs map[string]json.RawMessage
	Cases   []struct {
		File, Config, SHA256 string
		Grid                 [2]int
	}
	Sizes map[string][][3]int // width, height, patches
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testFile(t testing.TB, name string) []byte {
	t.Helper()
	file, err := os.ReadFile(filepath.Join("testdata", name))
	must(t, err)
	return file
}

func readReference(t testing.TB) (r reference) {
	must(t, json.Unmarshal(testFile(t, "reference.json"), &r))
	return r
}

func (r reference) processor(t testing.TB, name string) *Processor {
	tower := struct {
		Patch  int `json:"patch_size"`
		Frames int `json:"temporal_patch_size"`
		Merge  int `json:"merge_size"`
		Tile   int
	}{14, 2, 2, 0}
	must(t, json.Unmarshal(r.Configs[name], &tower))
	kind := Qwen
	if strings.HasPrefix(name, "glm") {
		kind = GLM
	}
	p, err := NewProcessor(kind, Geometry(tower), r.Configs[name], nil, 0)
	must(t, err)
	return p
}

func hashOfPatches(t *testing.T, p *Processed) string {
	h := sha256.New()
	rows, columns := p.Grid()
	patch := make([]float32, 3*p.tower.Frames*p.tower.Patch*p.tower.Patch)
	for n := range rows * columns * p.tower.Merge * p.tower.Merge {
		p.Patch(patch, n)
		must(t, binary.Write(h, binary.LittleEndian, patch))
	}
	return fmt.Sprintf("%x", h.Sum(nil))
}

// distance returns the maximum and the mean difference from a PNG, in levels of 255.
func distance(t *testing.T, got raster, file []byte) (maxDiff int, mean float64) {
	want, err := png.Decode(bytes.NewReader(file))
	must(t, err)
	for i, v := range got.rgb {
		r, g, b, _ := want.At(i/3%got.width, i/3/got.width).RGBA()
		d := int(v) - int([]uint32{r, g, b}[i%3]>>8)
		maxDiff = max(maxDiff, d, -d)
		mean += ratio(max(d, -d), len(got.rgb))
	}
	return maxDiff, mean
}

// Every float has transformers' bits, except from a JPEG: Go's inverse DCT rounds unlike libjpeg's.
func TestAgreesWithTransformers(t *testing.T) {
	const jpegMax, jpegMean = 3, 0.1
	r := readReference(t)
	for _, c := range r.Cases {
		t.Run(c.File+"/"+c.Config, func(t *testing.T) {
			p, file := r.processor(t, c.Config), testFile(t, c.File)
			got := prepare(t, p, file)
			tokens, _, err := p.Layout(file)
			must(t, err)
			if rows, columns := got.Grid(); [2]int{rows, columns} != c.Grid || tokens != rows*columns {
				t.Fatalf("%d tokens in a grid of %dx%d, want %v", tokens, rows, columns, c.Grid)
			}
			if c.SHA256 != "" {
				if hashOfPatches(t, got) != c.SHA256 {
					t.Error("the patches differ")
				}
				return
			}
			maxDiff, mean := distance(t, got.pixels, testFile(t, c.File+"."+c.Config+".png"))
			t.Logf("off by at most %d levels, and %.3f on average", maxDiff, mean)
			if maxDiff > jpegMax || mean > jpegMean {
				t.Fail()
			}
		})
	}
}

func TestSizesAgreeWithTransformers(t *testing.T) {
	r := readReference(t)
	for name, sizes := range r.Sizes {
		p := r.processor(t, name)
		for _, s := range sizes {
			if _, canvas := p.sizing.fit(size{s[0], s[1]}); canvas.area() != s[2]*p.tower.Patch*p.tower.Patch {
				t.Errorf("%s: %dx%d becomes %v, want %d patches", name, s[0], s[1], canvas, s[2])
			}
		}
	}
}
