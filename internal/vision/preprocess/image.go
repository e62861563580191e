package preprocess

import "context"

// An Image is one tile of an image file that has been validated by decoding it once. It keeps the file but not the
// pixels, which can be a thousand times larger. So a waiting request takes no more memory than it sent.
type Image struct {
	imageInfo
	processor *Processor
	key       [32]byte
	file      []byte
	tile      int
}

// imageInfo is what a prompt needs to know about an image before the image is encoded.
type imageInfo struct {
	digest        [32]byte
	rows, columns int
}

// maxImageInfos is far more than the number of images whose pixels are cached, so that a long history of screenshots is
// not decoded again at each turn.
const maxImageInfos = 1 << 16

// Admit validates a PNG, JPEG, WebP or GIF file by decoding it, and returns an Image for each tile. An error
// either comes from ctx or means that the file is bad. Cached results are shared only between calls with the same salt,
// which is the request's cache_salt.
func (p *Processor) Admit(ctx context.Context, salt string, file []byte) ([]*Image, error) {
	key := keyOf(salt, file)
	infos, ok := p.infos.Get(key)
	if !ok {
		tiles, err := p.prepare(ctx, key, file)
		if err != nil {
			return nil, err
		}
		for _, tile := range tiles {
			rows, columns := tile.Grid()
			infos = append(infos, imageInfo{tile.Digest(), rows, columns})
		}
		p.infos.Add(key, infos, len(infos))
	}
	images := make([]*Image, len(infos))
	for tile, info := range infos {
		images[tile] = &Image{info, p, key, file, tile}
	}
	return images, nil
}

// Digest returns the hash of the image's token grid and processed pixels.
func (i imageInfo) Digest() [32]byte { return i.digest }

// Grid returns the image's size in tokens.
func (i imageInfo) Grid() (rows, columns int) { return i.rows, i.columns }

// Open returns a function that writes the image's patches (see Processed.Patch). It decodes the file again if the
// pixels are no longer cached.
func (i *Image) Open(ctx context.Context) (func(dst []float32, n int), error) {
	p := i.processor
	opened := p.opened.Load()
	if opened == nil || opened.key != i.key {
		tiles, err := p.prepare(ctx, i.key, i.file)
		if err != nil {
			return nil, err
		}
		opened = &openedImage{i.key, tiles}
	}
	if i.tile < len(opened.tiles)-1 {
		p.opened.Store(opened)
	} else {
		p.opened.CompareAndSwap(opened, nil)
	}
	return opened.tiles[i.tile].Patch, nil
}

type openedImage struct {
	key   [32]byte
	tiles []*Processed
}
