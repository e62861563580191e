//go:build !linux

package cpu

import "runtime"

// Other systems make do with Go's heap.
func mapMemory(size int) ([]byte, error) { return make([]byte, size), nil }

func unmapMemory([]byte) {}

func yieldCore() { runtime.Gosched() }
