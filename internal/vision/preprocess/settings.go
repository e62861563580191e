package preprocess

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// classes has the names that transformers gives each kind of processor.
var classes = [...][]string{
	Qwen:     {"Qwen2VLImageProcessor"},
	GLM:      {"Glm5NextImageProcessor"},
	Idefics3: {"Idefics3ImageProcessor", "SmolVLMImageProcessor"},
}

// sizeSettings has the settings that limit an image's size, for messages.
var sizeSettings = [...]string{
	Qwen:     "min_pixels and max_pixels",
	GLM:      "min_image_tokens and max_image_tokens",
	Idefics3: "size and do_image_splitting",
}

// ignoredKwargs lists the keyword arguments that affect only videos, or only how Python does the work.
var ignoredKwargs = strings.Fields(`videos_kwargs fps num_frames min_frames max_frames do_sample_frames video_metadata
	return_metadata max_video_tokens cap_pixels_per_frame max_image_size
	use_fast device disable_grouping return_tensors`)

type settings struct {
	kind  Kind
	tower Geometry // from the processor's config; it must match the model's
	// minSize and maxSize count pixels for Qwen. For GLM they count squares of expand × expand tokens.
	minSize, maxSize, expand int
	// tiling is Idefics3's.
	tiling tiling

	rescale, normalize bool
	factor             float64
	mean, deviation    [3]float64
}

func readSettings(kind Kind, tower Geometry, config, changes []byte) (*settings, error) {
	s := &settings{
		kind: kind, tower: Geometry{Patch: 14, Frames: 2, Merge: 2},
		minSize: 56 * 56, maxSize: 28 * 28 * 1280, expand: 1,
		rescale: true, normalize: true, factor: 1.0 / 255,
		mean:      [3]float64{0.48145466, 0.4578275, 0.40821073},
		deviation: [3]float64{0.26862954, 0.26130258, 0.27577711},
	}
	switch kind {
	case GLM:
		s.minSize = 16
		s.maxSize = 8000
	case Idefics3:
		s.tower = tower // this processor knows nothing of patches
		s.tiling = tiling{side: 364, longestSide: 4 * 364, split: true}
		s.mean = [3]float64{0.5, 0.5, 0.5}
		s.deviation = s.mean
	}
	if err := s.apply(config, tower, false); err != nil {
		return nil, fmt.Errorf("the image processor's config: %w", err)
	}
	if len(changes) > 0 {
		if err := s.apply(changes, tower, true); err != nil {
			return nil, fmt.Errorf("--mm-processor-kwargs: %w", err)
		}
	}
	return s, nil
}

// apply reads the settings in a JSON object. An unknown key in a checkpoint is ignored, as in transformers. An unknown
// key from the user is an error, because the user expects it to have an effect.
func (s *settings) apply(text []byte, tower Geometry, fromUser bool) error {
	var object map[string]json.RawMessage
	if json.Unmarshal(text, &object) != nil {
		return errors.New("not a JSON object")
	}
	maps.DeleteFunc(object, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	// In reverse alphabetical order, min_pixels and max_pixels are applied after size, and so override it.
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(object))) {
		err := s.set(key, object[key])
		if errors.Is(err, errUnknownKey) {
			if !fromUser || key == "images_kwargs" || slices.Contains(ignoredKwargs, key) {
				continue
			}
			return fmt.Errorf("%s is not supported for this model: remove it (%s set an image's size)", key,
				sizeSettings[s.kind])
		}
		if err != nil {
			return fmt.Errorf("%s is %s, but %w", key, strings.Join(strings.Fields(string(object[key])), " "), err)
		}
	}
	if nested := object["images_kwargs"]; fromUser && nested != nil {
		if err := s.apply(nested, tower, true); err != nil {
			return fmt.Errorf("images_kwargs: %w", err)
		}
	}
	return s.check(tower)
}

var errUnknownKey = errors.New("the processor does not read it")

func (s *settings) set(key string, value json.RawMessage) error {
	const longestSide = 256 // keeps the areas computed from these far from overflow
	switch key {
	case "image_processor_type":
		// Matching a prefix also accepts the Fast and Pil variants of the class.
		matches := func(class string) bool {
			return strings.HasPrefix(strings.ToLower(string(value)), `"`+strings.ToLower(class))
		}
		if !slices.ContainsFunc(classes[s.kind], matches) {
			return fmt.Errorf("this model takes %s: use the file from its own repository", classes[s.kind][0])
		}
		return nil
	case "do_resize", "do_convert_rgb":
		return requireValue(value, "true")
	case "resample":
		if s.kind == Idefics3 {
			return requireValue(value, "1") // Lanczos
		}
		return requireValue(value, "3") // bicubic
	case "do_rescale":
		return parseBool(value, &s.rescale)
	case "do_normalize":
		return parseBool(value, &s.normalize)
	case "rescale_factor":
		if json.Unmarshal(value, &s.factor) != nil || s.factor <= 0 {
			return errors.New("must be a number above 0")
		}
		return nil
	case "image_mean":
		return parseChannels(value, &s.mean)
	case "image_std":
		if parseChannels(value, &s.deviation) != nil || slices.Min(s.deviation[:]) <= 0 {
			return errors.New("must be one number or three, all above 0")
		}
		return nil
	}
	switch qwen := s.kind == Qwen; {
	case s.kind == Idefics3:
		return s.setTiling(key, value)
	case key == "patch_size":
		return parseCount(value, &s.tower.Patch, longestSide)
	case key == "temporal_patch_size":
		return parseCount(value, &s.tower.Frames, longestSide)
	case key == "merge_size":
		return parseCount(value, &s.tower.Merge, longestSide)
	case qwen && key == "size":
		return s.setSize(value)
	case qwen && key == "min_pixels", !qwen && key == "min_image_tokens":
		return parseCount(value, &s.minSize, maxPixels)
	case qwen && key == "max_pixels", !qwen && key == "max_image_tokens":
		return parseCount(value, &s.maxSize, 1<<53)
	case !qwen && key == "patch_expand_factor":
		return parseCount(value, &s.expand, longestSide)
	}
	return errUnknownKey
}

