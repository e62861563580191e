package server

import (
	"crypto/rand"
	"strings"
)

const requestIDHeader = "X-Request-Id"

// validID reports whether a client's request id is fit for a header and the log.
func validID(id string) bool {
	return len(id) <= maxIDBytes && !strings.ContainsFunc(id, func(r rune) bool { return r <= ' ' || r > '~' })
}

// name gives the exchange the id in its header, or else the given one, or else a new one.
func (x *exchange) name(id string) {
	if header := x.r.Header.Get(requestIDHeader); header != "" && validID(header) {
		id = header
	}
	if id != "" {
		x.id = id
	} else if x.id == "" {
		x.id = rand.Text()
	}
	x.w.Header().Set(requestIDHeader, x.id)
}
