package responses

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/intake"
)

// A history is the items that the model sees for a request: the items of the previous response, then the request's own
// input with every reference resolved.
type history struct {
	previous *itemNode // the last item of the previous response, or nil
	items    []historyItem
}

type historyItem struct {
	json json.RawMessage
	// index is the item's place in the request's input, or -1 if it came from the previous response.
	index  int
	stored bool // json belongs to the store; otherwise it points into the request's body
}

// param returns the request field to name in an error about the item at a position of the history.
func (it historyItem) param(position int) string {
	if it.index < 0 {
		return fmt.Sprintf("previous_response_id[%d]", position)
	}
	return fmt.Sprintf("input[%d]", it.index)
}

// readHistory looks up the stored items that a request refers to. The result is held to the limits of a body, because a
// few references can expand to any amount of text.
func readHistory(hc *httpcall.Call, store *Store, previousID string, input responseInput) (*history, error) {
	owner := hc.KeyID
	h := new(history)
	storedBytes := 0
	if previousID != "" {
		previous := store.response(owner, previousID)
		if previous == nil {
			return nil, &apierror.Error{
				Status: http.StatusBadRequest, Param: "previous_response_id", Code: "previous_response_not_found",
				Message: fmt.Sprintf("Previous response with id '%.100s' not found.", previousID),
			}
		}
		h.previous = previous.last
		storedBytes = h.previous.totalBytes()
		if err := hc.TakeWorkerForStored(storedBytes); err != nil {
			return nil, err
		}
		for _, n := range h.previous.since(nil) {
			h.items = append(h.items, historyItem{json: n.json, index: -1, stored: true})
		}
	}
	for i, text := range input {
		item := historyItem{json: json.RawMessage(text), index: i}
		if id, required := referenceIn(text); id != "" || required {
			if found := store.item(owner, id); found != nil {
				item.json, item.stored = found, true
				storedBytes += len(found)
			} else if required {
				missing := apierror.NotFound("Item with id '%.100s' not found.", id)
				missing.Param = "input"
				return nil, missing
			}
		}
		h.items = append(h.items, item)
	}
	if len(h.items) == 0 {
		return nil, apierror.Invalid("input", "is required")
	}
	if err := hc.TakeWorkerForStored(storedBytes); err != nil {
		return nil, err
	}
	return h, h.admit(hc)
}

// referenceIn returns the id of the stored item that an item refers to, if it is a reference. A reasoning item with an
// id and no text is a reference too. It is not required to resolve, because it may come from another server.
func referenceIn(item []byte) (id string, required bool) {
	get := func(path string) gjson.Result { return gjson.GetBytes(item, path) }
	switch get("type").Str {
	case "item_reference":
		return get("id").Str, true
	case "":
		if get("role").Str == "" && get("id").Str != "" {
			return get("id").Str, true
		}
	case "reasoning":
		if get("encrypted_content").Str == "" && get("content.0.text").Str == "" {
			return get("id").Str, false
		}
	}
	return "", false
}

// admit holds the history to the limits of a body, and charges the memory budget for decoding its stored items.
func (h *history) admit(hc *httpcall.Call) error {
	maxBytes := intake.MaxBodyBytes
	if hc.Frontend.Vision != nil {
		maxBytes *= intake.ImageScale
	}
	const advice = "start a new conversation, or send its recent items yourself"
	totalBytes, storedValues := 0, 0
	for _, item := range h.items {
		totalBytes += len(item.json)
		if totalBytes > maxBytes {
			return apierror.Invalid("input", "exceeds %d MiB together with the stored items that it refers to; %s",
				maxBytes>>20, advice)
		}
		if !item.stored {
			continue
		}
		_, values := wire.MeasureJSON(item.json)
		storedValues += values
		if storedValues > wire.ChatBody.MaxValues {
			return apierror.Invalid("input", "refers to stored items with more than %d JSON values; %s",
				wire.ChatBody.MaxValues, advice)
		}
	}
	return wire.ChatBody.Reserve(hc.Memory, storedValues)
}

// chain returns the history as a chain of nodes for the store. The nodes do not keep the request's body alive.
func (h *history) chain(owner httpcall.KeyID) *itemNode {
	last := h.previous
	for _, item := range h.items {
		if item.index < 0 {
			continue
		}
		if !item.stored {
			item.json = bytes.Clone(item.json)
		}
		last = appendItem(owner, last, newItemID(gjson.GetBytes(item.json, "type").Str), item.json)
	}
	return last
}

// itemIDPrefixes are the prefixes that OpenAI gives item ids, by item type.
var itemIDPrefixes = map[string]string{
	"": "msg", "message": "msg", "reasoning": "rs", "compaction": "cmp",
	"function_call": "fc", "custom_tool_call": "ctc", "tool_search_call": "tsc",
	"local_shell_call": "lsh", "shell_call": "sh", "apply_patch_call": "apc",
}

func newItemID(itemType string) string {
	return cmp.Or(itemIDPrefixes[itemType], "item") + "_" + rand.Text()
}
