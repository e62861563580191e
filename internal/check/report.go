package check

import (
	"fmt"
	"io"
	"runtime"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
)

// FormatVersion is the version of a Report's JSON.
const FormatVersion = 1

// Report is all that lathe check found.
type Report struct {
	FormatVersion int      `json:"format_version"`
	Device        Device   `json:"device"`
	Checks        []Result `json:"checks"`
}

// Device describes what was checked. The CPU has only the first two fields.
type Device struct {
	Kind        string  `json:"kind"`
	Name        string  `json:"name"`
	Capability  int     `json:"capability,omitempty"`
	SMs         int     `json:"multiprocessors,omitempty"`
	TotalBytes  int     `json:"memory_bytes,omitempty"`
	FreeBytes   int     `json:"free_bytes,omitempty"`
	GBPerSecond float64 `json:"nominal_gb_per_s,omitempty"`
	Driver      string  `json:"driver_cuda,omitempty"`
	NVRTC       string  `json:"nvrtc,omitempty"`
	BLAS        string  `json:"cublaslt,omitempty"`
}

// Result is the outcome of one check.
type Result struct {
	Name    string  `json:"name"`
	Passed  bool    `json:"passed"`
	Error   string  `json:"error,omitempty"`
	Note    string  `json:"note,omitempty"`
	Seconds float64 `json:"seconds"`

	Model           string  `json:"model,omitempty"`
	ReadGBPerSecond float64 `json:"read_gb_per_s,omitempty"`
	Steps           []Step  `json:"steps,omitempty"`

	// FastKernels has an entry for each family, in the check fast-kernels. The first reports lack it.
	FastKernels []cuda.Outcome `json:"fast_kernels,omitempty"`
}

// Step has the timings of the kernels in one size of step.
type Step struct {
	Name string `json:"name"`
	// SeqRows is the number of rows of each sequence in the step. The first reports lack it.
	SeqRows int `json:"rows_per_sequence,omitempty"`
	// Layer is set if the step times a single layer.
	Layer   *Layer   `json:"layer,omitempty"`
	Kernels []Kernel `json:"kernels"`
	// These give the speed of a layer's matmuls as a share of cuBLASLt's: with the kernels that the tuner chose, and
	// with only our own kernels.
	ServedShare float64 `json:"served_share_of_cublas,omitempty"`
	OwnShare    float64 `json:"own_share_of_cublas,omitempty"`
}

// Kernel is the JSON form of a cuda.Timing. Name and Method are labels for a reader, and change as kernels are fused.
// Kind is stable, but the first reports lack it.
type Kernel struct {
	Name                string             `json:"name"`
	Kind                backend.KernelKind `json:"kind,omitempty"`
	Count               int                `json:"count"`
	Microseconds        float64            `json:"us"`
	BandwidthShare      float64            `json:"share_of_read_bandwidth,omitempty"`
	TFLOPS              float64            `json:"tflops,omitempty"`
	Method              string             `json:"method,omitempty"`
	OwnMicroseconds     float64            `json:"own_us,omitempty"`
	LibraryMicroseconds float64            `json:"cublas_us,omitempty"`
}

// Describe describes a GPU, or the CPU if g is nil.
func Describe(g *cuda.GPU) (Device, error) {
	if g == nil {
		return Device{Kind: "cpu", Name: fmt.Sprintf("%s, %s kernels", runtime.GOARCH, kernel.Available()[0])}, nil
	}
	free, total, err := g.Memory()
	d := Device{Kind: "cuda", Name: g.Name, Capability: g.Capability, SMs: g.SMs, TotalBytes: total,
		FreeBytes:   free,
		GBPerSecond: g.Bandwidth / 1e9, Driver: driver.VersionName(g.Version),
		NVRTC: driver.VersionName(g.Compiler.Version), BLAS: "missing"}
	if g.BLAS != nil {
		d.BLAS = fmt.Sprintf("%d.%d.%d", g.BLAS.Version/10000, g.BLAS.Version/100%100, g.BLAS.Version%100)
	}
	return d, err
}

// Print writes the description for a reader.
func (d Device) Print(w io.Writer) {
	if d.Kind == "cpu" {
		fmt.Fprintf(w, "CPU: %s\n\n", d.Name)
		return
	}
	fmt.Fprintf(w, "%s: sm_%d, %d SMs, %s free of %s, nominally %.0f GB/s\n"+
		"Driver for CUDA %s, NVRTC %s, cuBLASLt %s\n\n",
		d.Name, d.Capability, d.SMs, humanize.IBytes(uint64(d.FreeBytes)), humanize.IBytes(uint64(d.TotalBytes)),
		d.GBPerSecond,
		d.Driver, d.NVRTC, d.BLAS)
}

// Print writes the result for a reader.
func (r Result) Print(w io.Writer) {
	if r.Passed {
		fmt.Fprintf(w, "ok    %s (%.1f s)\n", r.Name, r.Seconds)
	} else {
		fmt.Fprintf(w, "FAIL  %s (%.1f s)\n      %s\n", r.Name, r.Seconds,
			strings.ReplaceAll(r.Error, "\n", "\n      "))
	}
	if r.Note != "" {
		fmt.Fprintf(w, "      %s\n", r.Note)
	}
	for _, k := range r.FastKernels {
		line := fmt.Sprintf("%s: %s", k.Family, k.Status)
		if k.Cause != "" {
			line += ": " + strings.ReplaceAll(k.Cause, "\n", "\n        ")
		} else if k.Layers > 0 {
			line += fmt.Sprintf(", after passing on %d kinds of layer", k.Layers)
		}
		fmt.Fprintf(w, "      %s\n", line)
	}
	if len(r.Steps) > 0 {
		fmt.Fprintf(w, "\nModel: %s, random weights. Measured read bandwidth: %.4g GB/s.\n", r.Model, r.ReadGBPerSecond)
	}
	figure := func(format string, v float64) string {
		if v == 0 {
			return ""
		}
		return fmt.Sprintf(format, v)
	}
	for _, step := range r.Steps {
		table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
		fmt.Fprintf(table, "\n%s\tµs\tof bandwidth\tTFLOP/s\town µs\tcuBLASLt µs\tserved by\n", step.Name)
		for _, k := range step.Kernels {
			fmt.Fprintf(table, "  %s\t%.1f\t%s\t%s\t%s\t%s\t%s\n", k.Name, k.Microseconds,
				figure("%.0f%%", 100*k.BandwidthShare),
				figure("%.1f", k.TFLOPS), figure("%.1f", k.OwnMicroseconds),
				figure("%.1f", k.LibraryMicroseconds), k.Method)
		}
		table.Flush()
		if step.OwnShare > 0 {
			fmt.Fprintf(w, "  A layer's matmuls reach %.0f%% of cuBLASLt's speed as served, "+
				"and %.0f%% with our kernels alone.\n", 100*step.ServedShare, 100*step.OwnShare)
		}
	}
}
