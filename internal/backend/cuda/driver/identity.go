package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Identity changes with the driver's release, whereas Version is the same for many releases. It has the kernel module's
// description of itself, and the name and size of the library that is loaded. That name includes the release, as in
// libcuda.so.550.54.15, and differs from the module's under NVIDIA's forward compatibility packages.
func (d *Device) Identity() string {
	module, _ := os.ReadFile("/proc/driver/nvidia/version") // WSL and some sandboxes lack it
	identity := fmt.Sprint(d.Version, " ", string(module))
	mappings, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(mappings)) {
		var start, end uintptr
		_, err := fmt.Sscanf(line, "%x-%x", &start, &end)
		_, path, named := strings.Cut(strings.TrimSpace(line), "/")
		if address := d.lib.symbols["cuInit"]; err != nil || !named || address < start || address >= end {
			continue
		}
		identity += " " + filepath.Base(path)
		if file, err := os.Stat("/" + path); err == nil {
			identity += fmt.Sprint(" ", file.Size())
		}
	}
	return identity
}
