package plan

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/sim"
)

// printPrices lists the price of each kind of kernel that a deployment on GPUs uses, and says where it comes from.
func printPrices(w io.Writer, d deployment) error {
	fmt.Fprintln(w, "\nKernel prices, as the time of a launch and the rates of its work:")
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "  kind\tLathe\tsource\tbaseline\tsource")
	for _, kind := range backend.KernelKinds {
		if d.Model.Uses(kind) {
			ours, open := d.Model.Kernels.Quotes[kind], d.openKernels.Quotes[kind]
			fmt.Fprintf(table, "  %s\t%s\t%s\t%s\t%s\n",
				kind, formatPrice(ours.Price), ours.Source, formatPrice(open.Price), open.Source)
		}
	}
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Fprint(w, "An estimate is scaled from an H100's timings, except for the collectives', "+
		"and may be wrong by half. "+
		"A measured price is fitted to the report given as --calibration.\n"+
		"A fit is to the times of vLLM's and SGLang's kernels in NVIDIA's aiconfigurator. Errors are medians.\n")
	if d.Model.Cache == arith.F32 {
		fmt.Fprintln(w, "These prices assume tensor cores. --dtype float32 does not use them, and will be far slower.")
	}
	return nil
}

func formatPrice(p sim.Price) string {
	parts := []string{formatFigure(p.LaunchMicroseconds, 1) + " µs", formatFigure(p.Terabytes, 2) + " TB/s"}
	if p.Terabytes < 1 {
		parts[1] = formatFigure(1e3*p.Terabytes, 0) + " GB/s"
	}
	if p.Teraflops > 0 {
		parts = append(parts, formatFigure(p.Teraflops, 0)+" TFLOPS")
	}
	if p.SerialMicroseconds > 0 {
		parts = append(parts, formatFigure(1e3*p.SerialMicroseconds, 0)+" ns/token")
	}
	return strings.Join(parts, ", ")
}

// formatFigure gives some decimals, or more if the figure would otherwise have fewer than two digits.
func formatFigure(v float64, decimals int) string {
	if decimals == 0 && v < 9.95 {
		return fmt.Sprintf("%.2g", v)
	}
	return fmt.Sprintf("%.*f", decimals, v)
}
