package wire

import (
	"bytes"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/membudget"
)

// unsupportedFields lists the request fields of OpenAI, Anthropic, vLLM and SGLang that would change a reply and are
// not implemented. Each maps to the values, besides null, that change nothing. Those are accepted, because clients send
// them by default.
var unsupportedFields = map[string][]string{
	"json_schema": nil,
	"regex":       nil,
	"ebnf":        nil,

	"web_search_options": nil,
	"mcp_servers":        {`[]`},

	"previous_response_id": {`""`},
	"conversation":         nil,
	"background":           {`false`},
	"truncation":           {`"disabled"`, `false`},

	"use_beam_search":      {`false`},
	"best_of":              {`1`},
	"logits_processors":    {`[]`},
	"repetition_detection": nil,
	"watermarking":         {`false`},
	"vllm_xargs":           {`{}`},
	"lora_path":            nil,

	"suffix":             {`""`},
	"chat_template":      nil,
	"prompt_embeds":      nil,
	"kv_transfer_params": {`{}`},
	"return_prompt_text": {`false`},

	"modalities": {`["text"]`},
	"audio":      nil,

	"moderation": nil,
	"verbosity":  {`"medium"`},

	"container":  nil,
	"compaction": nil,
	"thread":     nil,
	"resumption": {`{"type":"disabled"}`},

	"ec_transfer_params":     {`{}`},
	"media_io_kwargs":        {`{}`},
	"return_token_offsets":   {`false`},
	"return_weight_versions": {`false`},
}

// DecodeSupported is Decode, and also refuses the unsupported fields, except those that this route implements.
func DecodeSupported(body []byte, kind BodyKind, memory *membudget.Reservation, v any, implemented ...string) error {
	if err := Decode(body, kind, memory, v); err != nil {
		return err
	}
	for key, value := range gjson.ParseBytes(body[bytes.IndexByte(body, '{'):]).ForEach {
		name := strings.ToLower(key.Str) // Decode matches names in any case too
		harmless, listed := unsupportedFields[name]
		if !listed || slices.Contains(implemented, name) || value.Type == gjson.Null ||
			slices.Contains(harmless, value.Get("@ugly").Raw) {
			continue
		}
		if len(harmless) > 0 {
			return apierror.Unsupported(key.Str,
				"is not supported with this value; leave it out or send %s", harmless[0])
		}
		return apierror.Unsupported(key.Str, "is not supported; leave it out")
	}
	return nil
}
