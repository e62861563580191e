package model

import (
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

func layerScope(root nn.Scope, i int) nn.Scope { return root.In("model.layers." + strconv.Itoa(i)) }

// residualLayer is the usual layer: a block that mixes tokens, under a name, and then an MLP.
func residualLayer(s nn.Scope, x *graph.Value, norm nn.Norm, name string, mixer, mlp nn.Block) *graph.Value {
	x = s.Add(x, mixer.Forward(s.In(name), norm.Of(s.In("input_layernorm"), x)))
	return s.Add(x, mlp.Forward(s.In("mlp"), norm.Of(s.In("post_attention_layernorm"), x)))
}
