package server

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"maps"
	"net/http"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
)

// responsesCall is a checked request for a response, and the writing of that.
type responsesCall struct {
	*job
	stream   bool
	tools    map[string]responseTool
	overflow *failure // if set, the only thing to report

	x      *exchange
	fields object // of the response, but for its output
	output []object
	events int
}

func (c *responsesCall) answer(x *exchange) error {
	x.name(c.id)
	c.x, c.output, x.sendError = x, []object{}, c.sendError
	maps.Copy(c.fields, object{"id": "resp_" + x.id, "object": "response", "created_at": x.arrived.Unix(), "model": c.model.Names[0],
		"error": nil, "incomplete_details": nil, "usage": nil})
	if c.overflow != nil {
		c.begin(usage{})
		return c.overflow
	}
	if c.stream {
		x.queueKeepAlive = c.keepAlive
	}
	last, err := x.writeBlocks(c.job, c)
	if err != nil {
		return err
	}
	u, status := last.usage, "completed"
	c.fields["usage"] = object{"input_tokens": u.prompt, "output_tokens": u.reply, "total_tokens": u.prompt + u.reply,
		"input_tokens_details": object{"cached_tokens": u.cached, "cache_write_tokens": 0}, "output_tokens_details": object{"reasoning_tokens": u.reasoning}}
	if last.finish == engine.FinishLength {
		status, c.fields["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	if !c.stream {
		return x.reply(http.StatusOK, c.response(status))
	}
	c.send(status, object{"response": c.response(status)})
	return x.flush()
}

func (c *responsesCall) response(status string) object {
	c.fields["status"], c.fields["output"] = status, c.output
	return c.fields
}

func (c *responsesCall) sendError(x *exchange, f *failure) {
	if !x.streaming {
		sendOpenAIError(x, f)
		return
	}
	code := "server_error"
	if f.status < http.StatusInternalServerError {
		code = "invalid_prompt"
	}
	c.fields["error"] = object{"code": cmp.Or(f.code, code), "message": f.message}
	c.send("failed", object{"response": c.response("failed")})
	_ = x.flush() // if it fails, there is nobody to tell
}

func (c *responsesCall) send(name string, fields object) {
	if c.stream {
		fields["sequence_number"], c.events = c.events, c.events+1
		c.x.queue("response."+name, fields)
	}
}

// sendPart sends an event about what is in a block's item.
func (c *responsesCall) sendPart(b *block, name string, fields object) {
	if fields["item_id"], fields["output_index"] = c.output[b.index]["id"], b.index; b.kind != reply.CallStart {
		fields["content_index"] = 0
	}
	c.send(name, fields)
}

func (c *responsesCall) begin(usage) {
	if c.events > 0 {
		return // a keep-alive has begun the response
	}
	c.send("created", object{"response": c.response("in_progress")})
	c.send("in_progress", object{"response": c.fields})
}

// contentOf returns the one piece of content in a message or in reasoning.
func contentOf(b *block) object {
	if b.kind == reply.Reasoning {
		return object{"type": "reasoning_text", "text": b.text.String()}
	}
	return object{"type": "output_text", "text": b.text.String(), "annotations": []any{}, "logprobs": []any{}}
}

func (c *responsesCall) open(b *block) {
	var item object
	switch tool := c.tools[b.name]; b.kind {
	case reply.Reasoning:
		item = object{"type": "reasoning", "id": "rs_" + rand.Text(), "summary": []any{}, "content": []any{}}
	case reply.Text:
		item = object{"type": "message", "id": "msg_" + rand.Text(), "role": "assistant", "content": []any{}}
	default:
		if item = (object{"type": "function_call", "id": "fc_" + rand.Text(), "arguments": ""}); tool.custom {
			item = object{"type": "custom_tool_call", "id": "ctc_" + rand.Text(), "input": ""}
		}
		if item["call_id"], item["name"] = "call_"+rand.Text(), cmp.Or(tool.name, b.name); tool.namespace != "" {
			item["namespace"] = tool.namespace
		}
	}
	item["status"], c.output = "in_progress", append(c.output, item)
	if c.send("output_item.added", object{"output_index": b.index, "item": item}); b.kind != reply.CallStart {
		c.sendPart(b, "content_part.added", object{"part": contentOf(b)})
	}
}

func (c *responsesCall) grow(b *block, text string) {
	switch {
	case b.kind == reply.Reasoning:
		c.sendPart(b, "reasoning_text.delta", object{"delta": text})
	case b.kind == reply.Text:
		c.sendPart(b, "output_text.delta", object{"delta": text, "logprobs": []any{}})
	case !c.tools[b.name].custom:
		c.sendPart(b, "function_call_arguments.delta", object{"delta": text})
	}
}

func (c *responsesCall) close(b *block) {
	item, text := c.output[b.index], b.text.String()
	switch {
	case b.kind == reply.Reasoning:
		c.sendPart(b, "reasoning_text.done", object{"text": text})
		// LangChain does not ask for this, but sends back nothing else of streamed reasoning.
		item["encrypted_content"] = sealPrefix + base64.StdEncoding.EncodeToString([]byte(text))
	case b.kind == reply.Text:
		c.sendPart(b, "output_text.done", object{"text": text, "logprobs": []any{}})
	case c.tools[b.name].custom:
		item["input"] = gjson.Get(text, "input").String()
		c.sendPart(b, "custom_tool_call_input.delta", object{"delta": item["input"]})
		c.sendPart(b, "custom_tool_call_input.done", object{"input": item["input"]})
	default:
		item["arguments"] = text
		c.sendPart(b, "function_call_arguments.done", object{"arguments": text, "name": item["name"]})
	}
	if b.kind != reply.CallStart {
		item["content"] = []object{contentOf(b)}
		c.sendPart(b, "content_part.done", object{"part": contentOf(b)})
	}
	if item["status"] = "completed"; b.cut {
		item["status"] = "incomplete"
	}
	c.send("output_item.done", object{"output_index": b.index, "item": item})
}
