// Package pinned ties the results of tests to the versions in package fingerprint. Its ledger has a hash of each
// result, with the version in which that result first held. A test fails when its result changes, and passes again once
// the ledger has a further line for it, under a new version. So a change to replies also changes the fingerprint.
package pinned

import (
	"crypto/sha256"
	_ "embed" // for the ledger
	"errors"
	"fmt"
	"strings"
	"testing"

	"lathe/internal/fingerprint"
)

//go:embed ledger.txt
var ledger string

// An entry is one line of the ledger.
type entry struct {
	version int
	hash    string
}

// A counter is one of the versions.
type counter struct {
	name  string
	value int
}

var (
	shared = counter{"Version", fingerprint.Version}
	cuda   = counter{"CUDAVersion", fingerprint.CUDAVersion}
)

func counterOf(name string) counter {
	if strings.HasPrefix(name, "cuda/") {
		return cuda
	}
	return shared
}

// Check fails the test unless some results print as the ledger says that they did. A float32 prints with enough digits
// to tell it from any other. A name that starts with cuda/ belongs to fingerprint.CUDAVersion.
func Check(t testing.TB, name string, results ...any) {
	t.Helper()
	if err := check(ledger, name, fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, results...)))[:16]); err != nil {
		t.Error(err)
	}
}

func check(ledger, name, hash string) error {
	latest, err := readLedger(ledger)
	if err != nil {
		return err
	}
	c := counterOf(name)
	switch known, listed := latest[name]; {
	case !listed:
		return fmt.Errorf("a new result needs this line in fingerprint/pinned/ledger.txt:\n%d %s %s",
			c.value, hash, name)
	case known.hash != hash:
		return fmt.Errorf("the result %s has changed, and so would replies; if that is meant, raise fingerprint.%s, "+
			"and add this line to fingerprint/pinned/ledger.txt, with the new version:\nVERSION %s %s",
			name, c.name, hash, name)
	}
	return nil
}

// readLedger returns the last entry for each name.
func readLedger(ledger string) (map[string]entry, error) {
	latest := map[string]entry{}
	for line := range strings.Lines(ledger) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		var e entry
		var name string
		_, err := fmt.Sscan(line, &e.version, &e.hash, &name)
		if c := counterOf(name); err == nil && e.version > c.value {
			err = fmt.Errorf("fingerprint.%s is only %d; raise it", c.name, c.value)
		} else if err == nil && e.version <= latest[name].version {
			err = errors.New("a changed result needs a higher version than its last one")
		}
		if err != nil {
			return nil, fmt.Errorf("fingerprint/pinned/ledger.txt: %q: %w", line, err)
		}
		latest[name] = e
	}
	return latest, nil
}
