package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"lathe/internal/bench/result"
	"lathe/internal/graph"
	"lathe/internal/plan"
)

func printFit(w io.Writer, s deployment) {
	size := func(bytes int) string { return humanize.IBytes(uint64(bytes)) }
	limits, d := s.Policy.Limits, s.demand
	tokens := limits.Pages * graph.PageTokens
	if s.devices() > 1 {
		fmt.Fprintf(w, "Under %s, sizes are for each GPU, and tokens for each engine.\n", s.flags)
	}
	fmt.Fprintf(w, "\nThe model fits: %s of weights, %s of working memory and %s of cache.\n", size(d.Weights), size(d.Working), size(limits.Pages*d.Page))
	contexts := func(length int) float64 { return float64(tokens) / float64(length+d.StatePages*graph.PageTokens) }
	fmt.Fprintf(w, "The cache holds %s tokens: %.1f contexts of %s, the longest that would be served, or %.1f of 8,192.\n",
		humanize.Comma(int64(tokens)), contexts(limits.Context), humanize.Comma(int64(limits.Context)), contexts(8192))
	if d.StatePages > 0 {
		fmt.Fprintf(w, "A recurrent state, running or saved, takes %s of it: as much as %s tokens.\n", size(d.StatePages*d.Page), humanize.Comma(int64(d.StatePages*graph.PageTokens)))
	}
	if d.Host > 0 {
		fmt.Fprintf(w, "The n-gram table takes %s of host memory in all.\n", size(d.Host*s.devices()))
	}
	if limits.HostPages > 0 {
		fmt.Fprintf(w, "Host memory holds %s more, in %s.\n", humanize.Comma(int64(limits.HostPages*graph.PageTokens)), size(limits.HostPages*d.Page*s.ranks))
	}
}

type planRow struct {
	name string
	plan.Server
}

func printRuns(ctx context.Context, w io.Writer, name string, load plan.Workload, rows []planRow) error {
	fmt.Fprintf(w, "\n%s:\n", name)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "\toutput tokens/s\tTTFT p50 s\tp99 s\tTPOT p50 ms\tprefix hits\tideal\tworkflows admitted\tfinished\tp90 s\tpreemptions\t")
	for _, row := range rows {
		f, err := row.Run(ctx, load)
		if err != nil {
			return err
		}
		fmt.Fprintf(table, "%s\t%.1f\t%s\t%s\t%s\t%.1f%%\t%.1f%%\t%d\t%d\t%s\t%d\t\n", row.name, f.Throughput(), figure(f.TTFT, 50, 1), figure(f.TTFT, 99, 1),
			figure(f.TPOT, 50, 1e3), 100*f.HitRate(), 100*float64(f.Ideal)/float64(f.Prompt), f.Admitted, f.Finished, figure(f.Workflow, 90, 1), f.Preemptions)
	}
	return table.Flush()
}

// figure gives a percentile to three digits.
func figure(sorted []float64, percent, unit float64) string {
	v := result.Percentile(sorted, percent) * unit
	if math.IsNaN(v) {
		return "-"
	}
	return fmt.Sprintf("%.*f", min(max(2-int(math.Floor(math.Log10(max(v, 1e-9)))), 0), 3), v)
}
