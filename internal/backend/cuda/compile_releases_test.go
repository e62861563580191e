package cuda

import (
	"testing"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

func TestReleasedMoEsWithGQACompileWithoutSpills(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these models")
	}
	releases := []string{"MiniMaxAI--MiniMax-M2.7", "zai-org--GLM-4.5-Air", "Qwen--Qwen3-Next-80B-A3B-Instruct",
		"openai--gpt-oss-20b"}
	forCards(t, mainCapabilities, func(t *testing.T, card *driver.Device) {
		var specs []kernel.Spec
		for _, release := range releases {
			specs = append(specs, kernelsOfRelease(t, card, release, 4, 1, 4)...)
		}
		compileWithoutSpills(t, card.Capability, specs)
	})
}
