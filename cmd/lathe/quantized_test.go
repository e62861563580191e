package main

import (
	"net/http"
	"strings"
	"testing"
)

func TestAQuantizedCheckpointIsServedAndItsFormatsAreLoggedOnce(t *testing.T) {
	dir := tinyModel(t, "quantized/modelopt-mixed")
	for flags, notes := range map[string]int{"--quantization modelopt_fp4": 1, "--load-format dummy": 0} {
		p := serve(t, dir, strings.Fields(flags)...)
		status, reply := p.complete(t, object{"prompt": "a"})
		if status != http.StatusOK || strings.Count(p.log, `formats="FP8 per tensor, NVFP4"`) != 1 ||
			strings.Count(p.log, "scales for quantized activations are not needed") != notes {
			t.Errorf("with %s, the server answered %s after %s", flags, reply, p.log)
		}
		p.stop(t)
	}
	expectStartRefused(t, []string{dir, "--quantization", "awq"}, "--quantization", "modelopt")
}
