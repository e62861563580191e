package httpcall

import (
	"log/slog"
	"strings"
	"time"
)

// LogAccess writes the call's line of the access log. A time is left out if the request never got that far.
func (hc *Call) LogAccess() {
	const mostFields = 16
	fields := append(make([]slog.Attr, 0, mostFields),
		slog.String("id", hc.ID),
		slog.String("route", hc.Request.Pattern),
		slog.Int("status", hc.status),
		seconds("seconds", time.Since(hc.Arrived)))
	if o := hc.outcome; o != nil {
		fields = append(fields,
			slog.Int("prompt_tokens", o.Usage.Prompt),
			slog.Int("cached_tokens", o.Usage.Cached),
			slog.Int("reply_tokens", o.Usage.Completion),
			seconds("queue_seconds", o.QueueTime()))
		if !o.FirstToken.IsZero() {
			fields = append(fields, seconds("ttft_seconds", o.FirstToken.Sub(hc.Arrived)))
		}
		fields = append(fields, slog.String("finish_reason", strings.Join(o.FinishReasons, ",")))
	}
	if hc.cause != "" {
		fields = append(fields, slog.String("error", hc.cause))
	}
	if hc.traceID != "" {
		fields = append(fields, slog.String("trace_id", hc.traceID))
	}
	hc.config.Log.LogAttrs(hc.Context(), slog.LevelInfo, "request", fields...)
}

// seconds returns a field with a duration, to the millisecond.
func seconds(key string, d time.Duration) slog.Attr {
	return slog.Float64(key, float64(d.Round(time.Millisecond).Milliseconds())/1000)
}
