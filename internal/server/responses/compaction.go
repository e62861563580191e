package responses

import (
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
)

// Compaction has the model summarize a conversation. The summary goes to the client as a compaction item. In later
// requests, that item replaces the assistant messages and the tool results before it.

const (
	compactionRequest = "Your replies and the tool results above are about to be removed, " +
		"and a summary will take their place. " +
		"Write that summary now. Say what has been done and found, what was decided, and what remains to do. " +
		"Keep the exact names, paths and values that are needed to carry on. Write only the summary."
	compactionIntroduction = "Your earlier replies and tool results were removed. This is your summary of them:\n\n"
)

func (d *dialogue) addCompaction(it *responseItem) error {
	if it.Type == "context_compaction" && it.Encrypted == "" {
		return nil // Codex uses this item only as a marker, and sends its summary as a message
	}
	summary, ours := wire.DecodeOpaque(it.Encrypted)
	if !ours {
		return apierror.Unsupported(it.param+".encrypted_content",
			"was encrypted by another server, so the history in it cannot be read; send that history itself")
	}
	recent := slices.DeleteFunc(d.messages[d.compacted:],
		func(m dialogueMessage) bool { return m.Role == "assistant" || m.Role == "tool" })
	d.messages = d.messages[:d.compacted+len(recent)]
	if d.compacted > 0 {
		// The new summary covers the previous summary.
		d.messages = slices.Delete(d.messages, d.compacted-1, d.compacted)
	}
	d.addText("user", compactionIntroduction+summary)
	d.compacted = len(d.messages)
	return nil
}

// addCompactionItem ends the output with the summary that the model has written.
func (c *responder) addCompactionItem() error {
	summary := strings.TrimSpace(c.summary.String())
	if summary == "" {
		return apierror.New(http.StatusInternalServerError, "the model wrote no summary of the conversation; try again")
	}
	c.addWholeItem(object{"type": "compaction", "id": newItemID("compaction"),
		"encrypted_content": wire.EncodeOpaque(summary)})
	return nil
}

// A compactionResponder is a checked request to /v1/responses/compact.
type compactionResponder struct{ *responder }

// Compact serves POST /v1/responses/compact.
func Compact(hc *httpcall.Call, store *Store) error {
	return httpcall.ServeGeneration(hc, func(hc *httpcall.Call, body []byte) (compactionResponder, error) {
		return prepareCompaction(hc, store, body)
	})
}

func prepareCompaction(hc *httpcall.Call, store *Store, body []byte) (compactionResponder, error) {
	r, err := readRequest(hc, body)
	if err != nil {
		return compactionResponder{}, err
	}
	if r.Stream {
		return compactionResponder{}, apierror.Invalid("stream",
			"cannot be used on this route; end the input of /v1/responses with a compaction_trigger instead")
	}
	r.Store = new(false)
	c, err := r.prepare(hc, store, true)
	return compactionResponder{c}, err
}

// Respond sends the input for the client's next request: the items that the summary does not replace, then the summary.
func (c compactionResponder) Respond(hc *httpcall.Call) error {
	status, err := c.generate(hc)
	if err != nil {
		return err
	}
	if status != "completed" {
		return apierror.Invalid("input",
			"leaves too little room for its summary; compact a conversation before it fills the context")
	}
	var output []object
	for _, it := range listItems(c.input) {
		switch gjson.GetBytes(it.json, "type").Str {
		case "message", "":
			if gjson.GetBytes(it.json, "role").Str != "assistant" {
				output = append(output, it.resource())
			}
		case "agent_message", "additional_tools", "configuration_update":
			output = append(output, it.resource())
		}
	}
	return hc.Reply(http.StatusOK, c.Replay().AddTo(object{
		"id": c.fields["id"], "object": "response.compaction", "created_at": c.fields["created_at"],
		"output": append(output, c.output...), "usage": c.fields["usage"],
	}))
}
