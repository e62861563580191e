package httpcall

import (
	"go.opentelemetry.io/otel/trace"

	"lathe/internal/server/tracing"
)

// Trace records the spans of a call that has ended, if it was a request to generate. Call it before LogAccess, so that
// the log has the trace's id.
func (hc *Call) Trace(tracer trace.Tracer) {
	if !hc.generates {
		return
	}
	hc.traceID = tracing.Record(tracer, &tracing.Request{
		Header: hc.Request.Header, ID: hc.ID, Route: hc.Request.Pattern, Model: hc.Frontend.Names[0],
		Arrived: hc.Arrived, Status: hc.status, Cause: hc.cause, Outcome: hc.outcome,
	})
}
