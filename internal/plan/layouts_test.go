package plan

import (
	"log/slog"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/sim"
	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
)

func TestAPlansWorkingMemoryDependsOnTheCard(t *testing.T) {
	m, err := model.Build(shapes.Slice("qwen3.8-27b", ""))
	if err != nil {
		t.Fatal(err)
	}
	m.Randomize()
	working := func(name string) int {
		var d capacity.Demand
		if _, err := (simulatedGPU{Hardware: sim.GPUs[name]}).Measure(m.Program,
			backend.Limits{Rows: 256, Outputs: 256, Slots: 1, Pages: 1}, &d); err != nil {
			t.Fatal(err)
		}
		return d.Working
	}
	if few, many := working("h20"), working("h200"); few >= many {
		t.Errorf("an H20 needs %d bytes, and an H200, with more SMs, %d", few, many)
	}
}

func TestAMissingMTPHeadIsWarnedOfOnceForAllLayouts(t *testing.T) {
	c := Config{GPU: "h100", GPUs: 8, ModelConfig: []byte(`{"model_type": "qwen3", "num_hidden_layers": 2}`)}
	c.Sizing.Speculation.Method = "mtp"
	var log strings.Builder
	all, err := c.deployments(slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil || len(all) != 4 || strings.Count(log.String(), "no MTP head") != 1 {
		t.Errorf("got %d layouts, the error %v and the log %s", len(all), err, &log)
	}
}
