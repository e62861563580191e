//go:build !purego

package kernel

// The kernels use only ARMv8.0's Advanced SIMD, which Go itself requires.
func supported() []ISA { return []ISA{NEON} }

var tiles = [...]*tileTable{NEON: &tilesNEON}

var codeTables = [...]*codeTable{NEON: &codesNEON}

var w4a8Kernels = [...][]w4a8Kernel{NEON: {{4, w4a8x4NEON}, {1, w4a8x1NEON}}}
