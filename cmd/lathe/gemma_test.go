package main

import (
	"net/http"
	"strings"
	"testing"

	"lathe/internal/testenv"
)

// gemma4Recipe has the flags of vLLM's fullest recipe for Gemma 4 on one node, but for its address and its template.
const gemma4Recipe = `--tensor-parallel-size 2 --max-model-len 512 --gpu-memory-utilization 0.90 ` +
	`--enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4 --async-scheduling ` +
	`--limit-mm-per-prompt {"image":4,"audio":1} --mm-processor-kwargs {"max_soft_tokens":560} --kv-cache-dtype fp8`

func TestGemmasRecipeServesTextAndRefusesImages(t *testing.T) {
	template := testenv.Data(t, "chat-templates/gemma-4.jinja")
	p := serve(t, tinyModel(t, "gemma4"), append(strings.Fields(gemma4Recipe), "--chat-template", template)...)
	if status, reply := p.nextToken(t, `[{"role": "user", "content": "Hello"}]`, nil); status != http.StatusOK {
		t.Errorf("text got %d %s", status, reply)
	}
	_, withImages := visionModel(t, "qwen3_5")
	status, reply := p.nextToken(t, withImages.Get("messages").Raw, nil)
	const cause = "the vision tower of gemma4 is not implemented"
	if status != http.StatusBadRequest || !strings.Contains(reply.Get("error.message").Str, cause) {
		t.Errorf("an image got %d %s", status, reply)
	}
}
