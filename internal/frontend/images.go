package frontend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"lathe/internal/engine"
	"lathe/internal/frontend/apierror"
	"lathe/internal/vision/fetch"
)

// Vision describes how a model takes images.
type Vision struct {
	Token     int32    // the placeholder token, which the chat template writes once for each image
	MaxImages int      // max images in one request
	Domains   []string // the only hosts that images are fetched from
	// Layout says what an image's placeholder expands to. The image has one or more tiles, each of which is an image to
	// the engine and takes tileTokens placeholders. markers has the text before each tile and after the last. Without
	// markers there is one tile. Layout reads only the file's header.
	Layout func(file []byte) (tileTokens int, markers []string, err error)
	// Prepare decodes an image into its tiles, and bounds its own use of processors and memory. Any error other than
	// ctx's means a bad image. Its cached results are shared only among requests with the same salt.
	Prepare func(ctx context.Context, salt string, file []byte) ([]engine.Image, error)
}

// An image is one image of a request. It starts with a source. Loading replaces the source by the file and its
// layout, and expanding the prompt sets the position of each tile.
type image struct {
	param  string
	source string
	file   []byte
	tokens int // in all tiles and markers

	tileTokens int
	markers    [][]int32 // before each tile, and after the last
	positions  []int     // of each tile's first token
}

// appendTo appends the image's tokens to a prompt, and sets its positions.
func (im *image) appendTo(ids []int32, placeholder int32) []int32 {
	im.positions = nil
	ids = append(ids, im.markers[0]...)
	for _, marker := range im.markers[1:] {
		im.positions = append(im.positions, len(ids))
		for range im.tileTokens {
			ids = append(ids, placeholder)
		}
		ids = append(ids, marker...)
	}
	return ids
}

// place pairs the image's decoded tiles with their positions.
func (im *image) place(tiles []engine.Image) (placed []engine.PromptImage, err error) {
	if len(tiles) != len(im.positions) {
		return nil, fmt.Errorf("an image has %d tiles, but its header gave %d", len(tiles), len(im.positions))
	}
	for i, tile := range tiles {
		if rows, columns := tile.Grid(); rows*columns != im.tileTokens {
			return nil, fmt.Errorf("an image has %d tokens, but its header gave %d", rows*columns, im.tileTokens)
		}
		placed = append(placed, engine.PromptImage{At: im.positions[i], Image: tile})
	}
	return placed, nil
}

func (im *image) unreadable(cause error) error {
	return apierror.Invalid(im.param, "is not an image that can be read: %.300s", cause)
}

// checkImages makes the checks that need no image to be read.
func (fe *Frontend) checkImages(in *ChatInput) error {
	switch {
	case len(in.images) == 0:
		return nil
	case fe.Vision == nil && fe.NoVision != "":
		return apierror.Unsupported(in.images[0].param,
			"is an image, but this server does not accept images: %s", fe.NoVision)
	case fe.Vision == nil:
		return apierror.Unsupported(in.images[0].param, "is an image, but the model %q reads only text", fe.Names[0])
	case in.TooManyImages():
		return apierror.Invalid(in.param, "holds %d images, but a request may have at most %d; leave some out",
			len(in.images), fe.Vision.MaxImages)
	case in.hasProcessorArgs:
		return apierror.Unsupported("mm_processor_kwargs",
			"is not supported; leave it out, and resize the images before sending them")
	}
	return nil
}

// loadImages reads or fetches each image's file, and counts its tokens from the header. It decodes no image.
func (in *ChatInput) loadImages(ctx context.Context, images []*image) error {
	var remote []*image
	for _, im := range images {
		if im.file != nil {
			continue // an earlier trial conversation has loaded it; see ShareImages
		}
		if fetch.Remote(im.source) {
			remote = append(remote, im)
			continue
		}
		file, err := fetch.Inline(im.source)
		if err != nil {
			return apierror.InvalidBecause(im.param, "has a URL that cannot be decoded", err)
		}
		if err := im.load(in.frontend, file); err != nil {
			return err
		}
	}
	if len(remote) == 0 {
		return nil
	}
	files, err := in.fetchImages(ctx, remote)
	if bad, ok := errors.AsType[*fetch.Error](err); ok {
		return apierror.InvalidBecause(remote[bad.Index].param, "could not be fetched", bad)
	}
	for i := 0; i < len(remote) && err == nil; i++ {
		err = remote[i].load(in.frontend, files[i])
	}
	return err
}

func (im *image) load(fe *Frontend, file []byte) error {
	im.source, im.file = "", file
	tileTokens, markers, err := fe.Vision.Layout(file)
	if err != nil {
		return im.unreadable(err)
	}
	im.tileTokens = tileTokens
	im.markers = make([][]int32, max(len(markers), 2))
	im.tokens = (len(im.markers) - 1) * tileTokens
	// A marker stands between added tokens, or has them at its ends, so the text around it cannot change its tokens.
	for i, marker := range markers {
		im.markers[i] = fe.Tokenizer.Encode(marker, false)
		im.tokens += len(im.markers[i])
	}
	return nil
}

func (in *ChatInput) fetchImages(ctx context.Context, images []*image) ([][]byte, error) {
	urls := make([]string, len(images))
	for i, im := range images {
		urls[i] = im.source
	}
	f := fetch.Fetcher{Hosts: in.frontend.Vision.Domains, MaxFileBytes: maxFetchedFile, MaxTotalBytes: maxFetchedBytes,
		FileTimeout: fetchTimeout, TotalTimeout: totalFetchTimeout}
	if err := f.Check(urls); err != nil {
		return nil, err
	}
	if in.BeforeFetch != nil {
		if err := in.BeforeFetch(); err != nil {
			return nil, err
		}
	}
	return f.Fetch(ctx, urls)
}

// DecodeImages decodes the request's images for the engine. Call it after AddChat and before Admit.
func (req *Request) DecodeImages(ctx context.Context) error {
	if len(req.images) == 0 {
		return nil
	}
	decodedImages := make([][]engine.PromptImage, len(req.images))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(decodesAtOnce)
	for i, im := range req.images {
		group.Go(func() error {
			if groupCtx.Err() != nil {
				return groupCtx.Err()
			}
			decoded, err := req.Frontend.Vision.Prepare(groupCtx, req.EngineRequest.Salt, im.file)
			if err != nil {
				return im.unreadable(err)
			}
			decodedImages[i], err = im.place(decoded)
			return err
		})
	}
	err := group.Wait()
	req.EngineRequest.Images = slices.Concat(decodedImages...)
	req.images = nil
	return cmp.Or(ctx.Err(), err)
}

// An ImageCache holds images by the request field that they came from. Its zero value is ready to use.
type ImageCache struct{ byParam map[string]*image }

// ShareImages makes the conversation use the images in cache, and adds its new images to cache. A request that tries
// several versions of its conversation then fetches and reads each image only once.
func (in *ChatInput) ShareImages(cache *ImageCache) {
	if cache.byParam == nil {
		cache.byParam = map[string]*image{}
	}
	for i, im := range in.images {
		if shared := cache.byParam[im.param]; shared != nil {
			in.images[i] = shared
		} else {
			cache.byParam[im.param] = im
		}
	}
}

// TooManyImages reports whether the conversation has more images than one request may have.
func (in *ChatInput) TooManyImages() bool {
	return in.frontend.Vision != nil && len(in.images) > in.frontend.Vision.MaxImages
}
