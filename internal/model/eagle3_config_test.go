package model

import (
	"slices"
	"testing"
)

// The tiny models have too few layers to tell these rules apart.
func TestEachFormatNamesTheSameAuxiliaryLayers(t *testing.T) {
	for _, config := range []string{
		`{}`,
		`{"eagle_aux_hidden_state_layer_ids": [33, 2, 18], "eagle_config": {"eagle_aux_hidden_state_layer_ids": [5]}}`,
		`{"eagle_aux_hidden_state_layer_ids": null, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}}`,
		`{"eagle_config": {"layer_ids": [2, 18, 33]}}`,
		`{"eagle_config": {"eagle_aux_hidden_state_layer_ids": [], "use_aux_hidden_state": true}}`,
	} {
		var c eagleSettings
		if err := decode([]byte(config), &c); err != nil {
			t.Fatal(err)
		}
		if got := c.auxLayers(36); !slices.Equal(got, []int{2, 18, 33}) {
			t.Errorf("%s gives %v", config, got)
		}
	}
}
