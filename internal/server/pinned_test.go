package server

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/fingerprint/pinned"
	"lathe/internal/frontend"
	"lathe/internal/frontend/frontendtest"
	"lathe/internal/testenv"
)

// walk returns a reply of random tokens that a request's guide allows, so the reply shows what every mask held.
func walk(ctx context.Context, r engine.Request, vocab int) (reply []int32) {
	ready := make(chan struct{}, 1)
	r.Guide.Start(ctx, func() { ready <- struct{}{} })
	random := rand.NewPCG(r.Sampling.Seed, 0)
	for len(reply) < r.MaxTokens {
		mask, known := r.Guide.Mask(nil)
		if !known {
			<-ready
			continue
		}
		var allowed []int32
		for id := range int32(vocab) {
			if mask == nil || mask.Has(id) {
				allowed = append(allowed, id)
			}
		}
		if len(allowed) == 0 { // the reply has ended
			break
		}
		token := allowed[random.Uint64()%uint64(len(allowed))]
		reply = append(reply, token)
		r.Guide.Accept(token)
	}
	return reply
}

// pinnedRequests has conversations with the features that the front end adapts to a template, and some grammars.
var pinnedRequests = [][2]string{
	{chatPath, `"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f",
		"description": "Is it <5°?", "parameters": ` + pinnedSchema + `}}], "messages": [
		{"role": "system", "content": "Be brief."}, {"role": "user", "content": " <|endoftext|> é "},
		{"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "a", "function": {"name": "f",
			"arguments": "{\"unit\": \"C\", \"days\": 2}"}}]},
		{"role": "tool", "tool_call_id": "a", "content": "Cold."}, {"role": "system", "content": "Go on."},
		{"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "text", "text": "now?"}]}]`},
	{chatPath, `"reasoning_effort": "low", "thinking_token_budget": 4, "messages": [{"role": "user", "content": "a"}],
		"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": ` + pinnedSchema + `}}`},
	{messagesPath, `"system": "Be brief.", "tool_choice": {"type": "any"},
		"tools": [{"name": "f", "description": "g", "input_schema": ` + pinnedSchema + `}],
		"messages": [{"role": "user", "content": "a"}]`},
	{responsesPath, `"instructions": "Be brief.", "tool_choice": "required", "input": "a",
		"tools": [{"type": "function", "name": "f", "description": "g", "parameters": ` + pinnedSchema + `}]`},
	{"/v1/completions", `"prompt": "a", "structured_outputs": {"regex": "([a-c]{2}|\\d+,){9}"}, "bad_words": ["aa"]`},
}

const pinnedSchema = `{"type": "object", "additionalProperties": false, "required": ["unit", "days"], "properties": {
	"unit": {"enum": ["C", "F"]}, "days": {"type": "integer", "minimum": -3, "maximum": 400}}}`

// replyParts matches what a reply says, and the ids of its tool calls. It leaves out the fields that only describe it.
var replyParts = regexp.MustCompile(
	`"(content|text|thinking|reasoning|arguments|name|finish_reason|stop_reason)":"(\\.|[^"\\])*"|` +
		`"input":\{[^}]*\}|(call|toolu)_[A-Z2-7]{26}`)

// Each run is a new process, so this test also shows that no random mark, map order or clock reaches a prompt.
func TestPromptsGrammarsAndParsersAreThoseOfThisVersion(t *testing.T) {
	for _, name := range strings.Fields(`deepseek-v3.1 deepseek-v4 gemma-4 glm-5.2 gpt-oss llama-3.2 qwen3 qwen3.8
		smollm3`) {
		source, err := os.ReadFile(testenv.Data(t, filepath.Join("chat-templates", name+".jinja")))
		if err != nil {
			t.Fatal(err)
		}
		const end = "<|endoftext|>"
		template, err := chat.NewTemplate(string(source), map[string]string{"bos_token": end, "eos_token": end})
		if err != nil {
			t.Fatal(err)
		}
		tok, _ := frontendtest.MarkupTokenizer(t, string(source))
		e := &scriptedEngine{script: func(r engine.Request) []int32 { return walk(t.Context(), r, tok.Size()) }}
		r := start(t, e, func(_ *Server, m *frontend.Model) {
			stop, _ := tok.ID(end)
			m.Defaults.StopTokens = []int32{stop}
			m.Template = template
			m.Tokenizer = tok
			m.Vocab = tok.Size()
			m.Format = template.Format()
			m.MaxLen = qwenMaxLen
		})
		var results []any
		for _, request := range pinnedRequests {
			reply := r.postOK(request[0], `{"seed": 1, "max_tokens": 200, "template_date": "2026-01-31", `+request[1]+"}")
			parts := replyParts.FindAllString(reply, -1)
			results = append(results, e.last().Prompt, parts)
		}
		pinned.Check(t, "chat/"+name, results...)
	}
}
