package anthropic

import (
	"encoding/json"
	"net/http"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
)

// object is a JSON object whose order does not matter.
type object = map[string]any

// responder holds a checked Messages request, and writes its reply. It is a frontend.BlockWriter.
type responder struct {
	*frontend.Request
	stream  bool
	hc      *httpcall.Call
	content []object
	// omitThinking moves the text of each thinking block into its signature.
	omitThinking bool
	appliedEdits []object // the context edits that changed the conversation
}

func (c *responder) Respond(hc *httpcall.Call) error {
	c.hc, c.content = hc, []object{}
	hc.AdoptID(c.ID)
	if c.stream {
		hc.QueueKeepAlive = c.keepAlive
	}
	last, err := hc.WriteBlocks(c.Request, c)
	if err != nil {
		return err
	}
	reason, sequence := "end_turn", any(nil)
	switch {
	case last.Finish == engine.FinishLength:
		reason = "max_tokens"
	case last.EndedWithToolCall():
		reason = "tool_use"
	case last.StopString != "":
		reason = "stop_sequence"
		sequence = last.StopString
	}
	if !c.stream {
		return hc.Reply(http.StatusOK, c.withEdits(c.message(last.Usage, reason, sequence)))
	}
	delta := object{"stop_reason": reason, "stop_sequence": sequence}
	hc.QueueEvent("message_delta", c.withEdits(object{"delta": delta, "usage": reportUsage(last.Usage)}))
	hc.QueueEvent("message_stop", object{})
	return hc.Flush()
}

// withEdits adds the applied context edits to the fields of a message or of a message_delta event.
func (c *responder) withEdits(fields object) object {
	if len(c.appliedEdits) > 0 {
		fields["context_management"] = object{"applied_edits": c.appliedEdits}
	}
	return fields
}

func (c *responder) message(u frontend.Usage, reason, sequence any) object {
	fields := object{"id": "msg_" + c.hc.ID, "type": "message", "role": "assistant", "model": c.Frontend.Names[0],
		"content": c.content, "stop_reason": reason, "stop_sequence": sequence, "usage": reportUsage(u)}
	return c.Replay().AddTo(fields)
}

// reportUsage leaves the cached tokens out of input_tokens, because Anthropic's clients add the two counts.
func reportUsage(u frontend.Usage) object {
	return object{"input_tokens": u.Prompt - u.Cached, "cache_read_input_tokens": u.Cached,
		"cache_creation_input_tokens": 0,
		"output_tokens":               u.Completion, "output_tokens_details": object{"thinking_tokens": u.Reasoning}}
}

func (c *responder) send(name string, fields object) {
	if c.stream {
		c.hc.QueueEvent(name, fields)
	}
}

func (c *responder) BeginReply(u frontend.Usage) {
	u.Completion, u.Reasoning = 0, 0
	c.send("message_start", object{"message": c.message(u, nil, nil)})
	c.send("ping", object{})
}

func (c *responder) OpenBlock(b *frontend.Block) {
	item := object{"type": "text", "text": ""}
	switch b.Kind {
	case reply.Reasoning:
		item = object{"type": "thinking", "thinking": "", "signature": ""}
	case reply.CallStart:
		item = object{"type": "tool_use", "id": "toolu_" + c.PartID(0, b.Index), "name": b.ToolName,
			"input": object{}}
	}
	c.content = append(c.content, item)
	c.send("content_block_start", object{"index": b.Index, "content_block": item})
}

func (c *responder) AppendToBlock(b *frontend.Block, text string) {
	switch b.Kind {
	case reply.Reasoning:
		if c.omitThinking {
			// The empty event still tells a client with an idle timeout that the model is generating.
			text = ""
		}
		c.sendDelta(b, "thinking_delta", "thinking", text)
	case reply.CallStart:
		c.sendDelta(b, "input_json_delta", "partial_json", text)
	default:
		c.sendDelta(b, "text_delta", "text", text)
	}
}

func (c *responder) sendDelta(b *frontend.Block, kind, field, text string) {
	c.send("content_block_delta", object{"index": b.Index, "delta": object{"type": kind, field: text}})
}

func (c *responder) CloseBlock(b *frontend.Block) {
	item := c.content[b.Index]
	text := b.Text.String()
	switch b.Kind {
	case reply.Reasoning:
		// Clients send a thinking block back only if it has a signature. The server never checks signatures.
		signature := c.PartID(0, b.Index)
		if c.omitThinking {
			signature = wire.EncodeOpaque(text)
			text = ""
		}
		item["thinking"], item["signature"] = text, signature
		c.sendDelta(b, "signature_delta", "signature", signature)
	case reply.CallStart:
		if json.Valid([]byte(text)) && gjson.Parse(text).IsObject() {
			item["input"] = json.RawMessage(text)
		}
	default:
		item["text"] = text
	}
	c.send("content_block_stop", object{"index": b.Index})
}

// keepAlive queues a ping, which Anthropic's SDKs skip anywhere in a stream. It cannot send message_start early,
// because that event reports the cached tokens, which are known only with the first token.
func (c *responder) keepAlive() { c.send("ping", object{}) }
