package driver

import (
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"unsafe"
)

func openNCCL() (*library, error) {
	lib, err := findFile([]string{"libnccl.so.2"}, "nccl", meshAPI)
	if err != nil {
		return nil, fmt.Errorf("several GPUs need libnccl.so.2, and %w; "+
			"install nccl from conda-forge or NVIDIA, or name its folder in %s", err, LibrariesVariable)
	}
	return lib, disableGraphMixing()
}

// NCCLVersion loads the library, and returns its version.
func NCCLVersion() (string, error) {
	lib, err := openNCCL()
	if err != nil {
		return "", err
	}
	var code int32
	lib.call("ncclGetVersion", uintptr(unsafe.Pointer(&code)))
	return fmt.Sprintf("%d.%d.%d", code/10000, code/100%100, code%100), nil
}

// disableGraphMixing keeps NCCL from adding an event node to every collective in a CUDA graph, unless the user has made
// that choice. NCCL then has two conditions, which the users of a Link must meet:
//
//   - CUDA graphs with the link's collectives never run in parallel. An executor replays them all on one stream.
//   - No collective is queued outside a graph while such a graph is unfinished. Connect queues some before there
//     is any graph, and a step that gathers keys first waits for its stream.
func disableGraphMixing() error {
	const variable = "NCCL_GRAPH_MIXING_SUPPORT"
	if os.Getenv(variable) != "" {
		return nil
	}
	// The environment overrides NCCL's configuration files, so the default would hide a setting there.
	for _, path := range []string{userNCCLConfig(), "/etc/nccl.conf"} {
		settings, _ := os.ReadFile(path) // the files are optional
		if strings.Contains("\n"+string(settings), "\n"+variable+"=") {
			return nil
		}
	}
	return os.Setenv(variable, "0")
}

// userNCCLConfig returns the path of the user's configuration file. Like NCCL, it ignores $HOME.
func userNCCLConfig() string {
	if path := os.Getenv("NCCL_CONF_FILE"); path != "" {
		return path
	}
	account, err := user.Current()
	if err != nil {
		return ""
	}
	return filepath.Join(account.HomeDir, ".nccl.conf")
}
