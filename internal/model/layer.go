package model

import (
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

func layerScope(root nn.Scope, i int) nn.Scope { return root.In("model.layers." + strconv.Itoa(i)) }

// residualLayer is the usual layer: a block that mixes tokens, under a name, and then an MLP.
func residualLayer(s nn.Scope, x *graph.Value, norm nn.Norm, name string, mixer, mlp nn.Block) *graph.Value {
	return mlpHalf(s, mixHalf(s, x, norm, name, mixer), norm, mlp)
}

func mixHalf(s nn.Scope, x *graph.Value, norm nn.Norm, name string, mixer nn.Block) *graph.Value {
	return s.Add(x, mixer.Forward(s.In(name), norm.Of(s.In("input_layernorm"), x)))
}

func mlpHalf(s nn.Scope, x *graph.Value, norm nn.Norm, mlp nn.Block) *graph.Value {
	return s.Add(x, mlp.Forward(s.In("mlp"), norm.Of(s.In("post_attention_layernorm"), x)))
}
