package sizing

import (
	"slices"

	"lathe/internal/parallel"
)

// Repeat returns an earlier result for other weights of the same shape. It measures nothing, so the limits stay as they
// were. If the weights lack the MTP head that was chosen, suffix drafts take its place. t needs no Rebuild,
// and no Drafter.
func (o Options) Repeat(earlier Result, t Target) (_ Result, err error) {
	r := earlier
	r.Model = t.Model
	t.Drafter = earlier.separate
	if i := slices.Index(r.Methods, "mtp"); i >= 0 && !t.Model.HasMTP(t.Weights) {
		r.Methods = slices.Clone(r.Methods)
		r.Methods[i] = "suffix"
	}
	if _, err := o.recordDrafters(r.Methods, t); err != nil {
		return Result{}, err
	}
	r.Program, err = parallel.Rank(t.Model.Program, o.Layout, 0)
	if r.Speculation != nil {
		r.Speculation = new(*r.Speculation)
		r.Speculation.Program = r.Program
		r.Speculation.Suffix = r.Speculation.Suffix || slices.Contains(r.Methods, "suffix")
	}
	return r, err
}
