package testenv

import (
	"bufio"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// A Collector is the OpenTelemetry Collector's OTLP receiver, listening on loopback.
type Collector struct {
	GRPC, HTTP string // the addresses
	// Stop ends the collector, and returns the batches of spans that it has received, as lines of OTLP's JSON.
	Stop func() string
}

// StartCollector runs the collector that scripts/test built from tools/collector, at most until the test ends.
func StartCollector(t testing.TB) *Collector {
	t.Helper()
	program, err := exec.LookPath(filepath.Join(Root(), ".tools", "collector", "collector"))
	Need(t, "the collector that scripts/test builds", err)
	c := &Collector{GRPC: FreeAddress(t), HTTP: FreeAddress(t)}
	cmd := exec.Command(program, c.GRPC, c.HTTP)
	cmd.Stderr = t.Output()
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	lines := bufio.NewReader(stdout)
	if _, err := lines.ReadString('\n'); err != nil {
		t.Fatalf("the collector did not start: %v", cmd.Wait())
	}
	received := make(chan string, 1)
	go func() {
		batches, _ := io.ReadAll(lines)
		received <- string(batches)
	}()
	c.Stop = sync.OnceValue(func() string {
		stdin.Close()
		batches := <-received
		if err := cmd.Wait(); err != nil {
			t.Errorf("the collector ended with %v", err)
		}
		return batches
	})
	t.Cleanup(func() { c.Stop() })
	return c
}

// FreeAddress returns a loopback address on which nothing listens, for a program that cannot pick its own port.
func FreeAddress(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
