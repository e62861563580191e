package main

import (
	"io"
	"log/slog"
	"os"
	"strings"
	"time"
)

type logFlags struct {
	LogLevel  logLevel `default:"info" env:"VLLM_LOGGING_LEVEL" help:"One of debug, info, warning and error."`
	LogFormat string   `default:"text" enum:"text,json" help:"One of ${enum}."`
	AccessLog bool     `default:"true" negatable:"" help:"Log each request, but none of its text (on by default)."`

	LogStatsInterval timeout `default:"10s" env:"VLLM_LOG_STATS_INTERVAL" help:"How often a busy server logs a summary."`
	DisableLogStats  bool    `help:"Log no summaries. /metrics still works."`
}

// summaryInterval returns zero if no summaries are wanted.
func (f *logFlags) summaryInterval() time.Duration {
	if f.DisableLogStats {
		return 0
	}
	return time.Duration(f.LogStatsInterval)
}

// A logLevel also accepts the names of Python's logging levels.
type logLevel slog.Level

func (l *logLevel) UnmarshalText(text []byte) error {
	switch strings.ToLower(string(text)) {
	case "warning":
		text = []byte("warn")
	case "critical", "fatal":
		text = []byte("error")
	case "trace", "notset":
		text = []byte("debug")
	case "":
		text = []byte("info")
	}
	return (*slog.Level)(l).UnmarshalText(text)
}

// startLog sets up the process's log.
func (f *logFlags) startLog() *slog.Logger {
	level := slog.Level(f.LogLevel)
	if f.LogFormat == "json" {
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
	} else {
		slog.SetLogLoggerLevel(level)
	}
	return slog.Default()
}

// progress returns the writer for download progress. With a JSON log, each line becomes a log record.
func (f *logFlags) progress(log *slog.Logger) io.Writer {
	if f.LogFormat == "json" {
		return slog.NewLogLogger(log.Handler(), slog.LevelInfo).Writer()
	}
	return os.Stderr
}
