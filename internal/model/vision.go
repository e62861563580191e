package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// Vision is a model's vision tower, and the form of its input.
type Vision struct {
	Program *graph.Program
	// Token is the placeholder that a prompt has for each of an image's embeddings.
	Token int32
	// Patch is the side of a patch in pixels. A patch holds Frames copies of a still image.
	Patch, Frames int
	// Tile is the side of the tower's input in pixels, or zero if it takes images of any size. A tile's tokens must be
	// given as a grid of one row.
	Tile int
}

// ErrNoTower says that the architecture or the checkpoint has no vision tower.
var ErrNoTower = errors.New("the checkpoint has no vision tower")

// towerPrefix starts the names of the tensors of Qwen's and GLM's towers.
const towerPrefix = "model.visual."

// inTower reports whether a tensor belongs to one of the towers that are implemented.
func inTower(name string) bool {
	isUnder := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	return isUnder(towerPrefix) || slices.ContainsFunc(idefics3TowerPrefixes, isUnder)
}

// A tower reads the settings of a model's vision tower, and records it.
type tower func(m *Model) (*Vision, error)

// HasTower reports whether the config describes a vision tower.
func (m *Model) HasTower() bool { return m.tower != nil && m.visionConfig() != nil }

func (m *Model) visionConfig() *json.RawMessage {
	var top struct {
		Vision *json.RawMessage `json:"vision_config"`
	}
	_ = decode(m.config, &top) // cannot fail, since any value is a raw message
	return top.Vision
}

// Vision records the vision tower and binds it. If weights is nil, the tower gets random weights.
func (m *Model) Vision(weights *checkpoint.Weights) (*Vision, error) {
	if !m.HasTower() || weights != nil && !slices.ContainsFunc(weights.Names(), inTower) {
		return nil, ErrNoTower
	}
	v, err := m.tower(m)
	if err != nil {
		return nil, fmt.Errorf("config.json: vision_config: %w", err)
	}
	if weights == nil {
		v.Program.Randomize(m.declaredDType)
		return v, nil
	}
	b := m.binder(weights)
	b.quantizable = quantizable(v.Program)
	for _, w := range v.Program.Weights {
		if err := b.bind(w); err != nil {
			return nil, err
		}
	}
	return v, b.checkUsed(m.Type, inTower)
}

// visionConfig has the settings of Qwen's and GLM's towers.
type visionConfig struct {
	Layers     int     `json:"depth"`
	Hidden     int     `json:"hidden_size"`
	MLPWidth   int     `json:"intermediate_size"`
	Heads      int     `json:"num_heads"`
	Out        int     `json:"out_hidden_size"`
	Activation string  `json:"hidden_act"`
	Channels   int     `json:"in_channels"`
	Patch      int     `json:"patch_size"`
	Frames     int     `json:"temporal_patch_size"`
	Side       int     `json:"spatial_merge_size"`
	Theta      float64 `json:"rope_theta"` // unless rope_parameters has one
	HeadDim    int     `json:"head_dim"`   // zero means Hidden / Heads

	// These are other names for depth and num_heads, and take precedence.
	HiddenLayers   *int `json:"num_hidden_layers"`
	AttentionHeads *int `json:"num_attention_heads"`

	// These are Qwen's.
	Positions int   `json:"num_position_embeddings"`
	Taps      []int `json:"deepstack_visual_indexes"`

	// These are GLM's.
	Bias        bool    `json:"attention_bias"`
	Eps         float32 `json:"rms_norm_eps"`
	MergerWidth int     `json:"projection_intermediate_size"`
	Limit       float32 `json:"swiglu_limit"`

	Token int32 `json:"-"` // image_token_id, from the top level of the config
}

