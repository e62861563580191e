package responses

import (
	"cmp"
	"crypto/rand"
	"errors"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/openai"
)

// object is a JSON object whose order does not matter.
type object = map[string]any

// responder holds a checked Responses request, and writes its reply. It is a frontend.BlockWriter.
type responder struct {
	*frontend.Request
	stream         bool
	tools          map[string]toolIdentity
	hidesReasoning bool
	compacts       bool            // the reply's text is a summary, which becomes a compaction item
	overflow       *apierror.Error // if set, the prompt is too long, and the stream only reports this

	store     *Store
	willStore bool // the response will be stored, or has been
	owner     httpcall.KeyID
	input     *itemNode // the last item of the history

	hc        *httpcall.Call
	fields    object // the response's fields, except its output
	output    []object
	openBlock *frontend.Block // the block of the last output item, while that item is unfinished
	summary   strings.Builder
	events    int
}

func (c *responder) Respond(hc *httpcall.Call) error {
	status, err := c.generate(hc)
	if err != nil {
		c.abandon(err)
		return err
	}
	c.save(status)
	if !c.stream {
		return hc.Reply(http.StatusOK, c.response(status))
	}
	c.send(status, object{"response": c.response(status)})
	return hc.Flush()
}

// generate fills in the output and the usage, and returns the response's status.
func (c *responder) generate(hc *httpcall.Call) (status string, err error) {
	hc.AdoptID(c.ID)
	c.hc = hc
	c.output = []object{}
	hc.SendError = c.sendError
	// The response's id gives access to the stored response, so it must not derive from the request id, which a client
	// may choose.
	maps.Copy(c.fields, object{"id": "resp_" + rand.Text(), "object": "response", "model": c.Frontend.Names[0],
		"created_at": hc.Arrived.Unix(), "completed_at": nil, "error": nil, "incomplete_details": nil, "usage": nil})
	if c.overflow != nil {
		c.BeginReply(frontend.Usage{})
		return "", c.overflow
	}
	if c.stream {
		hc.QueueKeepAlive = c.keepAlive
	}
	last, err := hc.WriteBlocks(c.Request, c)
	if err != nil {
		return "", err
	}
	u := last.Usage
	c.fields["usage"] = object{"input_tokens": u.Prompt, "output_tokens": u.Completion,
		"total_tokens":          u.Prompt + u.Completion,
		"input_tokens_details":  object{"cached_tokens": u.Cached, "cache_write_tokens": 0},
		"output_tokens_details": object{"reasoning_tokens": u.Reasoning}}
	if last.Finish == engine.FinishLength {
		c.fields["incomplete_details"] = object{"reason": "max_output_tokens"}
		return "incomplete", nil
	}
	if c.compacts {
		if err := c.addCompactionItem(); err != nil {
			return "", err
		}
	}
	c.fields["completed_at"] = time.Now().Unix()
	return "completed", nil
}

// abandon ends a response that has failed or whose client has disconnected. If a stream has already sent the response's
// id, the partial response is stored, because a user who stops a reply continues with a conversation that refers to it.
func (c *responder) abandon(err error) {
	if c.openBlock != nil {
		c.openBlock.Truncated = true
		c.fill(c.openBlock)
	}
	if c.events == 0 {
		return
	}
	if errors.Is(err, httpcall.ErrDisconnected) || c.hc.Context().Err() != nil {
		c.save("cancelled")
		return
	}
	apiErr, _ := apierror.Classify(err)
	c.setError(apiErr)
	c.save("failed")
}

// perTurnFields are the fields of a response that usually differ from the previous turn's. The other fields are stored
// once for all responses that share them.
var perTurnFields = []string{"id", "previous_response_id", "status", "created_at", "completed_at", "error",
	"incomplete_details", "usage", "metadata", "seed", "template_date"}

