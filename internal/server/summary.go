package server

import (
	"context"
	"time"
)

// logSummaries logs a summary every Options.SummaryInterval in which the server is busy, until ctx ends.
func (s *Server) logSummaries(ctx context.Context) {
	ticker := time.NewTicker(s.options.SummaryInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if ready := s.model.Load(); ready != nil {
				ready.metrics.LogSummary(ctx, s.log)
			}
		}
	}
}
