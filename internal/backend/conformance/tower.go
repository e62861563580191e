package conformance

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// CompileTower is a back end's constructor for vision encoders.
type CompileTower func(*graph.Program, backend.Limits) (backend.Encoder, error)

// TowerCase is a small tower that uses every vision operation, and an image of Height by Width tokens.
type TowerCase struct {
	Heads, Dim, MLP, Height, Width int
	DType, Cache                   arith.DType
}

// Program records the tower, with random weights.
func (c TowerCase) Program() *graph.Program {
	hidden := c.Heads * c.Dim
	s := nn.Root()
	vit := nn.ViT{Patch: 2, Frames: 2, Side: 2, Hidden: hidden, Heads: c.Heads, Layers: 2, Theta: 100,
		Bias: true, QKNorm: &norm, Taps: []int{0},
		MLP:  nn.GELUMLP{Width: c.MLP, Out: hidden, Tanh: true},
		Norm: func(s nn.Scope, x *graph.Value) *graph.Value { return nn.LayerNorm(s, x, hidden, norm.Eps) }}
	x := vit.Norm(s, vit.Forward(s, vit.AddPositions(s, vit.Embed(s), 3)))
	x = s.GELU(nn.LayerNorm(s, nn.Linear(s, x, c.MLP, graph.Replicated, false), c.MLP, norm.Eps), false)
	s.EmbeddingOutput(s.Concat(x, nn.LayerNorm(s, vit.Tapped(s, 0), 4*hidden, norm.Eps), 1))
	s.Randomize(c.DType)
	// Biases of the usual size would swamp the matmuls' results, and leave attention nothing to tell apart.
	for _, op := range s.Ops {
		if op, ok := op.(*graph.Linear); ok && op.Bias != nil {
			op.Bias.Offset = -0.75
		}
	}
	return s.Program
}

// CheckTower checks that an encoder matches the reference, and that it gives the same bits however an image is sliced.
func (t Target) CheckTower(c TowerCase) error {
	s := &suite{Target: t, Case: Case{Cache: c.Cache}, rng: newRand(1)}
	return s.part(fmt.Sprintf("%+v", c), func() {
		p := c.Program()
		image := graph.ImageSpan{Height: int32(c.Height), Width: int32(c.Width), Side: 2}
		patches := make([]float32, image.Len()*p.Tower.In)
		limits := backend.TowerLimits(maxChunk, image.Len(), c.Cache)
		for i := range patches {
			patches[i] = float32(20 * s.rng.NormFloat64())
		}
		own, err := t.CompileTower(p, limits)
		must(err)
		defer own.Close()
		reference, err := t.ReferenceTower(p, limits)
		must(err)
		defer reference.Close()

		// The smaller image must not see anything left over from the larger image before it.
		for _, image := range []graph.ImageSpan{image, {Height: 1, Width: 3, Side: 2}} {
			want := encode(reference, p.Tower, image, patches, limits.Rows, nil)
			got := encode(own, p.Tower, image, patches, limits.Rows, nil)
			for i := range want {
				if off := math.Abs(float64(got[i] - want[i])); !(off == 0 || !s.exact() && off < 0.05) {
					fail("reference: number %d of %v is %v, and should be %v", i, image, got[i], want[i])
				}
			}
			if !slices.Equal(encode(own, p.Tower, image, patches, limits.Rows, s.rng), got) {
				fail("slicing changes %v", image)
			}
		}
	})
}

// encode runs a tower in slices of maxRows rows or, if rng is not nil, of random sizes up to that.
func encode(e backend.Encoder, t *graph.Tower, image graph.ImageSpan, patches []float32, maxRows int,
	rng *rand.Rand) []float32 {
	out := make([]float32, t.Rows(len(t.Ends)-1, image)*t.Out)
	for segment := range t.Ends {
		rows := t.Rows(segment, image)
		for s := (graph.Slice{Image: image, Segment: segment}); s.First < rows; s.First += s.Rows {
			s.Rows = min(maxRows, rows-s.First)
			if rng != nil {
				s.Rows = 1 + rng.IntN(s.Rows)
			}
			switch segment {
			case 0:
				s.Data = patches[s.First*t.In:][:s.Rows*t.In]
			case len(t.Ends) - 1:
				s.Data = out[s.First*t.Out:][:s.Rows*t.Out]
			}
			must(e.Encode(&s))
		}
	}
	return out
}