// save stores the response. It must run before the client is told that the response is finished.
func (c *responder) save(status string) {
	if !c.willStore {
		return
	}
	settings := maps.Clone(c.response(status))
	fields := object{}
	delete(settings, "output")
	for _, name := range perTurnFields {
		if value, set := settings[name]; set {
			fields[name] = value
		}
		delete(settings, name)
	}
	last := c.input
	for _, item := range c.output {
		last = appendItem(c.owner, last, item["id"].(string), wire.MarshalPlain(item))
	}
	c.willStore = c.store.add(storedResponse{
		owner: c.owner, id: c.fields["id"].(string), fields: wire.MarshalPlain(fields),
		settings: appendItem(c.owner, nil, rand.Text(), wire.MarshalPlain(settings)), lastInput: c.input, last: last,
	})
}

func (c *responder) response(status string) object {
	c.fields["status"] = status
	c.fields["output"] = c.output
	c.fields["store"] = c.willStore
	return c.Replay().AddTo(c.fields)
}

func (c *responder) setError(apiErr *apierror.Error) {
	code := "server_error"
	if apiErr.Status < http.StatusInternalServerError {
		code = "invalid_prompt"
	}
	c.fields["error"] = object{"code": cmp.Or(apiErr.Code, code), "message": apiErr.Message}
}

func (c *responder) sendError(hc *httpcall.Call, apiErr *apierror.Error) {
	if !hc.Streaming() {
		openai.SendError(hc, apiErr)
		return
	}
	c.setError(apiErr)
	c.send("failed", object{"response": c.response("failed")})
	_ = hc.Flush() // if this fails, the client has disconnected
}

func (c *responder) send(name string, fields object) {
	if c.stream {
		fields["sequence_number"] = c.events
		c.events++
		c.hc.QueueEvent("response."+name, fields)
	}
}

// sendItem sends an event with the last item of the output.
func (c *responder) sendItem(name string) {
	index := len(c.output) - 1
	c.send(name, object{"output_index": index, "item": c.output[index]})
}

// sendPart sends an event about the content of the last output item, which belongs to the block b.
func (c *responder) sendPart(b *frontend.Block, name string, fields object) {
	index := len(c.output) - 1
	fields["item_id"] = c.output[index]["id"]
	fields["output_index"] = index
	if b.Kind != reply.CallStart {
		fields["content_index"] = 0
	}
	c.send(name, fields)
}

func (c *responder) BeginReply(frontend.Usage) {
	if c.events > 0 {
		return // a keep-alive has already sent these events
	}
	c.send("created", object{"response": c.response("in_progress")})
	c.send("in_progress", object{"response": c.fields})
}

// tool returns the tool that a block calls. A model may call a tool that it was not offered.
func (c *responder) tool(b *frontend.Block) toolIdentity {
	if tool, ok := c.tools[b.ToolName]; ok {
		return tool
	}
	return toolIdentity{toolType: "function", name: b.ToolName}
}

// streams reports whether a block has an output item that is streamed as it grows. The item for a built-in tool's call
// is added only when the call ends, because clients parse its action as soon as they see the item.
func (c *responder) streams(b *frontend.Block) bool {
	switch {
	case c.compacts:
		return false
	case b.Kind == reply.Reasoning:
		return !c.hidesReasoning
	case b.Kind == reply.CallStart:
		return !c.tool(b).isBuiltIn()
	}
	return true
}

// contentOf returns the only content part of a message item or a reasoning item.
func contentOf(b *frontend.Block) object {
	if b.Kind == reply.Reasoning {
		return object{"type": "reasoning_text", "text": b.Text.String()}
	}
	return object{"type": "output_text", "text": b.Text.String(), "annotations": []any{}, "logprobs": []any{}}
}

func (c *responder) OpenBlock(b *frontend.Block) {
	if !c.streams(b) {
		return
	}
	var item object
	switch b.Kind {
	case reply.Reasoning:
		item = object{"type": "reasoning", "summary": []any{}, "content": []any{}}
	case reply.Text:
		item = object{"type": "message", "role": "assistant", "content": []any{}}
	default:
		tool := c.tool(b)
		item = object{"type": "function_call", "arguments": ""}
		if tool.toolType == "custom" {
			item = object{"type": "custom_tool_call", "input": ""}
		}
		item["call_id"] = c.callID(b)
		item["name"] = tool.name
		if tool.namespace != "" {
			item["namespace"] = tool.namespace
		}
	}
	item["id"] = newItemID(item["type"].(string))
	item["status"] = "in_progress"
	c.output = append(c.output, item)
	c.openBlock = b
	c.sendItem("output_item.added")
	if b.Kind != reply.CallStart {
		c.sendPart(b, "content_part.added", object{"part": contentOf(b)})
	}
}

