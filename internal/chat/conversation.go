// Package chat owns the conversation type, and turns a conversation into a prompt with the checkpoint's own
// chat template.
//
// These always hold:
//   - Render gives, byte for byte, the prompt that transformers gives. Fit first adapts a conversation that the
//     template would refuse or would show only in part.
//   - Text from a client is only data. It is never run as a template, and outside system messages it cannot
//     become a control token (see literal.go).
//   - A chat template is untrusted code, and runs in the sandbox of package jinja.
package chat

import (
	"encoding/json"
	"time"

	"lathe/internal/chat/reply"
)

// Conversation is the form to which every API translates its request.
type Conversation struct {
	Messages  []Message
	Tools     []json.RawMessage // each in OpenAI's chat form
	Documents []json.RawMessage
}

// Message is one turn.
type Message struct {
	Role       string
	Content    string // may hold marks from Image and, in a system message, from Attachment
	Reasoning  string // the template sees it as reasoning_content
	Name       string
	ToolCalls  []ToolCall
	ToolCallID string

	lateSystem bool // set by Fit; see latesystem.go
}

// ToolCall is an assistant's request to run a tool.
type ToolCall struct {
	ID, Name string
	// Arguments is normally a JSON object, which is how templates get it. arguments.go deals with the
	// other forms that clients send.
	Arguments string
}

// Options says how one conversation is rendered.
type Options struct {
	AddGenerationPrompt  bool
	ContinueFinalMessage bool                       // end the prompt inside the last message
	Variables            map[string]json.RawMessage // chat_template_kwargs
	Now                  time.Time                  // the zero value means the current time

	ignoredError string           // set by Fit; see findOrderError
	calls        reply.CallFormat // set by Fit; see harmony.go and gemma.go
}
