package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"

	"lathe/internal/graph"
)

// ropeConfig is rope_parameters in transformers 5, and rope_scaling in transformers 4.
type ropeConfig struct {
	Type    string   `json:"rope_type"`
	OldType string   `json:"type"`
	Theta   *float64 `json:"rope_theta"`
	Partial *float64 `json:"partial_rotary_factor"`

	Factor      float64  `json:"factor"`
	Low         float64  `json:"low_freq_factor"`
	High        float64  `json:"high_freq_factor"`
	OriginalLen *float64 `json:"original_max_position_embeddings"`

	Sections []int `json:"mrope_section"`

	PerLayer map[string]any `json:"full_attention"`
}

// wholeHead stands for the partial_rotary_factor of an architecture that has none.
const wholeHead = 0

// readRope resolves the rotary settings with the precedence that transformers gives them. An architecture
// that has a usual partial factor also spreads its frequencies over the axes of an image.
func readRope(config []byte, headDim, maxLen int, usualPartial float64) (*graph.Rope, error) {
	var top struct {
		Scaling     *ropeConfig `json:"rope_scaling"`
		Parameters  *ropeConfig `json:"rope_parameters"`
		Theta       *float64    `json:"rope_theta"`
		Partial     *float64    `json:"partial_rotary_factor"`
		OriginalLen *float64    `json:"original_max_position_embeddings"`
	}
	if err := decode(config, &top); err != nil {
		return nil, err
	}
	c := cmp.Or(top.Parameters, &ropeConfig{})
	if top.Scaling != nil && !reflect.ValueOf(*top.Scaling).IsZero() {
		c = top.Scaling
	}
	theta := *cmp.Or(c.Theta, top.Theta, new(10000.))
	partial := *cmp.Or(c.Partial, top.Partial, new(cmp.Or(usualPartial, 1)))
	turned := int(float64(headDim) * partial)
	switch {
	case c.PerLayer != nil:
		return nil, unsupported("rope_parameters", "set for each layer type", "one rotary embedding")
	case partial != 1 && usualPartial == wholeHead:
		return nil, unsupported("partial_rotary_factor", partial, "a factor of 1")
	case headDim%2 != 0:
		return nil, fmt.Errorf("head_dim is %d; a rotary embedding needs an even one", headDim)
	case partial > 1 || turned < 2 || turned%2 != 0:
		return nil, fmt.Errorf("partial_rotary_factor is %v; it must give an even number of a head's %d columns", partial, headDim)
	case c.Sections != nil && len(c.Sections) != len(graph.Position{}):
		return nil, fmt.Errorf("mrope_section is %v; it must have three numbers", c.Sections)
	case theta < 1:
		return nil, fmt.Errorf("rope_theta is %v; it must be at least 1", theta)
	}

	freqs := make([]float64, turned/2)
	for j := range freqs {
		freqs[j] = math.Pow(theta, -float64(2*j)/float64(turned))
	}
	switch kind := cmp.Or(c.Type, c.OldType, "default"); kind {
	case "default":
	case "llama3":
		if c.Factor <= 0 || c.Low <= 0 || c.High <= c.Low {
			return nil, errors.New("llama3 rope scaling needs a positive factor and low_freq_factor, and a larger high_freq_factor")
		}
		c.scaleLlama3(freqs, *cmp.Or(top.OriginalLen, c.OriginalLen, new(float64(maxLen))))
	default:
		return nil, unsupported("rope_type", strconv.Quote(kind), "default or llama3 rotary embeddings")
	}
	rope := &graph.Rope{HeadDim: headDim, Freqs: freqs}
	if usualPartial != wholeHead {
		rope.Axes = c.axes(len(freqs))
	}
	return rope, nil
}

// axes deals out the frequencies in turn, for as long as an axis's section lasts.
func (c *ropeConfig) axes(n int) []uint8 {
	sections, axes := c.Sections, make([]uint8, n)
	if sections == nil {
		sections = []int{11, 11, 10}
	}
	for j := range axes {
		if j/3 < sections[j%3] {
			axes[j] = uint8(j % 3)
		}
	}
	return axes
}

// scaleLlama3 slows the frequencies that made few turns over the training context, keeps those
// that made many, and blends between the two.
func (c *ropeConfig) scaleLlama3(freqs []float64, originalLen float64) {
	for j, freq := range freqs {
		turns := originalLen * freq / (2 * math.Pi)
		kept := min(max((turns-c.Low)/(c.High-c.Low), 0), 1)
		freqs[j] = (1-kept)*freq/c.Factor + kept*freq
	}
}
