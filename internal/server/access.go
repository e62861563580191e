package server

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/rs/cors"
)

// A keyring holds the digests of the API keys, so that a comparison shows not even their lengths.
type keyring [][sha256.Size]byte

func newKeyring(keys []string) (k keyring) {
	for _, key := range keys {
		k = append(k, sha256.Sum256([]byte(key)))
	}
	return k
}

var errNoKey = &failure{
	status: http.StatusUnauthorized, code: "invalid_api_key",
	message: "this server needs one of its API keys, as a bearer token or in x-api-key",
}

func (k keyring) admits(h http.Header) bool {
	if len(k) == 0 {
		return true
	}
	scheme, token, _ := strings.Cut(h.Get("Authorization"), " ")
	return strings.EqualFold(scheme, "Bearer") && k.holds(strings.TrimSpace(token)) || k.holds(h.Get("X-Api-Key"))
}

func (k keyring) holds(key string) bool {
	digest, found := sha256.Sum256([]byte(key)), 0
	for _, known := range k {
		found |= subtle.ConstantTimeCompare(digest[:], known[:])
	}
	return found == 1 && key != ""
}

func allowBrowsers(o Options) *cors.Cors {
	if len(o.Methods) == 0 || slices.Contains(o.Methods, "*") {
		o.Methods = []string{http.MethodGet, http.MethodHead, http.MethodPost}
	}
	if len(o.Headers) == 0 {
		o.Headers = []string{"*"}
	}
	return cors.New(cors.Options{AllowedOrigins: o.Origins, AllowedMethods: o.Methods, AllowedHeaders: o.Headers,
		AllowCredentials: o.Credentials, ExposedHeaders: []string{requestIDHeader}})
}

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

// statusGone is nginx's status for a client that left first.
const statusGone = 499

func (x *exchange) log() {
	fields := []any{"id", x.id, "route", x.r.Pattern, "status", x.status, "seconds", time.Since(x.arrived).Round(time.Millisecond).Seconds()}
	if u := x.usage; u.prompt > 0 {
		fields = append(fields, "prompt_tokens", u.prompt, "cached_tokens", u.cached, "reply_tokens", u.reply)
	}
	x.server.log.Info("request", fields...)
}
