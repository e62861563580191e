package driver

import (
	"maps"
	"reflect"
	"testing"
	"time"
)

var (
	SearchPath = searchPath
	Structs    = map[string]reflect.Type{"CUlaunchConfig": reflect.TypeFor[launchConfig](),
		"CUlaunchAttribute":               reflect.TypeFor[launchAttribute](),
		"ncclConfig_t":                    reflect.TypeFor[meshConfig](),
		"cublasLtMatmulHeuristicResult_t": reflect.TypeFor[heuristic]()}
)

// SetConnectTime sets how long Connect waits, until the test ends.
func SetConnectTime(t testing.TB, limit time.Duration) {
	usual := connectTime
	connectTime = limit
	t.Cleanup(func() { connectTime = usual })
}

func Symbols() map[string]int {
	all := maps.Clone(driverAPI)
	maps.Copy(all, compilerAPI)
	maps.Copy(all, blasAPI)
	maps.Copy(all, groupedBLASAPI)
	maps.Copy(all, meshAPI)
	return all
}
