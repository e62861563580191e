package model

import (
	"slices"
	"strings"
)

// A nesting says where a multimodal checkpoint keeps the tensors of its language model.
type nesting uint8

const (
	notNested nesting = iota
	// insideModel has insidePrefix in place of modelPrefix. The LM head keeps its name.
	insideModel
	// aroundModel has aroundPrefix before every name.
	aroundModel
	// insideTextModel is like insideModel, with textModelPrefix.
	insideTextModel
	// aroundBareLayers is like aroundModel, but the decoder layers' names lack modelPrefix. vLLM reads such names for
	// NVIDIA's NVFP4 release of Kimi K2.5.
	aroundBareLayers
)

const (
	modelPrefix  = "model."
	insidePrefix = "model.language_model."
	aroundPrefix = "language_model."

	textModelPrefix  = "model.text_model."
	bareLayersPrefix = "language_model.layers."
)

// nestingOf returns the nesting of a checkpoint that has the named tensors.
func nestingOf(names []string) nesting {
	if slices.ContainsFunc(names, isBareLayer) {
		return aroundBareLayers
	}
	for _, name := range names {
		switch {
		case strings.HasPrefix(name, insidePrefix):
			return insideModel
		case strings.HasPrefix(name, aroundPrefix):
			return aroundModel
		case strings.HasPrefix(name, textModelPrefix):
			return insideTextModel
		}
	}
	return notNested
}

func isBareLayer(name string) bool { return strings.HasPrefix(name, bareLayersPrefix) }

// apply returns the nested name of a text-only checkpoint's tensor. It is the inverse of unnested.
func (n nesting) apply(name string) string {
	rest, inModel := strings.CutPrefix(name, modelPrefix)
	switch {
	case inTower(name):
		return name
	case n == insideModel && inModel:
		return insidePrefix + rest
	case n == insideTextModel && inModel:
		return textModelPrefix + rest
	case n == aroundBareLayers && inModel && isBareLayer(aroundPrefix+rest):
		return aroundPrefix + rest
	case n == aroundModel, n == aroundBareLayers:
		return aroundPrefix + name
	}
	return name
}

// unnested returns the name that a tensor would have in a text-only checkpoint.
func unnested(name string) string {
	for _, prefix := range []string{insidePrefix, textModelPrefix} {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			return modelPrefix + rest
		}
	}
	rest := strings.TrimPrefix(name, aroundPrefix)
	if isBareLayer(name) {
		return modelPrefix + rest
	}
	return rest
}
