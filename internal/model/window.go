package model

import (
	"fmt"
	"slices"
)

// A windowRule says which layers have the sliding window, if a config sets one and has no layer_types.
type windowRule uint8

const (
	// noWindow refuses a window. transformers ignores the setting in these architectures, and vLLM does not.
	noWindow windowRule = iota
	// windowEverywhere applies to every layer. transformers ignores layer_types, so that must not say otherwise.
	windowEverywhere
	// mistralWindow applies to every layer, and ignores use_sliding_window.
	mistralWindow
	// windowInLaterLayers starts at layer max_window_layers.
	windowInLaterLayers
	windowWithoutRope
	// windowWhereListed applies to no layer, and ignores use_sliding_window.
	windowWhereListed
)

// readWindows returns the sliding window of each layer, or zero for a layer with full attention.
func (c *llamaConfig) readWindows() ([]int, error) {
	rule := c.variant.window
	window := 0
	if c.Window != nil && (c.Sliding || rule == mistralWindow || rule == windowWhereListed) {
		window = *c.Window
	}
	if window < 0 {
		return nil, fmt.Errorf("sliding_window is %d; it must be positive, or null", window)
	}
	byDefault := func(layer int) bool {
		switch rule {
		case windowInLaterLayers:
			return window > 0 && layer >= c.FullLayers
		case windowWithoutRope:
			return window > 0 && !c.hasRope(layer)
		case windowWhereListed:
			return false
		default:
			return window > 0
		}
	}
	sliding, err := c.perLayer("layer_types", c.LayerTypes, byDefault, "sliding_attention", "full_attention")
	if err != nil {
		return nil, err
	}

	// A window that holds the longest context changes nothing, and full attention reuses prefixes better.
	matters := window > 0 && window < c.rope.maxLen
	switch {
	case window == 0 && slices.Contains(sliding, true):
		return nil, unsupported("layer_types", "sliding_attention in some layer", "a sliding_window that is in use")
	case matters && rule == noWindow:
		return nil, unsupported("sliding_window", window, "full attention in every layer")
	case matters && rule == windowEverywhere && slices.Contains(sliding, false):
		return nil, unsupported("layer_types", "full_attention in some layer", "its sliding_window in every layer")
	}
	windows := make([]int, c.Layers)
	for layer := range windows {
		if matters && sliding[layer] {
			windows[layer] = window
		}
	}
	return windows, nil
}
