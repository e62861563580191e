package loader

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/loader/sizing"
	"lathe/internal/quant"
)

// summarize returns Model.Summary. Its sizes are for the whole server.
func (c *Config) summarize(loaded *Model, sized sizing.Result) []any {
	node, limits := c.node(), sized.Limits
	pageBytes := func(pages int) string { return formatBytes(pages * node.Ranks * sized.Demand.Page) }
	pages := node.Engines * limits.Pages
	drafts := sized.Drafter
	if len(sized.Model.Program.Drafters) > 0 && sized.Speculation.Suffix {
		drafts += " and suffix"
	}
	fields := []any{
		"architecture", sized.Model.Type,
		"weights", c.describeWeights(sized.Model.Program),
		"kernels", loaded.device.String(),
		"cache", fmt.Sprintf("%s, %d tokens, %s", limits.Cache, sized.Demand.Groups.Capacity(pages, limits.Context),
			pageBytes(pages)),
		"context", sized.MaxLen,
		"drafts", drafts,
	}
	identity := loaded.Identity()
	fields = append(fields, "fingerprint", identity.Fingerprint)
	if identity.Commit != "" {
		fields = append(fields, "commit", identity.Commit)
	}
	if node.Devices() > 1 {
		fields = append(fields, "engines", node.Engines, "ranks", node.Ranks)
	}
	if window := sized.Demand.Groups.Window; window > 0 {
		fields = append(fields, "sliding_window", window)
	}
	if statePages := loaded.workers[0].executor.StatePages(); statePages > 0 {
		fields = append(fields, "state_per_sequence", pageBytes(statePages))
	}

	var hostPages, disks, diskBytes int
	for _, w := range loaded.workers {
		hostPages += w.hostPages
		if w.disk != nil {
			disks++
			diskBytes += w.disk.Used()
		}
	}
	if wanted := node.Engines * limits.HostPages; hostPages < wanted {
		fields = append(fields, "host_tier", pageBytes(hostPages)+" pinned of "+pageBytes(wanted))
	} else if wanted > 0 {
		fields = append(fields, "host_tier", pageBytes(wanted))
	}
	if disks > 0 {
		fields = append(fields, "disk_cache", formatBytes(diskBytes)+" of "+formatBytes(c.DiskBytes))
	}

	fields = append(fields, "request_memory", formatBytes(loaded.RequestBudget))
	if v := loaded.Vision; v != nil {
		tower := c.describeWeights(v.tower.Program)
		fields = append(fields, "images", fmt.Sprintf("up to %d tokens each; tower %s", v.Processor.MaxTokens(), tower))
	}
	return fields
}

// describeWeights gives the formats and the size of a program's weights, without the drafter's.
func (c *Config) describeWeights(p *graph.Program) string {
	var parts []string
	for _, format := range arith.FloatDTypes {
		if slices.ContainsFunc(p.Weights, func(w *graph.Weight) bool { return w.DType == format && !w.Draft }) {
			parts = append(parts, format.String())
		}
	}
	for _, element := range []quant.Element{quant.UInt8, quant.UInt4, quant.E2M1} { // these have no float dtype
		hasIt := func(w *graph.Weight) bool { return w.Scheme.Quantized() && w.Scheme.Element == element && !w.Draft }
		if slices.ContainsFunc(p.Weights, hasIt) {
			parts = append(parts, element.String())
		}
	}
	if c.Source.RandomWeights {
		parts = append(parts, "random")
	}
	return strings.Join(append(parts, formatBytes(p.WeightBytes())), ", ")
}

func formatBytes(n int) string { return humanize.IBytes(uint64(n)) }
