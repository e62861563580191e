package capacity

import (
	"fmt"
	"runtime"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/mem"
	"go.uber.org/automaxprocs/maxprocs"
)

// Memory returns the bytes that the machine has available, or its cgroup's limit if that is less.
func Memory() (int, error) { return memory(memlimit.FromCgroup) }

func memory(cgroup memlimit.Provider) (int, error) {
	machine, err := mem.VirtualMemory()
	if err != nil {
		return 0, fmt.Errorf("reading the size of memory: %w", err)
	}
	if limit, err := cgroup(); err == nil {
		return int(min(limit, machine.Available)), nil
	}
	return int(machine.Available), nil
}

// Threads returns the least of the processors that affinity allows, the cgroup's quota, and the
// machine's physical cores: a core's second hardware thread would only compete for its multipliers.
func Threads() int {
	// Go's own reading of a quota rounds up, and is at least two. Threads that poll would overdraw it.
	undo, _ := maxprocs.Set() // on an error it changes nothing
	threads := min(runtime.GOMAXPROCS(0), runtime.NumCPU())
	undo()
	if cores, err := cpu.Counts(false); err == nil && cores > 0 {
		return min(threads, cores)
	}
	return threads
}
