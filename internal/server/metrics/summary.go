package metrics

import (
	"context"
	"log/slog"
	"math"
	"time"

	"lathe/internal/engine"
)

// totals are the counters and gauges from which a summary is made, at one moment.
type totals struct {
	at                               time.Time
	promptTokens, replyTokens, ended int64
	engine.Stats
}

func (m *Metrics) totals() totals {
	return totals{at: time.Now(), Stats: m.engine.Stats(),
		promptTokens: m.promptTokens.Load(), replyTokens: m.replyTokens.Load(), ended: m.ended.Load()}
}

// LogSummary logs the current load, and what has happened since the previous call. It logs nothing if the server has
// been idle all that time. Only one goroutine may call it.
func (m *Metrics) LogSummary(ctx context.Context, log *slog.Logger) {
	before, now := m.summarized, m.totals()
	m.summarized = now
	if now.Running+now.Waiting == 0 && now.ended == before.ended && now.replyTokens == before.replyTokens {
		return
	}
	elapsed := now.at.Sub(before.at).Seconds()
	fields := []slog.Attr{
		rounded("prompt_tokens_per_second", float64(now.promptTokens-before.promptTokens)/elapsed, 1),
		rounded("reply_tokens_per_second", float64(now.replyTokens-before.replyTokens)/elapsed, 1),
		slog.Int("running", now.Running),
		slog.Int("waiting", now.Waiting),
		slog.Int64("finished", now.ended-before.ended),
		rounded("kv_cache_usage", kvCacheUsage(&now.Stats), 3),
	}
	if now.Waiting > 0 {
		fields = append(fields, rounded("longest_wait_seconds", now.LongestWait.Seconds(), 1))
	}
	if queries := now.PrefixQueries - before.PrefixQueries; queries > 0 {
		hits := now.PrefixHits - before.PrefixHits
		fields = append(fields, rounded("prefix_cache_hit_rate", float64(hits)/float64(queries), 3))
	}
	if drafts := now.Drafts.Tokens - before.Drafts.Tokens; drafts > 0 {
		accepted := now.Drafts.Accepted - before.Drafts.Accepted
		fields = append(fields, rounded("draft_acceptance_rate", float64(accepted)/float64(drafts), 3))
	}
	if preemptions := now.Preemptions - before.Preemptions; preemptions > 0 {
		fields = append(fields, slog.Int64("preemptions", preemptions))
	}
	log.LogAttrs(ctx, slog.LevelInfo, "summary", fields...)
}

func rounded(key string, value float64, decimals int) slog.Attr {
	scale := math.Pow10(decimals)
	return slog.Float64(key, math.Round(value*scale)/scale)
}
