package cuda

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// This file has both ends of the guard's child process. A child takes one family, so a crash costs no other family.
// It reads a probeJob from its standard input, and writes a series of childReports to file descriptor 3, since
// libraries may print to the standard output. It ends at the first refusal, or as soon as its standard input closes.

// ProbeCommand is the only argument with which a Guard starts its own binary. The binary must then call RunProbes.
const ProbeCommand = "probe-fast-kernels"

// compileTimeout bounds a child's phases other than runningFast. It is generous, because compiling takes seconds or
// minutes depending on the host, and tells nothing about whether a kernel hangs.
const compileTimeout = 10 * time.Minute

type probeJob struct {
	GPU      int
	Identity string
	Probes   []probe
}

// A phase is what a child is doing. It decides what a crash or a silence means.
type phase int

const (
	// preparing involves no fast kernel, so a failure says nothing about one.
	preparing phase = iota
	loadingFast
	runningFast
)

// A childReport starts a phase, and may also end a probe or the whole job.
type childReport struct {
	Phase phase
	// Subject names the kernel and the trial of the phase.
	Subject string
	// Verdict is that of the first probe that has none yet.
	Verdict *verdict
	// Error is a failure that says nothing about the family.
	Error string
}

// runChild returns the verdicts of the first probes, up to the first refusal. If it stops early for any other reason,
// it also returns an error.
func runChild(ctx context.Context, gpu *GPU, probes []probe, timeout time.Duration) (verdicts []verdict, _ error) {
	c, err := startChild(probeJob{gpu.Number, gpu.probeIdentity(), probes})
	if err != nil {
		return nil, fmt.Errorf("starting a child process: %w", err)
	}
	defer c.stop()
	var last childReport
	refusal := func(what string) []verdict { return append(verdicts, verdict{Refusal: last.Subject + " " + what}) }
	for len(verdicts) < len(probes) {
		limit := compileTimeout
		if last.Phase == runningFast {
			limit = timeout
		}
		select {
		case <-ctx.Done():
			return verdicts, context.Cause(ctx)
		case <-time.After(limit):
			if last.Phase != runningFast {
				return verdicts, fmt.Errorf("the child process made no progress for %v", limit)
			}
			return refusal(fmt.Sprintf("did not end within %v", limit)), nil
		case report, open := <-c.reports:
			if !open {
				how, stopped := c.ending()
				if stopped || last.Phase == preparing {
					return verdicts, fmt.Errorf("the child process ended (%s)", how)
				}
				return refusal(fmt.Sprintf("crashed the child process (%s)", how)), nil
			}
			if report.Error != "" {
				return verdicts, errors.New(report.Error)
			}
			last = report
		}
		if last.Verdict != nil {
			verdicts = append(verdicts, *last.Verdict)
			if last.Verdict.Refusal != "" {
				break
			}
		}
	}
	return verdicts, nil
}

// A child is the parent's end of a running child process.
type child struct {
	*exec.Cmd
	reports chan childReport // closed once the process has ended
	ended   chan struct{}
	stderr  bytes.Buffer
}

func startChild(job probeJob) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	fromChild, toParent, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer toParent.Close()
	c := &child{Cmd: exec.Command(self, ProbeCommand), reports: make(chan childReport), ended: make(chan struct{})}
	c.Stderr = &c.stderr
	c.ExtraFiles = []*os.File{toParent}
	c.WaitDelay = 100 * time.Millisecond
	stdin, err := c.StdinPipe() // it stays open until the child has ended, or this process has
	if err == nil {
		err = c.Start()
	}
	if err != nil {
		fromChild.Close()
		return nil, err
	}
	go func() { _ = json.NewEncoder(stdin).Encode(job) }() // if this fails, the child has ended
	go func() {
		_ = c.Wait()                                               // ending reads the status
		_ = fromChild.SetReadDeadline(time.Now().Add(time.Second)) // a process that it started may hold the pipe
		close(c.ended)
	}()
	go func() {
		defer close(c.reports)
		defer fromChild.Close()
		for decoder := json.NewDecoder(fromChild); ; {
			var report childReport
			if decoder.Decode(&report) != nil {
				<-c.ended
				return
			}
			c.reports <- report
		}
	}()
	return c, nil
}

// ending describes how the child has ended. stopped says that a user or the system stopped it, as for lack of memory.
func (c *child) ending() (how string, stopped bool) {
	how = c.ProcessState.String()
	if message, _, _ := strings.Cut(strings.TrimSpace(c.stderr.String()), "\n"); message != "" {
		how += fmt.Sprintf(": %.300s", message)
	}
	status, _ := c.ProcessState.Sys().(syscall.WaitStatus)
	outside := []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}
	return how, status.Signaled() && slices.Contains(outside, status.Signal())
}

// stop kills the child, and waits until the driver has freed its memory. The wait is bounded, because a process that is
// stuck inside the driver may never end.
func (c *child) stop() {
	const longestWait = 5 * time.Second
	_ = c.Process.Kill() // it may have ended already
	go func() {
		for range c.reports { //nolint:revive // draining lets the reader end
		}
	}()
	select {
	case <-c.ended:
	case <-time.After(longestWait):
	}
}

// RunProbes is the main function of the guard's child process.
func RunProbes() error {
	var job probeJob
	if err := json.NewDecoder(os.Stdin).Decode(&job); err != nil {
		return fmt.Errorf("%s is only for lathe itself to run: %w", ProbeCommand, err)
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1) // the parent has died, and a kernel may be hanging
	}()
	encoder := json.NewEncoder(os.NewFile(3, "reports"))
	report := func(r childReport) { _ = encoder.Encode(r) } // this fails only if the parent has died
	if err := job.run(report); err != nil {
		report(childReport{Error: err.Error()})
	}
	return nil
}

// run leaves the GPU open, since closing it could hang after a fault.
func (job probeJob) run(report func(childReport)) error {
	gpu, err := OpenNumber(job.GPU)
	if err != nil {
		return fmt.Errorf("a second process cannot open the GPU, as in the exclusive-process compute mode: %w", err)
	}
	if gpu.probeIdentity() != job.Identity {
		return errors.New("the binary, the kernels or the libraries have changed since this process started")
	}
	return gpu.runProbes(job.Probes, report)
}

// runProbes reports the verdicts of one family's probes, up to the first refusal. It compiles for all the probes at
// once, which keeps every core busy.
func (g *GPU) runProbes(probes []probe, report func(childReport)) error {
	family := probes[0].Family
	var plans []*plan
	var plain, fast []kernel.Spec
	for _, own := range probes {
		p, err := own.Layer.rebuild(g.Device)
		if err != nil {
			return err
		}
		plans = append(plans, p)
		plain = append(plain, p.trialSpecs()...)
		fast = append(fast, p.fastSpecs()[family]...)
	}
	if err := g.load(plain...); err != nil {
		return err
	}
	report(childReport{Phase: loadingFast, Subject: "compiling or loading it"})
	if _, err := g.loadFast(fast); driver.OutOfMemory(err) {
		return err
	} else if err != nil {
		report(childReport{Verdict: &verdict{Refusal: fmt.Sprintf("it could not be compiled or loaded: %.1000s", err)}})
		return nil
	}
	report(childReport{Phase: preparing})
	for _, p := range plans {
		v, err := g.probeLayer(p, family, report)
		if err != nil {
			return err
		}
		report(childReport{Verdict: &v})
		if v.Refusal != "" {
			break
		}
	}
	return nil
}
