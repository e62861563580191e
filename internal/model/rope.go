package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"lathe/internal/arith"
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

	// These are YaRN's.
	AttentionFactor *float64 `json:"attention_factor"`
	BetaFast        float64  `json:"beta_fast"`
	BetaSlow        float64  `json:"beta_slow"`
	MScale          float64  `json:"mscale"`
	MScaleAll       float64  `json:"mscale_all_dim"`
	Truncate        *bool    `json:"truncate"`

	Sections []int `json:"mrope_section"`
}

// readRopeObject parses the object that holds a config's RoPE settings. That object may be absent.
func readRopeObject(config []byte) (*ropeConfig, error) {
	var top struct {
		Scaling    map[string]json.RawMessage `json:"rope_scaling"`
		Parameters map[string]json.RawMessage `json:"rope_parameters"`
	}
	if err := decode(config, &top); err != nil {
		return nil, err
	}
	name := "rope_parameters"
	members := top.Parameters
	if len(top.Scaling) > 0 {
		name = "rope_scaling"
		members = top.Scaling
	}
	for key := range members {
		if strings.HasSuffix(key, "_attention") { // the keys are entries of layer_types
			return nil, unsupported(name, "set for each layer type", "one rotary embedding")
		}
	}
	text, err := json.Marshal(members)
	if err != nil {
		return nil, err
	}
	c := &ropeConfig{}
	if err := decode(text, c); err != nil {
		return nil, fmt.Errorf("%s.%w", name, err)
	}
	return c, checkFixed(text, fixedInRope)
}

// ropeSettings is a model's RoPE, together with the effects of its scaling on the rest of the model.
type ropeSettings struct {
	*graph.Rope
	// maxLen is the longest context, which YaRN extends.
	maxLen int
	// mlaScale is YaRN's factor for the scores of MLA.
	mlaScale float64
}

// ropeDefaults are an architecture's defaults in transformers.
type ropeDefaults struct {
	// theta is that of rope_theta. Zero means 10,000.
	theta float64
	// partial is that of partial_rotary_factor, or zero if the architecture always rotates whole heads.
	partial float64
	// sections is that of mrope_section, or nil if the architecture does not use M-RoPE.
	sections []int
}

// readRope resolves the RoPE settings with the precedence that transformers gives them.
func readRope(config []byte, headDim, maxLen int, defaults ropeDefaults) (*ropeSettings, error) {
	var top struct {
		Theta       *float64 `json:"rope_theta"`
		Partial     *float64 `json:"partial_rotary_factor"`
		OriginalLen *float64 `json:"original_max_position_embeddings"`
	}
	if err := decode(config, &top); err != nil {
		return nil, err
	}
	c, err := readRopeObject(config)
	if err != nil {
		return nil, err
	}
	theta := *cmp.Or(c.Theta, top.Theta, new(cmp.Or(defaults.theta, 10000)))
	partial := *cmp.Or(c.Partial, top.Partial, new(cmp.Or(defaults.partial, 1)))
	rotaryDim := int(float64(headDim) * partial)
	switch {
	case partial != 1 && defaults.partial == 0:
		return nil, unsupported("partial_rotary_factor", partial, "a factor of 1")
	case headDim%2 != 0:
		return nil, fmt.Errorf("head_dim is %d; a rotary embedding needs an even one", headDim)
	case partial > 1 || rotaryDim < 2 || rotaryDim%2 != 0:
		return nil, fmt.Errorf("partial_rotary_factor is %v; it must give an even number of a head's %d columns",
			partial, headDim)
	case c.Sections != nil && len(c.Sections) != len(graph.Position{}):
		return nil, fmt.Errorf("mrope_section is %v; it must have three numbers", c.Sections)
	case theta < 1:
		return nil, fmt.Errorf("rope_theta is %v; it must be at least 1", theta)
	}

	freqs := make([]float64, rotaryDim/2)
	for j := range freqs {
		freqs[j] = arith.Pow(theta, -float64(2*j)/float64(rotaryDim))
	}
	rope := &ropeSettings{Rope: &graph.Rope{HeadDim: headDim, Freqs: freqs}, maxLen: maxLen, mlaScale: 1}
	originalLen := *cmp.Or(top.OriginalLen, c.OriginalLen, new(float64(maxLen)))
	switch kind := cmp.Or(c.Type, c.OldType, "default"); kind {
	case "default":
	case "yarn":
		if err := c.scaleYaRN(rope, theta, originalLen); err != nil {
			return nil, err
		}
	case "llama3":
		if c.Factor <= 0 || c.Low <= 0 || c.High <= c.Low {
			return nil, errors.New("llama3 rope scaling needs a positive factor and low_freq_factor, " +
				"and a larger high_freq_factor")
		}
		c.scaleLlama3(freqs, originalLen)
	default:
		return nil, unsupported("rope_type", strconv.Quote(kind), "default, yarn or llama3 rotary embeddings")
	}
	if defaults.sections != nil {
		rope.Axes = c.axes(len(freqs), defaults.sections)
	}
	return rope, nil
}