// read applies the config.json over the defaults that c holds. deepStack says whether the architecture has DeepStack.
func (c *visionConfig) read(m *Model, deepStack bool) error {
	// Both towers have these defaults.
	c.Channels = 3
	c.Frames = 2
	c.Side = 2
	c.Heads = 16
	c.Bias = true
	c.Theta = 10000
	top := struct {
		Token *int32 `json:"image_token_id"`
	}{&c.Token}
	config := *m.visionConfig()
	if err := cmp.Or(decode(config, c), decode(m.config, &top), checkFixed(config, fixedInTowers)); err != nil {
		return err
	}
	rope, err := readRopeObject(config)
	if err != nil {
		return err
	}
	c.Layers = *cmp.Or(c.HiddenLayers, &c.Layers)
	c.Heads = *cmp.Or(c.AttentionHeads, &c.Heads)
	c.Theta = *cmp.Or(rope.Theta, &c.Theta)
	ropeType := cmp.Or(rope.Type, rope.OldType, "axial")

	err = cmp.Or(
		checkSizes(
			size{"depth", c.Layers, 1 << 8},
			size{"hidden_size", c.Hidden, 1 << 14},
			size{"intermediate_size", c.MLPWidth, 1 << 18},
			size{"num_heads", c.Heads, 1 << 8},
			size{"patch_size", c.Patch, 64},
			size{"temporal_patch_size", c.Frames, 8},
			size{"spatial_merge_size", c.Side, 8},
		),
		checkMultiple("hidden_size", c.Hidden, "four times num_heads", 4*c.Heads),
	)
	switch hidden := m.hiddenSize(); {
	case err != nil:
		return err
	case len(c.Taps) > 0 && !deepStack:
		return unsupported("deepstack_visual_indexes", "set", "no DeepStack features")
	case c.Channels != 3:
		return unsupported("in_channels", c.Channels, "three colours")
	case ropeType != "axial" && ropeType != "default":
		return unsupported("rope_type", strconv.Quote(ropeType), "axial rotary embeddings")
	case c.Theta < 1:
		return fmt.Errorf("rope_theta is %v; it must be at least 1", c.Theta)
	case c.HeadDim != 0 && c.HeadDim != c.Hidden/c.Heads:
		return unsupported("head_dim", c.HeadDim, "heads of hidden_size / num_heads")
	case c.Out != hidden:
		return fmt.Errorf("out_hidden_size is %d; it must be the text model's hidden_size, %d", c.Out, hidden)
	}
	return m.checkImageToken(c.Token)
}

func (m *Model) hiddenSize() int { return graph.Rows(m.Program.Ops[0]).Width }

func (m *Model) checkImageToken(token int32) error {
	if token < 0 || int(token) >= m.Program.Vocab() {
		return fmt.Errorf("image_token_id is %d, outside the vocabulary of %d", token, m.Program.Vocab())
	}
	return nil
}

func towerScope() nn.Scope { return nn.Root().In(strings.TrimSuffix(towerPrefix, ".")) }

func (c *visionConfig) vision(s nn.Scope) *Vision {
	return &Vision{Program: s.Program, Token: c.Token, Patch: c.Patch, Frames: c.Frames}
}

func (c *visionConfig) vit() nn.ViT {
	return nn.ViT{Patch: c.Patch, Frames: c.Frames, Side: c.Side, Hidden: c.Hidden, Heads: c.Heads, Layers: c.Layers,
		Theta: c.Theta, Bias: true}
}

const tanhGELU = "gelu_pytorch_tanh"

// A qwenTowerVariant has the default of image_token_id, and the layers that DeepStack reads.
type qwenTowerVariant struct {
	token int32
	taps  []int
}

var qwenTower = qwenTowerVariant{token: 248056}.record

