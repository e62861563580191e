package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode"

	"lathe/internal/server"
)

type httpFlags struct {
	Host            string   `default:"127.0.0.1" help:"Address to listen on."`
	Port            uint16   `default:"8000" help:"Port to listen on; 0 picks a free one."`
	APIKey          []string `sep:"none" placeholder:"KEY" help:"API keys; a request must have one of them (default: VLLM_API_KEY)."`
	ShutdownTimeout timeout  `default:"20s" help:"How long open requests may continue after SIGTERM."`

	RootPath string `placeholder:"PATH" help:"The prefix under which a proxy offers this server, as in /llm. The proxy may strip it or not."`

	SSEKeepAliveInterval timeout `default:"10s" help:"Send a keep-alive on a stream that has been silent this long; 0 sends none."`

	AllowedOrigins   jsonList `placeholder:"LIST" help:"CORS origins whose pages may call the server, as in [\"https://example.com\"] (default: none)."`
	AllowedMethods   jsonList `placeholder:"LIST" help:"HTTP methods that those origins may use (default: all)."`
	AllowedHeaders   jsonList `placeholder:"LIST" help:"Headers that those origins may send (default: all)."`
	AllowCredentials bool     `help:"Let those origins send cookies."`

	tlsFlags `embed:""`
}

// keys returns the API keys. A VLLM_API_KEY that is set but empty counts as a key, which checkHTTP then refuses,
// because it usually means that a secret failed to arrive.
func (f *httpFlags) keys() []string {
	if key, set := os.LookupEnv("VLLM_API_KEY"); set && len(f.APIKey) == 0 {
		return []string{strings.TrimSpace(key)}
	}
	return f.APIKey
}

func (f *httpFlags) checkHTTP() error {
	for _, key := range f.keys() {
		if key == "" {
			return errors.New("an API key is empty; give --api-key or VLLM_API_KEY a value, or set neither")
		}
		if key != strings.TrimSpace(key) || strings.ContainsFunc(key, unicode.IsControl) {
			return errors.New("an API key has control characters, or spaces at its ends, so no request could match it")
		}
	}
	if f.AllowCredentials && slices.Contains(f.AllowedOrigins.items, "*") {
		return errors.New("browsers refuse --allow-credentials with the origin *; " +
			"list the origins in --allowed-origins")
	}
	needsEscapes := (&url.URL{Path: f.RootPath}).EscapedPath() != f.RootPath
	if needsEscapes || strings.Contains(f.RootPath, "://") {
		return errors.New("--root-path must be a path such as /llm, with no host and nothing that a URL would escape")
	}
	return f.checkTLS()
}

func (f *httpFlags) serverOptions(accessLog bool) server.Options {
	return server.Options{Keys: f.keys(), Drain: time.Duration(f.ShutdownTimeout),
		KeepAlive: time.Duration(f.SSEKeepAliveInterval), AccessLog: accessLog,
		Origins: f.AllowedOrigins.items, Methods: f.AllowedMethods.items, Headers: f.AllowedHeaders.items,
		Credentials: f.AllowCredentials, RootPath: f.RootPath, Version: version()}
}

// listen opens the port, and returns the server's URL too.
func (f *httpFlags) listen() (net.Listener, string, error) {
	secure, err := f.tlsConfig()
	if err != nil {
		return nil, "", err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(f.Host, strconv.Itoa(int(f.Port))))
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, "", fmt.Errorf("port %d on %s is already in use; "+
			"stop the program that holds it, or choose another with --port", f.Port, f.Host)
	case err != nil:
		return nil, "", fmt.Errorf("%w; check --host and --port", err)
	case secure != nil:
		return tls.NewListener(listener, secure), "https://" + listener.Addr().String(), nil
	}
	return listener, "http://" + listener.Addr().String(), nil
}

// warnIfUnprotected takes the address that was bound, since --host may be a name or empty.
func (f *httpFlags) warnIfUnprotected(bound net.Addr, log *slog.Logger) {
	if tcp, ok := bound.(*net.TCPAddr); ok && !tcp.IP.IsLoopback() && len(f.keys()) == 0 {
		log.Warn("listening beyond loopback without an API key, "+
			"so anyone who can reach the port can use the server; set --api-key or VLLM_API_KEY",
			"listening", bound.String())
	}
}