// axes assigns the frequencies to M-RoPE's three axes in turn, until an axis has filled its section. The remaining
// frequencies use the time axis.
func (c *ropeConfig) axes(n int, defaultSections []int) []uint8 {
	axes := make([]uint8, n)
	sections := c.Sections
	if sections == nil {
		sections = defaultSections
	}
	for j := range axes {
		if j/3 < sections[j%3] {
			axes[j] = uint8(j % 3)
		}
	}
	return axes
}

// scaleLlama3 divides the frequencies that made few rotations over the training context by Factor, keeps those that
// made many rotations, and interpolates between the two.
func (c *ropeConfig) scaleLlama3(freqs []float64, originalLen float64) {
	for j, freq := range freqs {
		rotations := originalLen * freq / (2 * math.Pi)
		kept := min(max((rotations-c.Low)/(c.High-c.Low), 0), 1)
		// The conversion prevents an FMA, which only some processors would use.
		freqs[j] = (1-kept)*freq/c.Factor + float64(kept*freq)
	}
}

// scaleYaRN interpolates as scaleLlama3 does, but by each frequency's index, and also scales the rotated columns. As in
// vLLM, the context grows by the factor even if max_position_embeddings does not say so.
func (c *ropeConfig) scaleYaRN(rope *ropeSettings, theta, originalLen float64) error {
	factor := cmp.Or(c.Factor, float64(rope.maxLen)/originalLen)
	switch {
	case originalLen < 1 || factor < 1 || factor*originalLen > maxScaledLen:
		return fmt.Errorf("yarn has the factor %v and original_max_position_embeddings %v; "+
			"both must be at least 1, and their product at most %d",
			factor, originalLen, maxScaledLen)
	case theta == 1 || c.BetaFast < 0 || c.BetaSlow < 0 || c.MScale < 0 || c.MScaleAll < 0 ||
		c.AttentionFactor != nil && *c.AttentionFactor <= 0:
		return errors.New("yarn needs a rope_theta above 1, and " +
			"attention_factor, beta_fast, beta_slow, mscale and mscale_all_dim must be positive")
	}
	pairs := float64(len(rope.Freqs))
	// indexOf returns the index of the frequency that makes a number of rotations over the training context.
	indexOf := func(rotations float64) float64 {
		return pairs * arith.PreciseLog(originalLen/(2*math.Pi*rotations)) / arith.PreciseLog(theta)
	}
	first := indexOf(cmp.Or(c.BetaFast, 32))
	last := indexOf(cmp.Or(c.BetaSlow, 1))
	if *cmp.Or(c.Truncate, new(true)) {
		first = math.Floor(first)
		last = math.Ceil(last)
	}
	first = max(first, 0)
	last = min(last, 2*pairs-1)
	for j, freq := range rope.Freqs {
		slowed := min(max((float64(j)-first)/cmp.Or(last-first, 0.001), 0), 1)
		rope.Freqs[j] = slowed*freq/factor + float64((1-slowed)*freq)
	}

	mscale := func(strength float64) float64 { return 1 + float64(0.1*strength*arith.PreciseLog(factor)) }
	attentionFactor := mscale(1)
	if c.MScale != 0 && c.MScaleAll != 0 {
		attentionFactor = mscale(c.MScale) / mscale(c.MScaleAll)
	}
	rope.ExtraScale = *cmp.Or(c.AttentionFactor, &attentionFactor) - 1
	rope.mlaScale = mscale(c.MScaleAll) * mscale(c.MScaleAll)
	rope.maxLen = max(rope.maxLen, int(factor*originalLen))
	return nil
}

// maxScaledLen is the longest context whose token indexes a sparse indexer can represent.
const maxScaledLen = 1 << 24