// setSize reads the size object. Despite their names, shortest_edge and longest_edge are areas. Qwen2.5-VL's first
// configs call them min_pixels and max_pixels instead.
func (s *settings) setSize(value json.RawMessage) error {
	wrong := errors.New(`must be like {"shortest_edge": 65536, "longest_edge": 16777216}, both in pixels of area`)
	var object map[string]json.RawMessage
	if json.Unmarshal(value, &object) != nil {
		return wrong
	}
	names := map[string]string{
		"shortest_edge": "min_pixels", "min_pixels": "min_pixels", "longest_edge": "max_pixels",
		"max_pixels": "max_pixels",
	}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		if string(object[key]) == "null" {
			continue
		}
		if names[key] == "" {
			return wrong
		}
		if err := s.set(names[key], object[key]); err != nil {
			return fmt.Errorf("its %s %w", key, err)
		}
	}
	return nil
}

func (s *settings) check(tower Geometry) error {
	for _, c := range []struct {
		key       string
		got, want int
	}{
		{"patch_size", s.tower.Patch, tower.Patch},
		{"temporal_patch_size", s.tower.Frames, tower.Frames},
		{"merge_size", s.tower.Merge, tower.Merge},
		{"the longest_edge of max_image_size", s.tiling.side, tower.Tile},
	} {
		if c.got != c.want {
			return fmt.Errorf("%s is %d, but the vision tower's is %d: set it to that", c.key, c.got, c.want)
		}
	}
	unit := s.tower.tokenSide() * s.expand
	if limit := maxPixels / (unit * unit); s.kind == GLM && s.minSize > limit {
		return fmt.Errorf("min_image_tokens is %d, but must be at most %d", s.minSize, limit)
	}
	return nil
}

func (s *settings) sizing() sizing {
	// No canvas is this large, so a higher limit would only inflate MaxTokens.
	const unreachable = 2 * maxPixels
	unit := s.tower.tokenSide() * s.expand
	switch s.kind {
	case GLM:
		return glmSizing{bounds{unit, s.minSize * unit * unit, min(s.maxSize, unreachable/(unit*unit)) * unit * unit}}
	case Idefics3:
		return s.tiling
	}
	return qwenSizing{bounds{unit, s.minSize, min(s.maxSize, unreachable)}}
}

// normTable builds the table with the same rounding as transformers, which rescales the mean and the standard deviation
// instead of the pixels.
func (s *settings) normTable() *normTable {
	var table normTable
	for c := range table {
		mean := float32(s.mean[c])
		deviation := float32(s.deviation[c])
		if s.rescale {
			mean = float32(mean * float32(1/s.factor))
			deviation *= float32(1 / s.factor)
		}
		for i := range table[c] {
			v := float32(i)
			if s.normalize {
				v = (v - mean) / deviation
			} else if s.rescale {
				v *= float32(s.factor)
			}
			table[c][i] = v
		}
	}
	return &table
}

func requireValue(value json.RawMessage, implemented string) error {
	if string(value) != implemented {
		return fmt.Errorf("only %s is implemented", implemented)
	}
	return nil
}

func parseBool(value json.RawMessage, to *bool) error {
	if json.Unmarshal(value, to) != nil {
		return errors.New("must be true or false")
	}
	return nil
}

func parseCount(value json.RawMessage, to *int, limit int) error {
	var n float64 // allows 1e6
	if json.Unmarshal(value, &n) != nil || n < 1 || n > float64(limit) || n != float64(int(n)) {
		return fmt.Errorf("must be a whole number from 1 to %d", limit)
	}
	*to = int(n)
	return nil
}

func parseChannels(value json.RawMessage, to *[3]float64) error {
	list := make([]float64, 1)
	if json.Unmarshal(value, &list[0]) != nil && json.Unmarshal(value, &list) != nil ||
		len(list) != 1 && len(list) != 3 {
		return errors.New("must be one number or three")
	}
	for c := range to {
		to[c] = list[c%len(list)]
	}
	return nil
}
