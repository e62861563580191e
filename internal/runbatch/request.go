package runbatch

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/intake"
)

// maxLineBytes leaves room around the largest body that any model accepts. The server applies the model's own limit.
const maxLineBytes = intake.ImageScale*intake.MaxBodyBytes + 1<<20

// endpoints are the routes that a request may name.
var endpoints = []string{"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}

// A request is a parsed line of the input.
type request struct {
	customID json.RawMessage // as it was written, or nil if the line has none that is valid
	url      string
	body     wire.RawValue
	// problem, unless it is nil, says why the request cannot be run.
	problem *apierror.Error
}

var errStream = apierror.Invalid("stream", "must be false in a batch")

// parseRequest parses a line's text, which the result refers to.
func parseRequest(text []byte, tooLong bool) request {
	if tooLong {
		return request{customID: validID([]byte(gjson.GetBytes(text, "custom_id").Raw)),
			problem: apierror.New(http.StatusRequestEntityTooLarge, "the line exceeds %d MiB", maxLineBytes>>20)}
	}
	var fields struct {
		CustomID json.RawMessage `json:"custom_id"`
		Method   any             `json:"method"`
		URL      any             `json:"url"`
		Body     wire.RawValue   `json:"body"`
	}
	err := json.Unmarshal(text, &fields)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return request{problem: apierror.Malformed("the line is not valid JSON: %v, at byte %d; "+
			"each request must be one object on one line", syntax, syntax.Offset)}
	}

	r := request{customID: validID(fields.CustomID), body: fields.Body}
	r.url, _ = fields.URL.(string)
	method, _ := fields.Method.(string)
	switch {
	case err != nil:
		r.problem = apierror.Malformed("the line must be a JSON object with custom_id, method, url and body")
	case !utf8.Valid(text):
		r.problem = apierror.Malformed("the line is not UTF-8; save the file in that encoding")
	case r.customID == nil:
		r.problem = apierror.Invalid("custom_id", "is required, and must be a string")
	case fields.Method != nil && !strings.EqualFold(method, http.MethodPost):
		r.problem = apierror.Invalid("method", "must be POST")
	case !slices.Contains(endpoints, r.url):
		r.problem = apierror.Invalid("url", "must be one of %s, and not %s", strings.Join(endpoints, ", "),
			apierror.Quote(r.url))
	case len(r.body) == 0 || r.body[0] != '{':
		r.problem = apierror.Invalid("body", "is required, and must be an object")
	case gjson.GetBytes(r.body, "stream").Type == gjson.True:
		r.problem = errStream
	}
	return r
}

// validID returns raw if it is a JSON string, and otherwise nil.
func validID(raw []byte) json.RawMessage {
	if json.Valid(raw) && raw[0] == '"' && utf8.Valid(raw) {
		return raw
	}
	return nil
}

// promptFields are the fields of all the endpoints that decide a prompt's cached pages, in about the prompt's order.
var promptFields = []string{"cache_salt", "tools", "system", "instructions", "messages", "input", "prompt"}

// A prefix key has a hash for each of prefixLevels prefixes. Each is an eighth longer than the one before, so the last
// has about 4 MB.
const (
	prefixLevels   = 104
	firstPrefix    = 24
	prefixKeyBytes = 2 * prefixLevels
)

// prefixKey returns a key that sorts requests with a common prefix next to each other, as their texts would sort, but
// has a fixed size. It overlooks at most the last ninth of a common prefix. A prompt sorts before its continuations.
func (r request) prefixKey() []byte {
	var prompt []byte
	for _, field := range gjson.GetManyBytes(r.body, promptFields...) {
		prompt = append(prompt, field.Raw...)
	}
	key := make([]byte, prefixKeyBytes)
	hash := xxhash.New()
	start, end := 0, firstPrefix
	for level := 0; level < prefixLevels && end <= len(prompt); level++ {
		_, _ = hash.Write(prompt[start:end]) // a hash's Write never fails
		binary.BigEndian.PutUint16(key[2*level:], uint16(hash.Sum64()))
		start, end = end, end+end/8
	}
	return key
}
