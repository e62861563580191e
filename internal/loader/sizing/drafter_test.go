package sizing

import (
	"log/slog"
	"reflect"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/loader/capacity"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/parallel"
)

// A tightDevice has room for 1,000 pages, of which each kind of drafter takes the given number.
type tightDevice struct{ mtp, self, suffix int }

func (tightDevice) Defaults() Defaults { return GPUDefaults(1000, 1e12) }

func (d tightDevice) Measure(p *graph.Program, limits backend.Limits, demand *capacity.Demand) (int, error) {
	demand.GPU = true
	demand.Page = 1
	switch {
	case limits.SpecRows == 0:
	case len(p.Drafters) == 0:
		demand.Working = d.suffix
	case p.HasDrafter(graph.MTPHead):
		demand.Working = d.mtp
	case len(p.Drafters) == 1 && p.HasDrafter(graph.DraftModel):
	default:
		demand.Working = d.self
	}
	return 1000, nil
}

func TestARejectedDrafterLeavesNothingInTheProgram(t *testing.T) {
	build := func() (*model.Model, error) {
		m, err := model.Build(shapes.Slice("qwen3.8-27b", ""))
		if err == nil {
			m.Randomize()
		}
		return m, err
	}
	choose := func(method string, d Device) Result {
		m, err := build()
		if err != nil {
			t.Fatal(err)
		}
		o := Options{Layout: parallel.Layout{Ranks: 1}, Speculation: Speculation{Method: method}}
		sized, err := o.SizeWithDrafter(Target{Model: m, Rebuild: build}, d, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		return sized
	}
	contents := func(r Result) []any {
		p := r.Model.Program
		return []any{r.Drafter, r.Program == p, len(p.AllOps()), len(p.Values), len(p.Weights), len(p.States)}
	}
	// A drafter that takes more than 250 pages is rejected, and one that takes 1,000 does not fit at all.
	for want, d := range map[string]tightDevice{
		"mtp":    {250, 0, 0},
		"self":   {251, 250, 0},
		"suffix": {1000, 251, 0},
		"none":   {251, 1000, 251},
	} {
		if got, direct := contents(choose("auto", d)), contents(choose(want, d)); !reflect.DeepEqual(got, direct) {
			t.Errorf("auto gave %v, and asking for %s gave %v", got, want, direct)
		}
	}
}

func TestWeightsThatHaveFourBitsAreNotCopiedToDraft(t *testing.T) {
	const nvfp4 = `"quantization_config": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}, "vocab_size": 1024`
	build := func() (*model.Model, error) {
		m, err := model.Build(shapes.Slice("qwen3.8-27b", nvfp4))
		if err == nil {
			m.Randomize()
		}
		return m, err
	}
	size := func(method string) Result {
		m, err := build()
		if err != nil {
			t.Fatal(err)
		}
		o := Options{Layout: parallel.Layout{Ranks: 1}, Speculation: Speculation{Method: method}}
		withoutRoomForMTP := tightDevice{mtp: 1000}
		target := Target{Model: m, Rebuild: build}
		sized, err := o.SizeWithDrafter(target, withoutRoomForMTP, slog.New(slog.DiscardHandler))
		if err != nil {
			t.Fatal(err)
		}
		return sized
	}
	if got := size("auto").Drafter; got != "suffix" {
		t.Errorf("auto chose %v", got)
	}
	var copies []string
	for _, w := range size("self").Program.Weights {
		if w.Draft {
			copies = append(copies, w.Name)
		}
	}
	if len(copies) != 1 || copies[0] != "lm_head.weight" {
		t.Errorf("the self-drafter has copies of %v", copies)
	}
}

func TestASeparateDrafterIsJoinedByWhatFits(t *testing.T) {
	config := shapes.Slice("qwen3.8-27b", "")
	for _, c := range []struct {
		name     string
		drafter  []byte
		depth    int
		device   tightDevice
		want     string
		suffix   bool
		rebuilds int
	}{
		{"room for the MTP head", config, 0, tightDevice{mtp: 250}, "draft_model, mtp", true, 1},
		{"no room for it", config, 0, tightDevice{mtp: 251}, "draft_model", true, 1},
		{"a fixed depth", config, 3, tightDevice{}, "draft_model", false, 0},
		{"an unusable drafter", []byte("{}"), 3, tightDevice{}, "mtp", true, 1},
	} {
		builds := 0
		build := func() (*model.Model, error) {
			builds++
			m, err := model.Build(config)
			if err == nil {
				m.Randomize()
			}
			return m, err
		}
		m, err := build()
		if err != nil {
			t.Fatal(err)
		}
		o := Options{Layout: parallel.Layout{Ranks: 1}, Speculation: Speculation{Method: "auto", Depth: c.depth}}
		target := Target{Model: m, Rebuild: build, Drafter: &model.SeparateDrafter{Config: c.drafter}}
		log := slog.New(slog.DiscardHandler)
		sized, err := o.SizeWithDrafter(target, c.device, log)
		if err == nil {
			sized, err = o.AddSecondDrafter(sized, target, c.device, log)
		}
		if err != nil {
			t.Fatal(err)
		}
		got, _, _ := strings.Cut(sized.Drafter, " (")
		if got != c.want || sized.Speculation.Suffix != c.suffix || builds-1 != c.rebuilds {
			t.Errorf("%s: chose %q, with suffix drafts %v, after %d rebuilds",
				c.name, got, sized.Speculation.Suffix, builds-1)
		}
	}
}
