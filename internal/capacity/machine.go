package capacity

import (
	"fmt"
	"runtime"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/mem"
)

// Memory returns the bytes that the machine has available, or its cgroup's limit if that is less.
func Memory() (int, error) {
	machine, err := mem.VirtualMemory()
	if err != nil {
		return 0, fmt.Errorf("reading the size of memory: %w", err)
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		return int(min(limit, machine.Available)), nil
	}
	return int(machine.Available), nil
}

// Threads returns one thread for each physical core that affinity and the cgroup's quota allow. A
// core's second hardware thread would only compete for its multipliers.
func Threads() int {
	threads := runtime.GOMAXPROCS(0)
	if cores, err := cpu.Counts(false); err == nil && cores > 0 {
		return min(threads, cores)
	}
	return threads
}
