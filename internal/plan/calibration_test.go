package plan

import (
	"encoding/json"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"lathe/internal/backend"
	"lathe/internal/backend/sim"
	"lathe/internal/check"
	"lathe/internal/model/shapes"
)

// truePrices describe a made-up H100. Each differs from the estimate by a different factor in each figure.
var truePrices = map[backend.KernelKind]sim.Price{
	backend.MatmulKernel:        {LaunchMicroseconds: 7, Terabytes: 1.5, Teraflops: 700},
	backend.WideAttentionKernel: {LaunchMicroseconds: 4, Terabytes: 0.9, Teraflops: 60},
	backend.DeltaRuleKernel:     {LaunchMicroseconds: 9, Terabytes: 2, Teraflops: 9, SerialMicroseconds: 0.6},
}

// madeUpReport has the times that truePrices give.
func madeUpReport() check.Report {
	const readGBPerSecond = 3000
	timed := func(name string, kind backend.KernelKind, bytes, flops, serial float64) check.Kernel {
		p := truePrices[kind]
		arithmetic := max(flops/p.Teraflops/1e6, serial*p.SerialMicroseconds)
		us := p.LaunchMicroseconds + math.Hypot(bytes/p.Terabytes/1e6, arithmetic)
		return check.Kernel{Name: name, Kind: kind, Count: 4, Microseconds: us,
			BandwidthShare: bytes / us / 1e3 / readGBPerSecond, TFLOPS: flops / us / 1e6}
	}
	step := func(name string, seqs, rows float64) check.Step {
		return check.Step{Name: name, SeqRows: int(rows), Kernels: []check.Kernel{
			timed("gated product 34816×5120", backend.MatmulKernel, 356e6, 356e6*seqs*rows, 0),
			timed("product 96×5120", backend.MatmulKernel, 1e6, 1e6*seqs*rows, 0),
			timed("attention", backend.WideAttentionKernel, 4e6*seqs, 25e6*seqs*rows, 0),
			timed("delta rule", backend.DeltaRuleKernel, 2e6*seqs, 2e6*seqs*rows, rows),
			{Name: "embed", Kind: backend.RowKernel, Count: 1, Microseconds: 900},
		}}
	}
	return check.Report{FormatVersion: 1,
		Device: check.Device{Kind: "cuda", Name: "NVIDIA H100 80GB HBM3", Capability: 90, SMs: 132,
			TotalBytes: 79 << 30, GBPerSecond: 3352},
		Checks: []check.Result{{Name: "products", Passed: true}, {Name: "kernels/qwen3.8-27b", Passed: true,
			Model: "qwen3.8-27b", ReadGBPerSecond: readGBPerSecond,
			Steps: []check.Step{step("decode 1, context 1024", 1, 1), step("decode 64, context 1024", 64, 1),
				step("64 rows, context 32768", 1, 64), step("prefill 4096", 1, 4096)}}}}
}

