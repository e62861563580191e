package kernel

import (
	"bytes"
	"compress/gzip"
	"embed"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync"
)

// TritonCapability is the only compute capability that runs the Triton kernels. Their target is sm_100a, whose tcgen05
// instructions later cards do not promise to have.
const TritonCapability = 100

// The folder has what tools/triton_kernels generates: each variant's PTX, and a manifest.
//
//go:embed triton
var tritonFiles embed.FS

// A TritonKernel is one variant of a kernel that Triton compiled before the release. The driver assembles its PTX.
type TritonKernel struct {
	// Spec has the name of the Triton function, and its constants as macros.
	Spec
	File, SHA256 string
	// Threads and Shared are a block's threads and its bytes of shared memory.
	Threads, Shared int
}

type tritonManifest struct {
	// Source is a hash of the generator, of the kernels and of the versions that they pin.
	Source  string
	Kernels []TritonKernel
}

var embeddedManifest = sync.OnceValue(func() (manifest tritonManifest) {
	text, _ := tritonFiles.ReadFile("triton/manifest.json")
	if err := json.Unmarshal(text, &manifest); err != nil {
		panic("kernel: the manifest of the Triton kernels is damaged: " + err.Error())
	}
	return manifest
})

// TritonKernels lists the variants.
func TritonKernels() []TritonKernel { return slices.Clone(embeddedManifest().Kernels) }

// FindTriton returns the variant that a spec names, if there is one.
func FindTriton(spec Spec) (TritonKernel, bool) {
	for _, k := range embeddedManifest().Kernels {
		if k.Spec == spec {
			return k, true
		}
	}
	return TritonKernel{}, false
}

// PTX returns the text that Triton generated.
func (k TritonKernel) PTX() ([]byte, error) {
	compressed, err := tritonFiles.ReadFile("triton/" + k.File)
	if err != nil {
		return nil, err
	}
	text, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(text)
}

// Image returns what the driver loads: the PTX, the launch_shape that every kernel has, and a final zero.
func (k TritonKernel) Image() ([]byte, error) {
	text, err := k.PTX()
	if err != nil {
		return nil, fmt.Errorf("the embedded file %s: %w", k.File, err)
	}
	const shape = ".visible .global .align 4 .u32 launch_shape[2] = {%d, %d};\n\x00"
	return fmt.Appendf(text, shape, k.Threads, k.Shared), nil
}
