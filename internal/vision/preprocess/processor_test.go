package preprocess

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"image"
	"image/png"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"lathe/internal/engine"
)

var _ engine.Image = (*Image)(nil)

var tower = Geometry{Patch: 14, Frames: 2, Merge: 2}

func plain(t testing.TB, kind Kind, cacheBytes int) *Processor {
	p, err := NewProcessor(kind, tower, []byte("{}"), nil, cacheBytes)
	must(t, err)
	return p
}

func prepare(t testing.TB, p *Processor, file []byte) *Processed {
	t.Helper()
	made, err := p.prepare(t.Context(), keyOf("", file), file)
	must(t, err)
	return made[0]
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func flat(t testing.TB, width, height int, grey byte) []byte {
	m := image.NewGray(image.Rect(0, 0, width, height))
	copy(m.Pix, bytes.Repeat([]byte{grey}, len(m.Pix)))
	var file bytes.Buffer
	must(t, png.Encode(&file, m))
	return file.Bytes()
}

// claiming returns a PNG whose header gives a size that it has no pixels for.
func claiming(t testing.TB, width, height uint32) []byte {
	file := flat(t, 1, 1, 0)
	binary.BigEndian.PutUint32(file[16:], width)
	binary.BigEndian.PutUint32(file[20:], height)
	binary.BigEndian.PutUint32(file[29:], crc32.ChecksumIEEE(file[12:29]))
	return file
}

func TestRefusalsNameTheCause(t *testing.T) {
	arithmetic := bytes.Replace(testFile(t, "420.jpg"), []byte("\xff\xc0"), []byte("\xff\xc9"), 1)
	for file, want := range map[string]string{
		"":      "empty",
		"hello": `no known format (it starts with "hello")`,
		"\ufeff<?xml version=\"1.0\"?>\n<svg xmlns=\"\">":  "an SVG",
		"<!DOCTYPE html><svg>":                             "a web page",
		"BM\x96\x00\x00\x00\x00\x00\x00\x00":               "a BMP",
		"II*\x00":                                          "a TIFF",
		"\x00\x00\x00\x18ftypheic\x00\x00\x00\x00mif1heic": "a HEIC",
		"\x00\x00\x00\x18ftypmif1\x00\x00\x00\x00mif1avif": "an AVIF",
		"\x00\x00\x00\x18ftypisom":                         "a video",
		"\x1a\x45\xdf\xa3":                                 "a video",
		"\xff\x0a":                                         "a JPEG XL",
		"%PDF-1.7":                                         "a PDF",
		"\x89PNG":                                          "the PNG image is damaged or cut short",
		"GIF89a\x00\x00\x00\x00\x00\x00\x00":               "0x0 pixels",
		string(testFile(t, "animated.webp")):               "an animated WebP",
		string(arithmetic):                                 "a rare kind of JPEG",
		string(claiming(t, 0, 5)):                          "non-positive dimension",
		string(claiming(t, 10_000, 8001)):                  "10000x8001 pixels, over the limit of 80 million",
		string(claiming(t, 2, 401)):                        "at most 200 times",
	} {
		for _, p := range []*Processor{plain(t, Qwen, 0), plain(t, GLM, 0)} {
			_, _, err := p.Layout([]byte(file))
			wantError(t, err, want)
			_, err = p.Admit(t.Context(), "", []byte(file))
			wantError(t, err, want)
		}
	}
}

func TestTokensNeedsOnlyTheHeader(t *testing.T) {
	p := plain(t, GLM, 0)
	if n, _, err := p.Layout(claiming(t, 10_000, 8000)); n != 8000 || err != nil {
		t.Errorf("got %d, %v", n, err)
	}
	for _, name := range []string{"rgb.png", "420.jpg", "progressive.jpg", "lossy.webp", "lossless.webp", "still.gif"} {
		file := testFile(t, name)
		_, _, err := p.Layout(file[:len(file)*3/4])
		must(t, err)
		_, err = p.Admit(t.Context(), "", file[:len(file)*3/4])
		wantError(t, err, "cut short")
	}
}

func TestDamagedFilesFailOrKeepTheirCount(t *testing.T) {
	r, rng := readReference(t), rand.New(rand.NewPCG(1, 2))
	made := 0
	for _, c := range r.Cases {
		if c.Config != "qwen" && c.Config != "glm" {
			continue
		}
		p, sound := r.processor(t, c.Config), testFile(t, c.File)
		for range 30 {
			file := slices.Clone(sound)
			at := rng.IntN(len(file))
			switch rng.IntN(4) {
			case 0:
				file = file[:at]
			case 1:
				file = slices.Delete(file, at, at+1)
			case 2:
				file[at] = byte(rng.Uint32())
			default: // headers and EXIF
				file[at%100] ^= 1 << rng.IntN(8)
			}
			tokens, _, headerErr := p.Layout(file)
			got, err := p.prepare(t.Context(), keyOf("", file), file)
			if err != nil {
				if !strings.Contains(err.Error(), "image is") {
					t.Errorf("%s: %v", c.File, err)
				}
				continue
			}
			made++
			if rows, columns := got[0].Grid(); headerErr != nil || tokens != rows*columns || tokens > p.MaxTokens() {
				t.Fatalf("%s: %d tokens (%v) in a grid of %dx%d", c.File, tokens, headerErr, rows, columns)
			}
		}
	}
	if made < 100 {
		t.Errorf("only %d files were still images", made)
	}
}

func TestMaxTokensIsABound(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	spread := func(bits int) int { return 1 + rng.IntN(1<<rng.IntN(bits+1)) }
	for range 2000 {
		kind, changes := Qwen, fmt.Sprintf(`{"min_pixels": %d, "max_pixels": %d}`, spread(24), spread(32))
		if rng.IntN(2) == 0 {
			kind, changes = GLM, fmt.Sprintf(`{"min_image_tokens": %d, "max_image_tokens": %d, "patch_expand_factor": %d}`,
				spread(14), spread(20), spread(1))
		}
		p, err := NewProcessor(kind, tower, []byte("{}"), []byte(changes), 0)
		must(t, err)
		for range 100 {
			short := spread(13)
			s := size{short, min(short*min(spread(9), maxAspectRatio), maxPixels/short)}
			s = orientation{swap: rng.IntN(2) == 0}.uprightSize(s)
			content, canvas := p.sizing.fit(s)
			if canvas.area() > p.MaxTokens()*28*28 || canvas.width%28+canvas.height%28 != 0 ||
				min(content.width, content.height) < 1 || content.width > canvas.width ||
				content.height > canvas.height {
				t.Fatalf("%s: %v becomes %v on %v, with a bound of %d tokens", changes, s, content, canvas,
					p.MaxTokens())
			}
		}
	}
}

func TestDigestFollowsPixelsAndGrid(t *testing.T) {
	p := plain(t, Qwen, 0)
	digest := func(file []byte) [32]byte { return prepare(t, p, file).Digest() }
	if digest(testFile(t, "rgb.png")) != digest(testFile(t, "lossless.webp")) {
		t.Error("the format counts")
	}
	if wide := digest(flat(t, 112, 56, 9)); wide == digest(flat(t, 56, 112, 9)) ||
		wide == digest(flat(t, 112, 56, 10)) {
		t.Error("different images share a digest")
	}
}

func TestPatchAllocatesNothing(t *testing.T) {
	made, dst := prepare(t, plain(t, Qwen, 0), testFile(t, "rgb.png")), make([]float32, 3*2*14*14)
	if n := testing.AllocsPerRun(10, func() { made.Patch(dst, 5) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestCacheKeepsTheLatestThatFit(t *testing.T) {
	a := flat(t, 56, 56, 1)
	b := flat(t, 56, 56, 2)
	c := flat(t, 56, 56, 3)
	uncached := plain(t, Qwen, 0)
	one := prepare(t, uncached, a)
	if prepare(t, uncached, a) == one {
		t.Error("a cache of no bytes kept an image")
	}
	p := plain(t, Qwen, 2*cacheCost(one))
	first, second := prepare(t, p, a), prepare(t, p, b)
	prepare(t, p, a)
	prepare(t, p, c)
	prepare(t, p, flat(t, 560, 560, 4))
	if prepare(t, p, slices.Clone(a)) != first || prepare(t, p, b) == second {
		t.Error("the wrong image was dropped")
	}

	var wg sync.WaitGroup
	for i := range 60 {
		wg.Go(func() {
			file := [][]byte{a, b, c}[i%3]
			if _, err := p.prepare(t.Context(), keyOf("", file), file); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	held, images := 0, 0
	for _, file := range [][]byte{a, b, c} {
		if kept, ok := p.cache.Get(keyOf("", file)); ok {
			held, images = held+cacheCost(kept...), images+1
		}
	}
	if held != 2*cacheCost(one) || images != 2 {
		t.Errorf("%d bytes in %d images", held, images)
	}
}

func TestPrepareWaitsForThePixelBudgetAndCanBeCancelled(t *testing.T) {
	p := plain(t, Qwen, 1<<20)
	known := testFile(t, "dot.png")
	file := testFile(t, "rgb.png")
	prepare(t, p, known)
	_, err := p.Admit(t.Context(), "", file[:len(file)/2])
	wantError(t, err, "cut short")
	if !p.pixelBudget.TryAcquire(maxPixels) {
		t.Fatal("part of the pixel budget was not released")
	}
	prepare(t, p, known)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := p.Admit(ctx, "", file); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("waiting: %v", err)
	}
	h, err := readHeader(file)
	must(t, err)
	if _, err := h.decode(ctx, file); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("decoding: %v", err)
	}
}
