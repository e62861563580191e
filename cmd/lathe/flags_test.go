package main

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

// These are the flags that the flagship models are usually launched with, on tiny models of their architectures.
func TestFlagshipCommandsStartOrNameTheFlag(t *testing.T) {
	const (
		qwen = "--reasoning-parser qwen3 --enable-auto-tool-choice --max-model-len 512 "
		glm  = "--tool-call-parser glm47 --enable-auto-tool-choice --chat-template-content-format=string --served-model-name glm "
	)
	for _, c := range []struct{ model, flags, ignored, refused string }{
		{"qwen3_5", qwen + "--tool-call-parser qwen3_xml --language-model-only --gpu-memory-utilization 0.92 --max-num-seqs 64 --enable-prefix-caching -tp 1 --seed 1 " +
			`--generation-config vllm --speculative-config {"method":"qwen3_5_mtp","num_speculative_tokens":3,"enforce_eager":true}`, "--seed", ""},
		{"qwen3_5_moe", qwen + "--tool-call-parser qwen3_coder --trust-remote-code --moe-backend triton --mm-encoder-tp-mode data --async-scheduling " +
			"--enable-chunked-prefill --load-format fastsafetensors --max-num-batched-tokens 512",
			"--moe-backend, --trust-remote-code", ""},
		{"qwen4_exp-fp8", qwen + "--tool-call-parser qwen3_coder --quantization fp8 --enable-expert-parallel -O=3 --limit-mm-per-prompt.video 0", "--optimization-level", ""},
		{"glm_moe_dsa", glm + "--reasoning-parser glm45 --tensor-parallel-size 4 --kv-cache-dtype bfloat16 --block-size 64 --speculative-config.method mtp " +
			`--speculative-config.num_speculative_tokens 5 --compilation-config {"cudagraph_mode":"FULL_DECODE_ONLY"}`,
			"--block-size, --compilation-config", ""},
		{"glm5_next", glm + "--reasoning-parser glm47 --tokenizer-mode glm5_next --disable-flashinfer-autotune",
			"--disable-flashinfer-autotune, --tokenizer-mode", ""},
		{"qwen3_5", "--tool-call-parser minimax_m2 --reasoning-parser minimax_m2_append_think --enable-auto-tool-choice " +
			`--enable-expert-parallel --compilation-config {"cudagraph_mode":"PIECEWISE"}`, "--compilation-config", ""},
		{"qwen3_5", "--tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --mm-encoder-tp-mode data --trust-remote-code " +
			"--compilation_config.pass_config.fuse_allreduce_rms true", "--compilation-config", ""},
		{"qwen3_5", "--tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3 --tokenizer-mode deepseek_v32",
			"--tokenizer-mode", ""},
		{"qwen3_5", qwen + "--kv-cache-dtype fp8_e5m2", "", "--kv-cache-dtype"},
		{"qwen3_5", "--quantization fp8", "", "--quantization"},
		{"glm_moe_dsa", glm + "--pipeline-parallel-size 2", "", "--pipeline-parallel-size"},
	} {
		dir, flags := tinyModel(t, c.model), strings.Fields(c.flags)
		if c.refused != "" {
			expectStartRefused(t, append([]string{dir}, flags...), c.refused)
			continue
		}
		p := serve(t, dir, flags...)
		if strings.Contains(c.flags, "--served-model-name") {
			p.model = "glm"
		}
		status, reply := p.complete(t, object{"prompt": "a"})
		if status != http.StatusOK || strings.Count(p.log, "these flags do not apply") != 1 ||
			!strings.Contains(p.log, c.ignored) {
			t.Errorf("%s answered %s after %s", c.model, reply, p.log)
		}
		p.stop(t)
	}
}

func TestFlagsThatWouldChangeResultsAreRefused(t *testing.T) {
	dir := tinyModel(t, "qwen2")
	for flags, words := range map[string][]string{
		"--dtype bfloat16":                          {"--dtype", "float16 weights"},
		"--tool-call-parser pythonic":               {"--tool-call-parser", "hermes"},
		"--reasoning-parser nonsense":               {"--reasoning-parser", "qwen3"},
		"--chat-template missing.jinja":             {"--chat-template", "missing.jinja"},
		"--hf-overrides.nonsense 1":                 {"--hf-overrides", "nonsense"},
		"--override-generation-config.num_beams 2":  {"--override-generation-config", "num_beams"},
		"--override-generation-config.top_p 7":      {"--override-generation-config", "top_p"},
		"--ssl-keyfile key.pem":                     {"--ssl-certfile"},
		"--api-key=":                                {"key is empty"},
		"--allowed-origins * --allow-credentials":   {"--allow-credentials"},
		"--enable-lora --shutdown-timeout tomorrow": {"--enable-lora", "--shutdown-timeout"},
	} {
		expectStartRefused(t, append([]string{dir}, strings.Fields(flags)...), words...)
	}
}

func TestAConfigFileShapesPromptsAndDefaults(t *testing.T) {
	dir := tinyModel(t, "llama")
	template, config := filepath.Join(dir, "mine.jinja"), filepath.Join(dir, "serve.yaml")
	must(t, os.WriteFile(template, []byte("{{ greeting }}{{ messages[0].content }}"), 0o600))
	must(t, os.WriteFile(config, []byte(`
served_model_name: [one, two]
chat-template: `+template+`
default-chat-template-kwargs: {greeting: abc}
hf-overrides: {max_position_embeddings: 1000}
override-generation-config: {max_new_tokens: 3}
log-format: json
port: 1
`), 0o600))
	p := serve(t, dir, "--config", config)
	for variables, want := range map[string]int64{`{}`: 5, `{"greeting": "a"}`: 3} {
		response, err := http.Post(p.url+"/v1/chat/completions", "application/json", strings.NewReader(
			`{"model": "two", "ignore_eos": true, "messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": `+variables+`}`))
		must(t, err)
		body, err := io.ReadAll(response.Body)
		must(t, err)
		must(t, response.Body.Close())
		if usage := gjson.GetBytes(body, "usage"); usage.Get("prompt_tokens").Int() != want ||
			usage.Get("completion_tokens").Int() != 3 {
			t.Errorf("%s gave %s", variables, body)
		}
	}
	p.model = "one"
	if status, reply := p.complete(t, object{"prompt": strings.Repeat("a", 900)}); status != http.StatusOK {
		t.Errorf("a prompt within the overridden length got %s", reply)
	}
	p.stop(t)
	log := p.log + p.laterLog()
	for line := range strings.Lines(log) {
		if !json.Valid([]byte(line)) {
			t.Errorf("the log has the line %s", line)
		}
	}
	if strings.Count(log, `"msg":"request"`) != 3 || strings.Contains(log, "aaaa") {
		t.Errorf("the log is %s", log)
	}
}
