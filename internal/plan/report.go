package plan

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"lathe/internal/bench/result"
	"lathe/internal/graph"
)

// Report writes the output of lathe plan: a comparison of the possible layouts, and then the memory use and the
// simulated performance of the best one, with the prices of its kernels.
func Report(ctx context.Context, w io.Writer, c Config, log *slog.Logger) error {
	all, err := c.deployments(log)
	if err != nil {
		return err
	}
	fmt.Fprintf(w, "Estimates for %d × %s, by simulation. None of this was measured on the model.\n",
		c.GPUs, c.hardware().Name)
	best := all[0]
	if len(all) > 1 {
		best, err = c.compareLayouts(ctx, w, all)
		if err != nil {
			return err
		}
	}
	printMemory(w, best)
	if best.Speculation != nil {
		fmt.Fprintf(w, "The weights include a drafter, %s. "+
			"Each draft token is assumed to be accepted with a chance of %v.\n",
			best.drafter, c.DraftAcceptance)
	}
	simulates := c.Scenario.Kind != "none"
	if simulates {
		if err := c.printSimulations(ctx, w, best, all); err != nil {
			return err
		}
	}
	if c.Calibration != nil || simulates && !c.onCPU() {
		return printPrices(w, best)
	}
	return nil
}

// compareLayouts prints a table of the deployments. It returns the one with the highest throughput or, if there is no
// workload, with the largest KV cache. It sets the err of any deployment that cannot run the workload.
func (c Config) compareLayouts(ctx context.Context, w io.Writer, all []deployment) (best deployment, _ error) {
	table := newTable(w)
	fmt.Fprintln(table, "\nlayout\tKV cache tokens\toutput tokens/s\tTTFT p50 s\tTPOT p50 ms\t")
	var bestScore float64
	var unusable strings.Builder
	var workloadErr error
	for i, d := range all {
		if d.err != nil {
			reason, _, _ := strings.Cut(d.err.Error(), ";") // the rest is advice
			fmt.Fprintf(&unusable, "With %s, %s.\n", d.flags, reason)
			continue
		}
		score := float64(d.cacheTokens())
		cells := "-\t-\t-"
		if c.Scenario.Kind != "none" {
			if _, _, err := c.Scenario.workload(d); err != nil {
				workloadErr = cmp.Or(workloadErr, err)
				all[i].err = err
				continue
			}
			f, err := c.simulate(ctx, "Lathe with "+d.flags, d)
			if err != nil {
				return best, err
			}
			d.stats = &f
			score = float64(d.node.Engines) * f.Throughput()
			cells = fmt.Sprintf("%.1f\t%s\t%s", score, formatPercentile(f.TTFT, 50, 1),
				formatPercentile(f.TPOT, 50, 1e3))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t\n", d.flags, formatCount(d.cacheTokens()), cells)
		if score > bestScore {
			best, bestScore = d, score
		}
	}
	if bestScore == 0 {
		noOutput := fmt.Errorf("no layout gives any output within %v; raise --duration", c.Scenario.Duration)
		return best, cmp.Or(workloadErr, noOutput)
	}
	err := table.Flush()
	criterion := "highest throughput"
	if c.Scenario.Kind == "none" {
		criterion = "largest KV cache"
	}
	fmt.Fprintf(w, "%sFor the %s, use lathe serve %s.\n", &unusable, criterion, best.flags)
	return best, err
}

func printMemory(w io.Writer, d deployment) {
	limits, demand := d.Policy.Limits, d.demand
	groups := demand.Groups
	tokens := groups.Capacity(limits.Pages, limits.Context)
	stateTokens := demand.StatePages * graph.PageTokens
	contexts := func(length int) float64 {
		if groups.Window > 0 {
			return float64(limits.Pages) / float64(groups.Pages(length))
		}
		return float64(tokens) / float64(length+stateTokens)
	}

	if d.node.Devices() > 1 {
		fmt.Fprintf(w, "The figures below are for %s. Bytes are for each GPU, and tokens for each engine.\n", d.flags)
	}
	fmt.Fprintf(w, "\nThe model fits: %s of weights, %s of working memory and %s of KV cache.\n",
		formatBytes(demand.Weights), formatBytes(demand.Working), formatBytes(limits.Pages*demand.Page))
	fmt.Fprintf(w, "The KV cache holds %s tokens: %.1f contexts of the max length, %s tokens, or %.1f of 8,192.\n",
		formatCount(tokens), contexts(limits.Context), formatCount(limits.Context), contexts(8192))
	if demand.StatePages > 0 {
		fmt.Fprintf(w, "Each running sequence's recurrent state, and each snapshot, "+
			"takes %s of it, as much as %s tokens.\n",
			formatBytes(demand.StatePages*demand.Page), formatCount(stateTokens))
	}
	if groups.Window > 0 {
		fmt.Fprintf(w, "Sliding-window layers keep only a sequence's last %s tokens, in at most %s.\n",
			formatCount(groups.Window), formatBytes(groups.WindowBlocks()*groups.WindowTables*demand.Page))
	}
	if demand.Host > 0 {
		fmt.Fprintf(w, "The n-gram table takes %s of host memory in all.\n", formatBytes(demand.Host*d.node.Devices()))
	}
	if limits.HostPages > 0 {
		fmt.Fprintf(w, "Another %s tokens can be offloaded to %s of host memory. The node is taken to have %s.\n",
			formatCount(groups.Tokens(limits.HostPages)), formatBytes(limits.HostPages*demand.Page*d.node.Ranks),
			formatBytes(d.hostMemory))
	}
}

func newTable(w io.Writer) *tabwriter.Writer {
	return tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
}

func formatBytes(n int) string { return humanize.IBytes(uint64(n)) }
func formatCount(n int) string { return humanize.Comma(int64(n)) }

// formatPercentile gives a percentile times scale, to three significant digits and at most three decimals.
func formatPercentile(sorted []float64, percent, scale float64) string {
	v := result.Percentile(sorted, percent) * scale
	if math.IsNaN(v) {
		return "-"
	}
	magnitude := int(math.Floor(math.Log10(max(v, 1e-9))))
	return fmt.Sprintf("%.*f", min(max(2-magnitude, 0), 3), v)
}
