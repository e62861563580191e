// Package apierror defines the errors that clients see, in no particular dialect. A message may quote the request, so
// it must not be logged. Error.Cause gives a form that may be.
package apierror

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"lathe/internal/engine"
)

// These are the HTTP statuses of the errors that this package makes. A batch file reports them too.
const (
	statusBadRequest      = 400
	statusNotFound        = 404
	statusTooManyRequests = 429
	statusUnavailable     = 503
)

// These are the values of Code that a dialect or the metrics treat specially.
const (
	// CodeOverflow marks a prompt that does not fit the context, together with its reply.
	CodeOverflow = "context_length_exceeded"
	// CodeOverBudget marks a request that would exceed the memory budget even on an idle server. A retry is useless.
	CodeOverBudget = "memory_budget_exceeded"
)

// Error is an error to report to a client. Each dialect writes it in its own form.
type Error struct {
	Status  int
	Message string
	Param   string // the request field that caused the error, if there is one
	Code    string // set only for the few errors that clients act on
	// PromptTokens and MaxLen are the lengths of the prompt and of the context, if Code is CodeOverflow.
	PromptTokens, MaxLen int

	// format is the format string of Message, or empty if that is unknown. The client wrote none of it.
	format string
}

func (e *Error) Error() string { return e.Message }

var formatVerb = regexp.MustCompile(`%[-+# \d.]*[a-zA-Z]`)

// Cause describes the error for logs and traces. It is the message with "_" in place of each value, because any of the
// values may quote the request.
func (e *Error) Cause() string {
	if cause := formatVerb.ReplaceAllString(e.format, "_"); cause != "" && cause != "_" {
		return cause
	}
	return cmp.Or(e.Code, fmt.Sprint("status ", e.Status))
}

// New returns an error with any status. The client's text may only be in args.
func New(status int, format string, args ...any) *Error {
	return &Error{Status: status, Message: fmt.Sprintf(format, args...), format: format}
}

// Wrap reports err, which wraps kind. The client is told all of err, and the log only kind.
func Wrap(status int, kind, err error) *Error {
	return &Error{Status: status, Message: err.Error(), format: kind.Error()}
}

// Unavailable returns a 503. The message must not quote the request.
func Unavailable(message string) *Error {
	return &Error{Status: statusUnavailable, Message: message, format: message}
}

// Invalid returns a 400 about one request field. The message continues a sentence that starts with the field's name.
func Invalid(param, format string, args ...any) *Error {
	return &Error{
		Status:  statusBadRequest,
		Param:   param,
		Message: param + " " + fmt.Sprintf(format, args...),
		format:  param + " " + format,
	}
}

// InvalidBecause is Invalid for a message that is all in err. The log gets summary in its place.
func InvalidBecause(param, summary string, err error) *Error {
	apiErr := Invalid(param, "%v", err)
	apiErr.format = param + " " + summary
	return apiErr
}

// Unsupported is Invalid for a value that other servers accept and this server does not implement.
func Unsupported(param, format string, args ...any) *Error {
	apiErr := Invalid(param, format, args...)
	apiErr.Code = "unsupported_parameter"
	return apiErr
}

// Malformed returns a 400 about the request as a whole.
func Malformed(format string, args ...any) *Error { return New(statusBadRequest, format, args...) }

// NotFound returns a 404.
func NotFound(format string, args ...any) *Error { return New(statusNotFound, format, args...) }

// TooManyRequests returns a 429, which tells the client to retry later. The message must not quote the request.
func TooManyRequests(message string) *Error {
	return &Error{Status: statusTooManyRequests, Message: message, Code: "rate_limit_exceeded", format: message}
}

// Classify returns the Error to report to the client for err. unexpected says that neither the request, the load nor a
// shutdown explains err, so that it should be logged for the operator.
func Classify(err error) (apiErr *Error, unexpected bool) {
	switch {
	case errors.As(err, &apiErr):
		return apiErr, false
	case errors.Is(err, engine.ErrInvalid):
		return Wrap(statusBadRequest, engine.ErrInvalid, err), false
	case errors.Is(err, engine.ErrBusy):
		return TooManyRequests(err.Error()), false
	case errors.Is(err, engine.ErrAborted), errors.Is(err, engine.ErrPaused):
		return Unavailable(err.Error()), false
	default:
		return Unavailable(err.Error()), !errors.Is(err, engine.ErrStopped)
	}
}

// Quote quotes a client's text for an error message, cut to 100 characters.
func Quote(s string) string { return fmt.Sprintf("%.100q", s) }
