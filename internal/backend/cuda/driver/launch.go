package driver

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"unsafe"
)

// Function is a loaded kernel.
type Function struct {
	handle          uintptr
	threads, shared uint32
}

// Load loads a cubin, or PTX that ends with a zero, and returns the kernel in it. The image's launch_shape gives the
// threads and the shared bytes of a block.
func (s *Stream) Load(image []byte, name string) (f Function) {
	var module uintptr
	s.call("cuModuleLoadData", uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&image[0])))
	s.own("cuModuleUnload", module)
	s.call("cuModuleGetFunction", uintptr(unsafe.Pointer(&f.handle)), module, uintptr(unsafe.Pointer(cString(name))))

	var at Address
	s.call("cuModuleGetGlobal_v2", uintptr(unsafe.Pointer(&at)), 0, module,
		uintptr(unsafe.Pointer(cString("launch_shape"))))
	var shape [2]uint32
	s.call("cuMemcpyDtoHAsync_v2", uintptr(unsafe.Pointer(&shape)), uintptr(at), unsafe.Sizeof(shape), s.handle)
	if s.Finish() == nil && int(shape[1]) > s.device.SharedBytes {
		s.err = fmt.Errorf("kernel %s needs %d bytes of shared memory, and the card has %d", name, shape[1],
			s.device.SharedBytes)
	}
	f.threads, f.shared = shape[0], shape[1]
	// No carveout is requested. The driver then gives each kernel as much shared memory as its occupancy needs, and the
	// rest of the SM's memory as L1 cache. Unlike a fixed carveout, that default also lets a kernel start beside the
	// previous one where possible (CUDA C++ Programming Guide, Compute Capability 7.x, Shared Memory).
	s.call("cuFuncSetAttribute", f.handle, functionShared, uintptr(f.shared))
	return f
}

// Grid is the number of blocks on each of two axes. The second axis has at most 65,535.
type Grid [2]int

// Launch queues a kernel. An int argument becomes a C int, and any other argument must have a fixed size of at most 16
// bytes. With overlap, the kernel may start before the previous kernel ends, and must call await_inputs.
func (s *Stream) Launch(f Function, grid Grid, overlap bool, args ...any) {
	cells := make([][16]byte, len(args))
	pointers := make([]*[16]byte, len(args)+1) // a nil ends them
	for i, arg := range args {
		if n, ok := arg.(int); ok {
			arg = int32(n)
		}
		if _, err := binary.Encode(cells[i][:], binary.LittleEndian, arg); err != nil {
			panic(fmt.Sprintf("driver: argument %d, a %T: %v", i, arg, err))
		}
		pointers[i] = &cells[i]
	}
	config := launchConfig{grid: [3]uint32{uint32(grid[0]), uint32(grid[1]), 1}, block: [3]uint32{f.threads, 1, 1},
		shared: f.shared, stream: s.handle}
	if overlap && s.device.Capability >= 90 {
		config.attributes = &launchAttribute{id: launchOverlap, value: [8]uint64{1}}
		config.count = 1
	}
	s.call("cuLaunchKernelEx", uintptr(unsafe.Pointer(&config)), f.handle, uintptr(unsafe.Pointer(&pointers[0])), 0)
}

// Graph is an instantiated CUDA graph.
type Graph uintptr

// Capture records the work that issue queues as a CUDA graph, without running it, and uploads the graph to the device.
func (s *Stream) Capture(issue func()) (g Graph) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s.call("cuStreamBeginCapture_v2", s.handle, captureOnThread)
	if s.err != nil {
		return 0
	}
	issue()
	var recording uintptr
	if err := s.device.call("cuStreamEndCapture", s.handle, uintptr(unsafe.Pointer(&recording))); err != nil {
		if s.err == nil {
			s.err = err
		}
		return 0
	}
	s.call("cuGraphInstantiateWithFlags", uintptr(unsafe.Pointer(&g)), recording, 0)
	s.own("cuGraphExecDestroy", uintptr(g))
	_ = s.device.call("cuGraphDestroy", recording)
	s.call("cuGraphUpload", uintptr(g), s.handle)
	return g
}

// Replay queues a CUDA graph.
func (s *Stream) Replay(g Graph) { s.call("cuGraphLaunch", uintptr(g), s.handle) }

func cString(s string) *byte { return &append([]byte(s), 0)[0] }
