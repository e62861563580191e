package openai

import (
	"strings"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend"
)

// A toolCall is a tool call in a reply, or a piece of one in a stream. Only the first piece has an id, a type and a
// name.
type toolCall struct {
	Index    *int          `json:"index,omitempty"`
	ID       string        `json:"id,omitempty"`
	Type     string        `json:"type,omitempty"`
	Function *functionCall `json:"function,omitempty"`
	Custom   *customCall   `json:"custom,omitempty"`
}

type functionCall struct {
	Name      string `json:"name,omitempty"`
	Arguments string `json:"arguments"`
}

type customCall struct {
	Name  string `json:"name"`
	Input string `json:"input"`
}

// A callWriter turns one choice's events into tool calls. A function's arguments are passed on as they arrive. A call
// of a custom tool is held until it ends, because the model writes its input as a JSON string that must be unescaped.
type callWriter struct {
	request  *frontend.Request
	choice   int
	begun    int    // the tool calls begun so far
	heldName string // the custom tool whose call is being held, if any
	held     strings.Builder
}

// write returns what a delta adds to the choice's calls. custom has the names of the custom tools.
func (w *callWriter) write(d *frontend.Delta, custom map[string]bool) []toolCall {
	var calls []toolCall
	var arguments strings.Builder // the arguments of the last element of calls
	for _, e := range d.Events {
		switch {
		case e.Kind == reply.CallStart:
			calls = w.release(calls)
			w.begun++
			arguments.Reset()
			if custom[e.Text] {
				w.heldName = e.Text
				continue
			}
			call := w.newCall("function")
			call.Function = &functionCall{Name: e.Text}
			calls = append(calls, call)
		case e.Kind == reply.Arguments && w.heldName != "":
			w.held.WriteString(e.Text)
		case e.Kind == reply.Arguments:
			if len(calls) == 0 { // the call began in an earlier delta
				calls = []toolCall{{Index: new(w.begun - 1), Function: new(functionCall)}}
			}
			arguments.WriteString(e.Text)
			calls[len(calls)-1].Function.Arguments = arguments.String()
		case e.Kind == reply.CallEnd:
			calls = w.release(calls)
		}
	}
	if d.Finish != engine.Unfinished {
		calls = w.release(calls)
	}
	return calls
}

func (w *callWriter) newCall(kind string) toolCall {
	n := w.begun - 1
	return toolCall{Index: &n, ID: "call_" + w.request.PartID(w.choice, n), Type: kind}
}

// release appends the call that is held, if there is one.
func (w *callWriter) release(calls []toolCall) []toolCall {
	if w.heldName == "" {
		return calls
	}
	call := w.newCall("custom")
	call.Custom = &customCall{Name: w.heldName, Input: freeTextInput(w.held.String())}
	w.heldName = ""
	w.held.Reset()
	return append(calls, call)
}
