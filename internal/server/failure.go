package server

import (
	"errors"
	"fmt"
	"net/http"

	"lathe/internal/engine"
)

// failure is an error as a client sees it, in no particular dialect.
type failure struct {
	status  int
	message string
	param   string // the field at fault, if there is one
	code    string // for the few errors that clients act on
	// tokens and room are the prompt's length and the context's, in an overflow.
	tokens, room int
}

func (f *failure) Error() string { return f.message }

var (
	errLoading  = unavailable("the model is still loading")
	errShutdown = unavailable("the server is shutting down")
	// errGone means that nobody is left to tell.
	errGone = errors.New("the client has gone")
)

func unavailable(message string) *failure {
	return &failure{status: http.StatusServiceUnavailable, message: message}
}

// invalid blames a field. The message continues a sentence that starts with the field's name.
func invalid(param, format string, args ...any) *failure {
	return &failure{
		status:  http.StatusBadRequest,
		param:   param,
		message: param + " " + fmt.Sprintf(format, args...),
	}
}

// unimplemented is invalid for what other servers would accept.
func unimplemented(param, format string, args ...any) *failure {
	f := invalid(param, format, args...)
	f.code = "unsupported_parameter"
	return f
}

// malformed blames the request as a whole.
func malformed(format string, args ...any) *failure {
	return &failure{status: http.StatusBadRequest, message: fmt.Sprintf(format, args...)}
}

// classify says how err appears to a client, and whether it is a fault that the operator should
// hear of.
func classify(err error) (f *failure, fault bool) {
	switch {
	case errors.As(err, &f):
		return f, false
	case errors.Is(err, engine.ErrInvalid):
		return malformed("%v", err), false
	case errors.Is(err, engine.ErrBusy):
		return &failure{status: http.StatusTooManyRequests, message: err.Error(), code: "rate_limit_exceeded"}, false
	default:
		return unavailable(err.Error()), !errors.Is(err, engine.ErrStopped)
	}
}

// quote repeats a client's text in a message, without letting it set the message's length.
func quote(s string) string { return fmt.Sprintf("%.100q", s) }
