//go:build !linux || race

package cpu

import "runtime"

// Other systems make do with Go's heap, which is also the only memory that the race detector watches.
func mapMemory(size int) ([]byte, error) { return make([]byte, size), nil }

func unmapMemory([]byte) {}

func yieldCore() { runtime.Gosched() }