func reportText(t *testing.T, change func(*check.Report)) string {
	report := madeUpReport()
	change(&report)
	text, err := json.MarshalIndent(report, "", "  ")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func readText(t *testing.T, text string) (*Calibration, error) {
	path := filepath.Join(t.TempDir(), "report.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return ReadCalibration(path)
}

func mustRead(t *testing.T, change func(*check.Report)) *Calibration {
	c, err := readText(t, reportText(t, change))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func unchanged(*check.Report) {}

func TestACalibrationRecoversTheCardsPrices(t *testing.T) {
	c := Config{ModelConfig: shapes.Slice("qwen3.8-27b", ""), GPUs: 1, Calibration: mustRead(t, unchanged)}
	all, err := c.deployments(slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	for kind, want := range truePrices {
		got := all[0].Model.Kernels.Quotes[kind]
		for _, pair := range [][2]float64{{got.LaunchMicroseconds, want.LaunchMicroseconds},
			{got.Terabytes, want.Terabytes}, {got.Teraflops, want.Teraflops},
			{got.SerialMicroseconds, want.SerialMicroseconds}} {
			if math.Abs(pair[0]-pair[1]) > 0.03*pair[1] {
				t.Errorf("%s: got %+v, want %+v", kind, got, want)
			}
		}
	}
	if !reflect.DeepEqual(all[0].openKernels, sim.OpenKernels(c.hardware(), 1)) {
		t.Error("the calibration changed the baseline")
	}

	var out strings.Builder
	c.Scenario.Kind = "none"
	if err := Report(t.Context(), &out, c, slog.New(slog.DiscardHandler)); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{`1 × NVIDIA H100 80GB HBM3`, `\n  matmul +7\.0 µs.* measured, error 0% .* fit, error`,
		`\n  rows .* timed on an H100 .* timed on an H100\n`} {
		if !regexp.MustCompile(want).MatchString(out.String()) {
			t.Errorf("no %s in %s", want, &out)
		}
	}
}

func TestTheDefaultPricesAreThoseOfTheTimedH100(t *testing.T) {
	c, err := ReadCalibration("testdata/h100-check.json")
	if err != nil {
		t.Fatal(err)
	}
	defaults := sim.EstimatedKernels(sim.GPUs["h100"], 1)
	for kind, fitted := range defaults.Calibrated(c.Hardware, c.Timings).Quotes {
		got, want := defaults.Quotes[kind].Price, fitted.Price
		near := func(a, b float64) bool { return math.Abs(a-b) <= 0.03*b }
		if len(c.Timings[kind]) == 0 || !near(got.LaunchMicroseconds, want.LaunchMicroseconds) ||
			!near(got.Terabytes, want.Terabytes) || !near(got.Teraflops, want.Teraflops) {
			t.Errorf("%s has the price %v, and the report gives %v", kind, got, want)
		}
	}
}

func TestACalibratedPriceDoesNotBeatTheMemory(t *testing.T) {
	c := mustRead(t, func(r *check.Report) { r.Checks[1].ReadGBPerSecond *= 10 })
	kernels := sim.EstimatedKernels(c.Hardware, 1).Calibrated(c.Hardware, c.Timings)
	if got := kernels.Quotes[backend.MatmulKernel].Terabytes; got != 3.352 {
		t.Errorf("got %v TB/s", got)
	}
}

func TestOtherFormsOfAReportGiveTheSameCalibration(t *testing.T) {
	clean := reportText(t, unchanged)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	want := mustRead(t, unchanged)
	for name, text := range map[string]string{
		"a byte-order mark and CRLF": "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-16":                     utf16,
		"no kinds":                   regexp.MustCompile(`"kind": "(matmul|wide-a|delta|rows).*|"rows_per_sequence.*`).ReplaceAllString(clean, ""),
		"new names":                  regexp.MustCompile(`"name": "(gated|product |att|delta|prefill)`).ReplaceAllString(clean, `"name": "fused `),
	} {
		got, err := readText(t, text)
		if err != nil || text == clean || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v and the error %v", name, got, err)
		}
	}
}

func TestOldNamesTellTheKind(t *testing.T) {
	for name, want := range map[string]backend.KernelKind{
		"matmul 4096×4096":                  backend.MatmulKernel,
		"F8_E4M3 product 1×4096×16384":      backend.FP8MatmulKernel,
		"F8_E4M3 product 64×512×256":        backend.FP8MatmulKernel,
		"F8_E4M3 grouped GEMM 64×4096×2048": backend.FP8ExpertsKernel,
		"BF16 product 256×2048×512":         backend.ExpertsKernel,
		"attention 64/1×512":                backend.SparseAttentionKernel,
		"index":                             backend.IndexerKernel,
		"sample":                            backend.SamplerKernel,
		"something else":                    "",
	} {
		if got := kindByName(check.Kernel{Name: name, TFLOPS: 1}, "glm-5.3-flash"); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestABadReportIsRefusedWithItsCause(t *testing.T) {
	clean := reportText(t, unchanged)
	shrink := func(r *check.Report) { r.Checks[1].ReadGBPerSecond /= 1000 }
	fail := func(r *check.Report) {
		r.Checks[1].Passed = false
		r.Checks[1].Error = "out of memory\nat line 3"
	}
	for _, c := range [][2]string{
		{"\uFEFF\r\n", "is empty"},
		{"{\n\n  oops", "not valid JSON: line 3"},
		{clean[:len(clean)/2], "unexpected end"},
		{`[1]`, "not a report of lathe check"},
		{`{"model_type": "qwen3"}`, "not a report of lathe check"},
		{`{"format_version": 2, "device": 3}`, "format_version 2"},
		{strings.Replace(clean, `"us": 900`, `"us": "900"`, 1), "us is a JSON string"},
		{strings.Replace(clean, `"us": 900`, `"us": -9`, 1), `"embed" has a negative figure`},
		{reportText(t, func(r *check.Report) { r.Device = check.Device{Kind: "cpu"} }), "on a CPU"},
		{reportText(t, func(r *check.Report) { r.Device.Name = "emulated GPU" }), "on the emulated GPU"},
		{reportText(t, func(r *check.Report) { r.Device.SMs = 0 }), "multiprocessors"},
		{reportText(t, func(r *check.Report) { r.Checks = r.Checks[:1] }), "no timings of kernels"},
		{reportText(t, func(r *check.Report) { r.Checks[1].ReadGBPerSecond = 0 }), "read_gb_per_s"},
		{reportText(t, shrink), "without --quick"},
		{reportText(t, fail), "failed: out of memory"},
	} {
		_, err := readText(t, c[0])
		if err == nil || !strings.Contains(err.Error(), c[1]) || !strings.Contains(err.Error(), "report.json") {
			t.Errorf("got the error %v, want %q", err, c[1])
		}
	}
}

func TestAnUnlistedCardTakesAfterTheMostSimilarOne(t *testing.T) {
	h := mustRead(t, func(r *check.Report) {
		r.Device = check.Device{Kind: "cuda", Name: "NVIDIA A100-SXM4-40GB", Capability: 80, SMs: 108,
			TotalBytes: 40 << 30, GBPerSecond: 1555}
	}).Hardware
	got := sim.OpenKernels(h, 1).Quotes[backend.MatmulKernel]
	listed := sim.OpenKernels(sim.GPUs["a100"], 1).Quotes[backend.MatmulKernel]
	if h.Memory != 40<<30 || got.Source != "scaled from A100 SXM 80GB" || got.Teraflops != listed.Teraflops ||
		math.Abs(got.Terabytes/listed.Terabytes-1555./2039) > 1e-9 {
		t.Errorf("got %+v on %+v", got, h)
	}
}
