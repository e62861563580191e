package server

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"slices"
	"strings"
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
	message: "this server needs one of its API keys, as a bearer token or in " + strings.Join(keyHeaders, " or "),
}

func (k keyring) admits(h http.Header) bool {
	if len(k) == 0 {
		return true
	}
	scheme, token, _ := strings.Cut(h.Get("Authorization"), " ")
	return strings.EqualFold(scheme, "Bearer") && k.holds(strings.TrimSpace(token)) ||
		slices.ContainsFunc(keyHeaders, func(name string) bool { return k.holds(h.Get(name)) })
}

func (k keyring) holds(key string) bool {
	digest, found := sha256.Sum256([]byte(key)), 0
	for _, known := range k {
		found |= subtle.ConstantTimeCompare(digest[:], known[:])
	}
	return found == 1 && key != ""
}
