// Package runbatch runs a file in the format of OpenAI's Batch API. It passes each request to the server's handler,
// without a socket, so a reply is the one that the server would give.
//
// These always hold:
//   - Every line of the input that is not blank gets exactly one line of output: a reply or an error.
//   - The output is the only record of a run. A line is appended as soon as it is ready, and its id names the input,
//     the fingerprint and the request. So a run that was stopped in any way resumes from the output alone.
//   - A file with any line that this input and fingerprint did not produce is never changed.
//   - A finished output is in the input's order.
//   - Replies, and whatever is kept for each request, are kept in scratch files, so memory does not grow with
//     the files or with the output's lines.
package runbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

// Config names a job's files.
type Config struct {
	// Input and Output are paths, HTTP URLs, or - for the standard input and output.
	Input, Output string
	// TempDir is the folder for scratch files, and for the results that wait to be sent to a URL or a pipe. If it is
	// empty, they go beside the output, or else to the user's cache folder.
	TempDir string
	Log     *slog.Logger
	// Terminal, if not nil, shows a progress bar in place of the log's progress lines.
	Terminal io.Writer
}

// A Server answers a job's requests.
type Server struct {
	Handler http.Handler
	// Fingerprint is the system_fingerprint of the handler's replies.
	Fingerprint string
	// MaxInflight bounds the requests that wait or run at once.
	MaxInflight int
}

// A Job is an input that has been indexed, and an output that has been locked. The caller must close it.
type Job struct {
	config      Config
	scratch     *scratchFiles
	destination destination
	spools      spoolPool
	input       *input
	output      *output
}

// Open does all that needs no model, so that a wrong file is reported before a long load.
func Open(ctx context.Context, c Config) (*Job, error) {
	j := &Job{config: c}
	if err := j.open(ctx); err != nil {
		j.Close()
		return nil, err
	}
	return j, nil
}

func (j *Job) open(ctx context.Context) error {
	c := j.config
	if c.TempDir != "" {
		if err := os.MkdirAll(c.TempDir, 0o700); err != nil {
			return fmt.Errorf("--output-tmp-dir: %w", err)
		}
	}
	source, err := openSource(c.Input)
	if err != nil {
		return err
	}
	j.input = &input{source: source}
	j.destination, err = findDestination(c.Output, c.TempDir, source)
	if err != nil {
		return err
	}
	// An output file is locked first, because indexing a large input takes a while.
	if j.destination.file != "" {
		if j.output, err = openOutput(j.destination.file); err != nil {
			return err
		}
	}
	j.scratch = &scratchFiles{dir: cmp.Or(c.TempDir, j.destination.stagingDir, filepath.Dir(j.destination.file))}
	if j.spools, err = newSpoolPool(j.scratch); err != nil {
		return err
	}
	if err := j.input.index(ctx, j.scratch, c.Log); err != nil {
		return fmt.Errorf("reading the input: %w", err)
	}
	if j.output == nil {
		if j.output, err = openOutput(j.destination.stagingFile(j.input.digest)); err != nil {
			return err
		}
	}
	return j.output.scan(ctx, j.input.digest, j.input.count, j.scratch)
}

// Piped reports whether the input was a pipe, which a new process could not read again.
func (j *Job) Piped() bool { return j.input.source.piped }

// Run answers the requests that the output lacks, and then finishes the output. Requests that fail are no error.
func (j *Job) Run(ctx context.Context, s Server) error {
	if err := j.output.resume(s.Fingerprint); err != nil {
		return err
	}
	log, started := j.config.Log, time.Now()
	before := j.output.tally()
	if before.lines > 0 {
		log.Info("resuming the batch", "done", before.lines, "requests", j.input.count)
	}

	stopProgress := j.showProgress()
	err := newDispatcher(j.input, j.output, j.spools, s).run(ctx)
	stopProgress()
	err = errors.Join(err, j.output.file.Sync())
	if err == nil {
		err = j.finish(ctx)
	}
	after := j.output.tally()
	if err != nil {
		return fmt.Errorf("%w; %d of %d results are saved in %s, and the same command resumes from there",
			err, after.lines, j.input.count, j.output.path)
	}

	log.Info("the batch is done", "requests", after.lines, "failed", after.failed, "resumed", before.lines,
		"seconds", float64(time.Since(started).Milliseconds())/1000)
	if after.failed > 0 {
		log.Warn("some requests failed, and their lines of the output say why; "+
			"to run them again, delete those lines and repeat the command", "failed", after.failed)
	}
	return nil
}

func (j *Job) finish(ctx context.Context) error {
	if err := j.output.putInOrder(ctx); err != nil {
		return fmt.Errorf("putting the output in the input's order: %w", err)
	}
	return j.destination.deliver(ctx, j.output.path)
}

// Close releases the files. It removes an output that this job created and never began to run.
func (j *Job) Close() {
	if j.output != nil {
		j.output.close()
	}
	if j.input != nil {
		j.input.source.close()
	}
	if j.scratch != nil {
		j.scratch.close()
	}
}
