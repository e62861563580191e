package server

import (
	"bytes"
	"slices"

	"github.com/tidwall/gjson"
)

// unsupported lists the fields of OpenAI, vLLM and SGLang that would change a reply and are not
// implemented. With each come the values, besides null, that change nothing: clients send those
// by default.
var unsupported = map[string][]string{
	"response_format":    {`{"type":"text"}`},
	"structured_outputs": {`{}`},
	"structural_tag":     nil,
	"guided_json":        nil,
	"guided_regex":       nil,
	"guided_choice":      nil,
	"guided_grammar":     nil,
	"json_schema":        nil,
	"regex":              nil,
	"ebnf":               nil,

	"tool_choice":        {`"auto"`, `"none"`},
	"functions":          {`[]`},
	"function_call":      {`"none"`},
	"web_search_options": nil,

	"include_reasoning":     {`true`},
	"thinking_token_budget": {`-1`},

	"use_beam_search":      {`false`},
	"best_of":              {`1`},
	"bad_words":            {`[]`},
	"logits_processors":    {`[]`},
	"logprob_token_ids":    {`[]`},
	"repetition_detection": nil,
	"watermarking":         {`false`},
	"vllm_xargs":           {`{}`},
	"lora_path":            nil,

	"suffix":                 {`""`},
	"chat_template":          nil,
	"truncate_prompt_tokens": nil,
	"prompt_embeds":          nil,
	"kv_transfer_params":     {`{}`},
	"return_prompt_text":     {`false`},

	"modalities": {`["text"]`},
	"audio":      nil,
}

// decodeOpenAI is decode, which also refuses the unsupported fields.
func decodeOpenAI(body []byte, maxValues int, v any) error {
	if err := decode(body, maxValues, v); err != nil {
		return err
	}
	for key, value := range gjson.ParseBytes(body[bytes.IndexByte(body, '{'):]).ForEach {
		harmless, listed := unsupported[key.Str]
		if !listed || value.Type == gjson.Null || slices.Contains(harmless, value.Get("@ugly").Raw) {
			continue
		}
		f := invalid(key.Str, "is not supported; leave it out")
		if len(harmless) > 0 {
			f = invalid(key.Str, "is not supported with this value; leave it out or send %s", harmless[0])
		}
		f.code = "unsupported_parameter"
		return f
	}
	return nil
}
