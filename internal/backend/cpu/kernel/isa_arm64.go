//go:build !purego

package kernel

// The kernels use only ARMv8.0's Advanced SIMD, which Go itself requires.
func supported() []ISA { return []ISA{NEON} }

var tiles = [...]*tileTable{NEON: &tilesNEON}

var q4Kernels = [...][]q4Kernel{NEON: {{4, q4x4NEON}, {1, q4x1NEON}}}