// record gives each image token its embedding, followed by its DeepStack features.
func (v qwenTowerVariant) record(m *Model) (*Vision, error) {
	const eps = 1e-6
	c := &visionConfig{Layers: 27, Hidden: 1152, MLPWidth: 4304, Out: 3584, Activation: tanhGELU, Patch: 16,
		Positions: 2304, Token: v.token}
	err := cmp.Or(c.read(m, len(v.taps) > 0), checkSizes(size{"num_position_embeddings", c.Positions, 1 << 14}))
	if err != nil {
		return nil, err
	}
	for i, layer := range v.taps {
		if layer < 0 || layer >= c.Layers || i > 0 && layer <= v.taps[i-1] {
			return nil, fmt.Errorf("deepstack_visual_indexes is %v; it must rise, and stay below depth, %d",
				v.taps, c.Layers)
		}
	}
	if c.Activation != tanhGELU && c.Activation != "gelu" {
		return nil, unsupported("hidden_act", strconv.Quote(c.Activation), "gelu or "+tanhGELU)
	}
	vit := c.vit()
	vit.Norm = func(s nn.Scope, x *graph.Value) *graph.Value { return nn.LayerNorm(s, x, c.Hidden, eps) }
	vit.MLP = nn.GELUMLP{Width: c.MLPWidth, Out: c.Hidden, Tanh: c.Activation == tanhGELU, Prefix: "linear_"}
	vit.Taps = v.taps
	merger := nn.GELUMLP{Width: c.Side * c.Side * c.Hidden, Out: c.Out, Prefix: "linear_"}

	s := towerScope()
	x := vit.Embed(s) // [patches, hidden]
	x = vit.AddPositions(s.In("pos_embed"), x, int(math.Sqrt(float64(c.Positions))))
	x = vit.Forward(s, x) // [tokens, patches of a token, hidden]
	x = merger.Forward(s.In("merger"), vit.Norm(s.In("merger.norm"), x))
	for tap := range v.taps {
		s := s.In("deepstack_merger_list." + strconv.Itoa(tap))
		// Unlike the last merger, these normalise all of a token's patches together.
		features := nn.LayerNorm(s.In("norm"), vit.Tapped(s, tap), merger.Width, eps)
		x = s.Concat(x, merger.Forward(s, features), 1)
	}
	s.EmbeddingOutput(x)
	return c.vision(s), nil
}

// glmBlockEps is the epsilon of the two norms in each block of GLM-5.3-Flash's tower, whatever rms_norm_eps says.
//
// The release says 1e-5, and transformers and SGLang follow it. vLLM overrides it: its source says that the tower was
// trained with 1e-6, and that 1e-5 gives repetitive descriptions. That is the only evidence from the real weights, and
// Lathe replaces vLLM, so Lathe does the same. As in vLLM, the query, key and final norms keep the release's 1e-5.
const glmBlockEps = 1e-6

func glmTower(m *Model) (*Vision, error) {
	c := &visionConfig{Layers: 24, Hidden: 1024, MLPWidth: 4096, Out: 1536, Activation: "silu", Patch: 14, Eps: 1e-5,
		MergerWidth: 10240, Limit: 10, Token: 154854}
	switch err := cmp.Or(
		c.read(m, false),
		checkSizes(size{"projection_intermediate_size", c.MergerWidth, 1 << 18}),
	); {
	case err != nil:
		return nil, err
	case c.Activation != "silu" && c.Activation != "swish":
		return nil, unsupported("hidden_act", strconv.Quote(c.Activation), "silu")
	case c.Limit <= 0 || c.Eps < 0:
		return nil, errors.New("swiglu_limit must be positive, and rms_norm_eps not negative")
	}
	norm := nn.Norm{Eps: c.Eps}
	vit := c.vit()
	vit.Bias = c.Bias
	vit.QKNorm = &norm
	vit.MLP = nn.MLP{Width: c.MLPWidth, Bias: c.Bias, Limit: c.Limit}
	vit.Norm = nn.Norm{Eps: glmBlockEps}.Of

	s := towerScope()
	x := vit.Forward(s, vit.Embed(s)) // [tokens, patches of a token, hidden]
	x = norm.Heads(s.In("post_layernorm"), x, c.Hidden)
	x = vit.Downsample(s.In("downsample"), x, c.Out) // [tokens, out]
	x = nn.Linear(s.In("merger.proj"), x, c.Out, graph.Replicated, false)
	x = s.GELU(nn.LayerNorm(s.In("merger.post_projection_norm"), x, c.Out, 1e-5), false)
	s.EmbeddingOutput(nn.MLP{Width: c.MergerWidth, Limit: c.Limit}.Forward(s.In("merger"), x))
	return c.vision(s), nil
}
