package cuda

import (
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// releasedBlockDrafters have the sizes of the two drafters that are released for Qwen3.8-27B, with fewer layers.
var releasedBlockDrafters = []string{
	`"architectures": ["DFlash2DraftModel"], "num_attention_heads": 32, "intermediate_size": 17408, "block_size": 8,
		"is_causal": false, "use_swa": true, "sliding_window": 2048,
		"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16`,
	`"architectures": ["DSparkDraftModel"], "num_attention_heads": 40, "intermediate_size": 10240, "block_size": 7,
		"markov_rank": 256, "enable_confidence_head": true, "confidence_head_with_markov": true`,
}

// kernelsOfBlockDrafter returns the kernels that a drafter adds to those of its target model.
func kernelsOfBlockDrafter(t *testing.T, card *driver.Device, settings string, ranks int) []kernel.Spec {
	m, err := model.Build(shapes.Config("qwen3.8-27b", `"num_hidden_layers": 8`))
	must(t, err)
	m.Randomize()
	limits := backend.Limits{Rows: 4096, Outputs: 512, SpecRows: 512, Slots: 64, Pages: 10000}
	targets := planOfRank(t, card, m.Program, ranks, limits).specs
	_, err = m.AddDrafter(model.SeparateDrafter{Config: []byte(`{"vocab_size": 248320, "hidden_size": 5120,
		"num_hidden_layers": 2, "num_key_value_heads": 8, "head_dim": 128, "mask_token_id": 248070,
		"target_layer_ids": [1, 2, 3, 5, 6], ` + settings + `}`)})
	must(t, err)
	selfdraft.QuantizeDrafter(m.Program)
	specs := planOfRank(t, card, m.Program, ranks, limits).specs
	return slices.DeleteFunc(specs, func(s kernel.Spec) bool { return slices.Contains(targets, s) })
}

func TestReleasedBlockDraftersCompileWithoutSpills(t *testing.T) {
	capabilities := []int{90}
	if testenv.Long() {
		capabilities = mainCapabilities
	}
	forCards(t, capabilities, func(t *testing.T, card *driver.Device) {
		var specs []kernel.Spec
		for _, settings := range releasedBlockDrafters {
			specs = append(specs, kernelsOfBlockDrafter(t, card, settings, 1)...)
			specs = append(specs, kernelsOfBlockDrafter(t, card, settings, 4)...)
		}
		if !testenv.Long() { // other tests compile kernels much like the rest
			specs = slices.DeleteFunc(specs, func(s kernel.Spec) bool {
				return s.Name != "draft_candidates" && s.Name != "draft_transition" &&
					!strings.Contains(s.Generated, "block_conv")
			})
		}
		compileWithoutSpills(t, card.Capability, specs)
	})
}
