package server

import (
	"net/http"
	"net/url"
	"path"
	"strings"
)

// withoutRootPath returns the request as a proxy that strips Options.RootPath would have sent it. A path that names a
// route already is left alone, so that even a root path such as /v1 works with both kinds of proxy.
func (s *Server) withoutRootPath(r *http.Request) *http.Request {
	root := path.Clean("/" + s.options.RootPath)
	if root == "/" {
		return r
	}
	// The mux would redirect a path such as //v1/models, which proxies often make, to a place outside the root path.
	escaped := path.Clean("/" + r.URL.EscapedPath())
	whole := withPath(r, escaped)
	if _, pattern := s.mux.Handler(whole); pattern != "/" {
		return whole
	}
	if rest, ok := strings.CutPrefix(escaped, root+"/"); ok {
		return withPath(r, "/"+rest)
	}
	return whole
}

// withPath returns a copy of r with another path. It takes the escaped path, because a model's name may hold %2F.
func withPath(r *http.Request, escaped string) *http.Request {
	address := *r.URL
	address.RawPath = escaped
	address.Path, _ = url.PathUnescape(escaped) // whole segments of a valid path are valid
	copied := *r
	copied.URL = &address
	return &copied
}
