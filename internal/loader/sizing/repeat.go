package sizing

import "lathe/internal/parallel"

// Repeat returns an earlier result for other weights of the same shape. It measures nothing, so the limits stay as they
// were. If the weights lack the MTP head that was chosen, suffix drafts take its place. t needs no Rebuild,
// and no Drafter.
func (o Options) Repeat(earlier Result, t Target) (_ Result, err error) {
	r := earlier
	r.Model = t.Model
	if r.drafters.method == "mtp" && !t.Model.HasMTP(t.Weights) {
		r.drafters.method = "suffix"
	}
	if _, err := o.record(r.drafters, t); err != nil {
		return Result{}, err
	}
	r.Program, err = parallel.Rank(t.Model.Program, o.Layout, 0)
	if r.Speculation != nil {
		r.Speculation = new(*r.Speculation)
		r.Speculation.Program = r.Program
		r.Speculation.Suffix = r.Speculation.Suffix || r.drafters.method == "suffix"
	}
	return r, err
}
