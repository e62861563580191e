package preprocess

import (
	"context"
	"crypto/sha256"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"lathe/internal/lru"
)

// Kind names one of transformers' image processors.
type Kind uint8

// The kinds.
const (
	Qwen     Kind = iota // Qwen2VLImageProcessor
	GLM                  // Glm5NextImageProcessor
	Idefics3             // Idefics3ImageProcessor, and SmolVLMImageProcessor, which is the same
)

// A Processor prepares images for one tower. It is safe for concurrent use.
type Processor struct {
	tower  Geometry
	sizing sizing
	norm   *normTable
	// cache holds the most recently used images, because an agent sends all its earlier screenshots again at each turn.
	cache *lru.Cache[[32]byte, []*Processed]
	infos *lru.Cache[[32]byte, []imageInfo]
	// opened is the image whose tiles are being encoded. Without it, an image that the cache has no room for would be
	// decoded again for each of its tiles.
	opened atomic.Pointer[openedImage]
	// pixelBudget limits the number of pixels that are being decoded and resized at once. A pixel takes about 7 bytes,
	// and at worst 27 (in a progressive CMYK JPEG).
	pixelBudget *semaphore.Weighted
}

// NewProcessor returns a Processor for a tower. config is the image processor's JSON object from the checkpoint, and
// changes is the value of --mm-processor-kwargs, if any. The Processor caches up to cacheBytes of processed images.
func NewProcessor(kind Kind, tower Geometry, config, changes []byte, cacheBytes int) (*Processor, error) {
	s, err := readSettings(kind, tower, config, changes)
	if err != nil {
		return nil, err
	}
	return &Processor{
		tower: tower, sizing: s.sizing(), norm: s.normTable(), pixelBudget: semaphore.NewWeighted(maxPixels),
		cache: lru.New[[32]byte, []*Processed](cacheBytes), infos: lru.New[[32]byte, []imageInfo](maxImageInfos),
	}, nil
}

// Settings returns plain data that differs between any two processors that could give different patches.
func (p *Processor) Settings() any { return []any{p.tower, p.sizing, p.norm} }

// MaxTileTokens returns an upper bound on the number of tokens in one tile.
func (p *Processor) MaxTileTokens() int {
	if p.tower.Tile > 0 {
		return p.tokensIn(size{p.tower.Tile, p.tower.Tile})
	}
	return p.sizing.maxArea() / (p.tower.tokenSide() * p.tower.tokenSide())
}

// MaxTokens returns an upper bound on the number of tokens in all tiles of one image.
func (p *Processor) MaxTokens() int {
	if t, ok := p.sizing.(tiling); ok {
		return t.maxTiles() * p.MaxTileTokens()
	}
	return p.MaxTileTokens()
}

func (p *Processor) tokensIn(s size) int {
	return (s.width / p.tower.tokenSide()) * (s.height / p.tower.tokenSide())
}

// Layout returns the number of tokens in each of an image's tiles, and the markers: the text that a prompt has before
// each tile and after the last. Without markers there is one tile. Layout reads only the file's header, so Admit may
// still find that the file is damaged.
func (p *Processor) Layout(file []byte) (tileTokens int, markers []string, err error) {
	h, err := readHeader(file)
	if err != nil {
		return 0, nil, err
	}
	_, canvas := p.sizing.fit(h.upright())
	if t, ok := p.sizing.(tiling); ok {
		return p.MaxTileTokens(), t.markers(canvas), nil
	}
	return p.tokensIn(canvas), nil, nil
}

// prepare decodes and resizes a file, unless its key is in the cache. It waits while other calls use up the pixel
// budget.
func (p *Processor) prepare(ctx context.Context, key [32]byte, file []byte) ([]*Processed, error) {
	if cached, ok := p.cache.Get(key); ok {
		return cached, nil
	}
	h, err := readHeader(file)
	if err != nil {
		return nil, err
	}
	content, canvas := p.sizing.fit(h.upright())
	weight := int64(min(max(h.stored.area(), content.area(), canvas.area()), maxPixels))
	if err := p.pixelBudget.Acquire(ctx, weight); err != nil {
		return nil, err
	}
	defer p.pixelBudget.Release(weight)
	if cached, ok := p.cache.Get(key); ok { // another call processed the same file during the wait
		return cached, nil
	}
	pixels, err := h.decode(ctx, file)
	if err != nil {
		return nil, err
	}
	var tiles []*Processed
	for _, tile := range p.sizing.cut(pixels, content, canvas) {
		tiles = append(tiles, newProcessed(tile, p.tower, p.norm))
	}
	p.cache.Add(key, tiles, cacheCost(tiles...))
	return tiles, nil
}

func cacheCost(tiles ...*Processed) (bytes int) {
	const bookkeeping = 256
	for _, tile := range tiles {
		bytes += len(tile.pixels.rgb) + bookkeeping
	}
	return bytes
}

func keyOf(salt string, file []byte) [32]byte {
	sum := sha256.Sum256(file)
	return sha256.Sum256(append(sum[:], salt...))
}
