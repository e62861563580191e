package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"lathe/internal/announce"
	"lathe/internal/cache"
	"lathe/internal/server"
)

// Run listens first, so that a busy port is reported before a long download and probes get an
// answer during it.
func (c *serveCommand) Run(ctx context.Context) error {
	log := c.startLog()
	if len(c.ignored) > 0 {
		log.Warn("these flags do not apply, and are ignored", "flags", strings.Join(c.ignored, ", "))
	}
	listener, address, err := c.listen()
	if err != nil {
		return err
	}
	front := server.New(log, c.serverOptions(c.AccessLog))
	serving, stopServing := context.WithCancel(ctx)
	defer stopServing()
	// The engine outlasts the HTTP server, which lets open requests finish when it stops.
	running, stopEngine := context.WithCancel(context.WithoutCancel(ctx))
	ended := make(chan error, 1)
	go func() {
		defer stopServing()
		ended <- c.runModel(serving, running, log, stopServing, func(m *loaded) {
			front.Ready(m.Model)
			log.Info("ready", append(m.summary, "address", address)...)
		})
	}()
	err = front.Serve(serving, listener)
	stopServing()
	stopEngine()
	select {
	case failure := <-ended:
		return errors.Join(err, failure)
	case <-time.After(c.patience()):
		return errors.Join(err, errors.New("the engine did not stop in time; leaving without it"))
	}
}

// runModel calls stopped before it frees the device, which may hang after a failure.
func (c *serveCommand) runModel(loading, running context.Context, log *slog.Logger, stopped func(), ready func(*loaded)) error {
	d, err := c.openDevice()
	if err != nil {
		return err
	}
	defer d.close(log)
	var watcher cache.Watcher
	if events := c.KVEventsConfig; events.Enabled {
		publisher, err := announce.Start(events.Endpoint, events.Topic)
		if err != nil {
			return err
		}
		defer publisher.Close()
		watcher = publisher
	}
	m, err := c.load(loading, d, watcher, log)
	if err != nil {
		return err
	}
	defer m.workers.close()
	defer stopped()
	ready(m)
	return m.workers.run(running)
}

// patience is how long the engine may take to stop. A step that hangs cannot be interrupted, but the
// process can still end.
func (c *serveCommand) patience() time.Duration {
	const stepTime, diskFlushTime = 10 * time.Second, 10 * time.Second
	wait := stepTime
	if c.StepTimeout > 0 {
		wait = min(wait, time.Duration(c.StepTimeout)+time.Second)
	}
	if c.KVDiskCache != "" {
		wait += diskFlushTime + diskCloseTime
	}
	return wait
}
