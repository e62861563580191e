package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"unsafe"
)

// ErrNoGPU means that the machine has no NVIDIA driver, or no card that it may use.
var ErrNoGPU = errors.New("no NVIDIA GPU was found")

// Device is one of the GPUs that CUDA_VISIBLE_DEVICES leaves visible. Any goroutine may use it.
type Device struct {
	Name string
	// Number is the device's index among the Count visible GPUs.
	Number, Count int
	// Version is the newest CUDA that the driver runs, such as 13000.
	Version int
	// Capability is the compute capability, such as 90.
	Capability, SMs int
	// SharedBytes is the maximum shared memory of a block.
	SharedBytes int
	// Bandwidth is the memory's nominal speed, in bytes per second.
	Bandwidth float64
	// GraphNodeBytes is the device memory that a node of a CUDA graph takes, or zero if that has not been measured.
	GraphNodeBytes int
	// GroupedBLAS says that cuBLASLt is loaded, and has a grouped GEMM that works on this card.
	GroupedBLAS bool

	lib     *library
	handle  int32
	context uintptr
}

// A statusError is a driver call that did not return success.
type statusError struct {
	status  int32
	message string
}

func (f *statusError) Error() string { return f.message }

func failedWith(err error, status int32) bool {
	f, ok := errors.AsType[*statusError](err)
	return ok && f.status == status
}

// OutOfMemory reports whether an allocation caused the error.
func OutOfMemory(err error) bool { return failedWith(err, errOutOfMemory) }

// Open loads the driver and takes a device's primary context.
func Open(number int) (*Device, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("%w that Lathe can use: its CUDA back end needs Linux; use --device cpu", ErrNoGPU)
	}
	path := "libcuda.so.1"
	for _, dir := range filepath.SplitList(os.Getenv(LibrariesVariable)) {
		if _, err := os.Stat(filepath.Join(dir, path)); err == nil {
			path = filepath.Join(dir, path)
			break
		}
	}
	lib, err := openLibrary(path, driverAPI)
	if err != nil {
		return nil, fmt.Errorf("%w (%w); install NVIDIA's driver, or give the container a GPU with --gpus",
			ErrNoGPU, err)
	}
	d := &Device{Number: number, lib: lib}
	switch err := d.check("cuInit", lib.call("cuInit", 0)); {
	case failedWith(err, errNoDevice) || failedWith(err, errStub):
		return nil, fmt.Errorf("%w (%w); see whether nvidia-smi lists one, and CUDA_VISIBLE_DEVICES allows it",
			ErrNoGPU, err)
	case err != nil:
		return nil, fmt.Errorf("the NVIDIA driver did not start (%w); "+
			"see whether nvidia-smi works, and reboot if the driver was just updated", err)
	}
	var version int32
	lib.call("cuDriverGetVersion", uintptr(unsafe.Pointer(&version)))
	d.Version = int(version)
	if d.Version < oldestVersion || lib.complete() != nil {
		return nil, fmt.Errorf("the NVIDIA driver is too old: it supports CUDA %s, and %s is needed; "+
			"install driver 550 or later",
			VersionName(d.Version), VersionName(oldestVersion))
	}
	if err := d.describe(); err != nil {
		return nil, err
	}
	if d.Capability < oldestCapability {
		return nil, fmt.Errorf("the %s has compute capability %.1f, and %.1f is needed; "+
			"choose an Ampere or later card with CUDA_VISIBLE_DEVICES",
			d.Name, float64(d.Capability)/10, float64(oldestCapability)/10)
	}
	var context uintptr
	if err := d.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&context)), uintptr(d.handle)); err != nil {
		return nil, fmt.Errorf("the %s cannot be used (%w); "+
			"stop the programs that hold it, or choose another with CUDA_VISIBLE_DEVICES", d.Name, err)
	}
	d.context = context
	return d, nil
}

// VersionName formats a version number, so that 12040 becomes 12.4.
func VersionName(version int) string { return fmt.Sprintf("%d.%d", version/1000, version%1000/10) }

func (d *Device) describe() error {
	var name [256]byte
	var count int32
	err := d.call("cuDeviceGetCount", uintptr(unsafe.Pointer(&count)))
	d.Count = int(count)
	if err == nil {
		err = d.call("cuDeviceGet", uintptr(unsafe.Pointer(&d.handle)), uintptr(d.Number))
	}
	if err == nil {
		err = d.call("cuDeviceGetName", uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(d.handle))
	}
	attribute := func(id uintptr) int {
		var value int32
		if err == nil {
			err = d.call("cuDeviceGetAttribute", uintptr(unsafe.Pointer(&value)), id, uintptr(d.handle))
		}
		return int(value)
	}
	d.Name = textIn(name[:])
	d.Capability = 10*attribute(attrMajor) + attribute(attrMinor)
	d.SMs = attribute(attrSMs)
	d.SharedBytes = attribute(attrShared)
	// The clock is in kHz, the bus in bits, and data moves on both edges.
	d.Bandwidth = 2e3 * float64(attribute(attrMemoryClock)) * float64(attribute(attrMemoryBus)/8)
	return err
}

// Memory returns the device's free and total bytes.
func (d *Device) Memory() (free, total int, err error) {
	err = d.call("cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

// Close gives up the context. Every stream must have been closed.
func (d *Device) Close() { d.lib.call("cuDevicePrimaryCtxRelease_v2", uintptr(d.handle)) }

// enter keeps the goroutine on a thread that has the context, until runtime.UnlockOSThread. A
// context belongs to a thread, and Go moves goroutines between threads.
func (d *Device) enter() {
	runtime.LockOSThread()
	if d.context != 0 {
		d.lib.call("cuCtxSetCurrent", d.context) // if it fails, so does the next call
	}
}

//go:uintptrescapes
func (d *Device) call(name string, args ...uintptr) error {
	d.enter()
	defer runtime.UnlockOSThread()
	return d.check(name, d.lib.call(name, args...))
}

func (d *Device) check(name string, result uintptr) error {
	status := int32(result) // C leaves the upper half undefined
	if status == 0 {
		return nil
	}
	var code, meaning uintptr
	d.lib.call("cuGetErrorName", uintptr(status), uintptr(unsafe.Pointer(&code)))
	d.lib.call("cuGetErrorString", uintptr(status), uintptr(unsafe.Pointer(&meaning)))
	return &statusError{status, fmt.Sprintf("%s gave error %d %s: %s", name, status, text(code), text(meaning))}
}
