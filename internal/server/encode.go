package server

import (
	"bytes"
	"encoding/json"
	"strconv"
)

// flushBytes is how much encoded JSON a replyEncoder gathers before it writes to the connection.
const flushBytes = 64 << 10

// A replyEncoder writes JSON to the client as it is encoded.
//
// encoding/json builds a whole document in memory, and a reply with log-probabilities can be a hundred
// times the size of the numbers in it. So the large parts of a reply are lazy values. encoding/json writes
// a placeholder for each, and the replyEncoder encodes the value when the output reaches its placeholder.
type replyEncoder struct {
	x       *exchange
	scratch bytes.Buffer
	json    *json.Encoder // appends to scratch
	pending []*lazy       // the values whose placeholders are in scratch, in order
	flushed bool          // part of the output has been sent
}

// lazyMark is the placeholder. It cannot occur elsewhere in the output, even within a client's text, because encoding/json
// never escapes a slash.
var lazyMark = []byte(`"\/"`)

func newReplyEncoder(x *exchange) *replyEncoder {
	e := &replyEncoder{x: x}
	e.json = json.NewEncoder(&e.scratch)
	e.json.SetEscapeHTML(false)
	return e
}

// A lazy is a JSON value that is built only as it is written. Only the replyEncoder that made it can encode it.
type lazy struct {
	encoder *replyEncoder
	write   func() error
}

func (l *lazy) MarshalJSON() ([]byte, error) {
	l.encoder.pending = append(l.encoder.pending, l)
	return lazyMark, nil
}

// lazyValue returns v as a value that is encoded apart from the document around it.
func (e *replyEncoder) lazyValue(v any) *lazy {
	return &lazy{e, func() error { return e.encode(v) }}
}

// lazyArray returns an array of which only one element is in memory at a time.
func (e *replyEncoder) lazyArray(length int, element func(i int) any) *lazy {
	return &lazy{e, func() error {
		e.x.out.WriteByte('[')
		for i := range length {
			if i > 0 {
				e.x.out.WriteByte(',')
			}
			if err := e.encode(element(i)); err != nil {
				return err
			}
		}
		e.x.out.WriteByte(']')
		return nil
	}}
}

// reply sends v as the whole response, with status 200. A response that is too long for one write has no
// Content-Length.
func (e *replyEncoder) reply(v any) error {
	x := e.x
	x.w.Header().Set("Content-Type", "application/json")
	if err := e.encode(v); err != nil {
		return err
	}
	x.out.WriteByte('\n')
	if !e.flushed {
		x.w.Header().Set("Content-Length", strconv.Itoa(x.out.Len()))
	}
	return x.flush()
}

// event sends v as a server-sent event.
func (e *replyEncoder) event(v any) error {
	e.x.beginEvent("")
	if err := e.encode(v); err != nil {
		e.x.out.Reset()
		return err
	}
	e.x.out.WriteString("\n\n")
	return e.x.flush()
}

func (e *replyEncoder) encode(v any) error {
	e.scratch.Reset()
	e.pending = nil
	if err := e.json.Encode(v); err != nil {
		return err
	}
	text := bytes.TrimSuffix(e.scratch.Bytes(), []byte("\n"))
	values := e.pending
	if len(values) > 0 {
		text = bytes.Clone(text) // writing the values reuses scratch
	}
	for _, value := range values {
		var before []byte
		before, text, _ = bytes.Cut(text, lazyMark)
		e.x.out.Write(before)
		if err := value.write(); err != nil {
			return err
		}
	}
	e.x.out.Write(text)
	if e.x.out.Len() < flushBytes {
		return nil
	}
	e.flushed = true
	return e.x.flush()
}