func (c *responder) callID(b *frontend.Block) string { return "call_" + c.PartID(0, b.Index) }

func (c *responder) AppendToBlock(b *frontend.Block, text string) {
	switch {
	case c.openBlock == nil:
	case b.Kind == reply.Reasoning:
		c.sendPart(b, "reasoning_text.delta", object{"delta": text})
	case b.Kind == reply.Text:
		c.sendPart(b, "output_text.delta", object{"delta": text, "logprobs": []any{}})
	case c.tool(b).toolType == "function":
		c.sendPart(b, "function_call_arguments.delta", object{"delta": text})
	}
}

// fill copies a block's text to its item, and returns the item.
func (c *responder) fill(b *frontend.Block) object {
	item := c.output[len(c.output)-1]
	text := b.Text.String()
	switch item["type"] {
	case "reasoning":
		item["content"] = []object{contentOf(b)}
		// This is sent even if include does not ask for it: it is all that LangChain sends back of streamed reasoning.
		item["encrypted_content"] = wire.EncodeOpaque(text)
	case "message":
		item["content"] = []object{contentOf(b)}
	case "custom_tool_call":
		item["input"] = gjson.Get(text, "input").String()
	default:
		item["arguments"] = text
	}
	item["status"] = "completed"
	if b.Truncated {
		item["status"] = "incomplete"
	}
	c.openBlock = nil
	return item
}

func (c *responder) CloseBlock(b *frontend.Block) {
	switch {
	case c.openBlock != nil:
		c.closeItem(b)
	case c.compacts && b.Kind == reply.Text:
		c.summary.WriteString(b.Text.String())
	case !c.compacts && b.Kind == reply.CallStart:
		c.addBuiltInCall(b)
	}
}

func (c *responder) closeItem(b *frontend.Block) {
	item, text := c.fill(b), b.Text.String()
	switch item["type"] {
	case "reasoning":
		c.sendPart(b, "reasoning_text.done", object{"text": text})
	case "message":
		c.sendPart(b, "output_text.done", object{"text": text, "logprobs": []any{}})
	case "custom_tool_call":
		c.sendPart(b, "custom_tool_call_input.delta", object{"delta": item["input"]})
		c.sendPart(b, "custom_tool_call_input.done", object{"input": item["input"]})
	default:
		c.sendPart(b, "function_call_arguments.done", object{"arguments": text, "name": item["name"]})
	}
	if b.Kind != reply.CallStart {
		c.sendPart(b, "content_part.done", object{"part": contentOf(b)})
	}
	c.sendItem("output_item.done")
}

// addBuiltInCall adds the item for a call of a built-in tool. A call that was cut short becomes an incomplete
// function_call, so that no client runs half a command or applies half a patch.
func (c *responder) addBuiltInCall(b *frontend.Block) {
	item := builtInCall(c.tool(b).toolType, b.Text.String())
	if item == nil || b.Truncated {
		item = object{"type": "function_call", "name": b.ToolName, "arguments": b.Text.String(), "status": "incomplete"}
	}
	item["id"] = newItemID(item["type"].(string))
	item["call_id"] = c.callID(b)
	setDefault(item, "status", "completed")
	c.addWholeItem(item)
}

func (c *responder) addWholeItem(item object) {
	c.output = append(c.output, item)
	c.sendItem("output_item.added")
	c.sendItem("output_item.done")
}

// keepAlive queues events while the response has no output, because comments do not reset Codex's idle timeout. After
// that it queues comments, because a client may take response.in_progress for the whole response so far, and c.output
// lacks the text of the open item.
func (c *responder) keepAlive() {
	switch {
	case c.events == 0:
		c.BeginReply(frontend.Usage{})
	case len(c.output) == 0:
		c.send("in_progress", object{"response": c.fields})
	default:
		c.hc.QueueComment()
	}
}
