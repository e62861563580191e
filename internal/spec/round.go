package spec

import "lathe/internal/graph"

// A round is one call of Chooser.Choose. This file works out the drafts that a policy gives, and policy.go picks the
// policy.
type round struct {
	*Chooser
	batch     *graph.Batch
	asks      []Ask
	spareRows int // the most drafts in the step
	specRows  int // the most rows of sequences that have drafts
	load      load
}

// A chain is the drafts of one sequence: some of its host proposals, followed by some of its device proposals.
type chain struct {
	host, device int
	allAccepted  float32 // the chance that every draft is accepted
	meanAccepted float32 // the expected number of accepted drafts
}

func (c *chain) len() int { return c.host + c.device }

// extend updates the chain's estimates for one more draft, unless that draft fails the threshold. It reports whether
// the draft passed.
func (c *chain) extend(d Draft, threshold float32) bool {
	if !(c.allAccepted*d.AcceptRate > threshold) {
		return false
	}
	c.allAccepted *= d.AcceptRate
	c.meanAccepted += c.allAccepted
	return true
}

// profit returns the expected number of accepted drafts, less a price for each draft.
func (c *chain) profit(price float32) float32 { return c.meanAccepted - price*float32(c.len()) }

// chainFor returns the drafts, at most maxDrafts, that a policy gives one sequence. It is the better of two chains. One
// has only host drafts. The other has host drafts for as long as they are likelier than a device draft, and then
// device drafts.
func (r *round) chainFor(a *Ask, p policy, maxDrafts int) chain {
	proposals := a.hostProposals[:min(len(a.hostProposals), maxDrafts)]
	if a.InFlight && !p.ideal {
		proposals = nil
	}
	device := a.deviceProposals[p.drafter]
	hostOnly := chain{allAccepted: 1}
	mixed := hostOnly
	for i, d := range proposals {
		if !hostOnly.extend(d, p.threshold) {
			break
		}
		hostOnly.host++
		if mixed.host == i && len(device) > 0 && d.AcceptRate >= device[0].AcceptRate {
			mixed = hostOnly
		}
	}
	if len(device) == 0 {
		return hostOnly
	}
	drafter := r.devices[p.drafter]
	if drafter.lacksSeed(a) && !p.ideal {
		return hostOnly
	}

	device = drafter.proposalsAfter(a, mixed.host)
	for _, d := range device[:min(len(device), maxDrafts-mixed.host)] {
		if drafter.passes(mixed.host, mixed.device+1) > p.passes || !mixed.extend(d, p.threshold) {
			break
		}
		mixed.device++
	}
	if mixed.device > 0 && mixed.profit(p.threshold) > hostOnly.profit(p.threshold) {
		return mixed
	}
	return hostOnly
}

// eachChain visits the sequences to which a policy gives drafts, in order, until the rows run out.
func (r *round) eachChain(p policy, visit func(a *Ask, c chain)) {
	spareRows, specRows := r.spareRows, r.specRows
	for i := range r.asks {
		a := &r.asks[i]
		ownRow := 1 // the sequence's own decode row counts against specRows
		if a.HasSpecRow {
			ownRow = 0
		}
		rowsLeft := min(spareRows, specRows-ownRow)
		if rowsLeft <= 0 {
			return
		}
		if c := r.chainFor(a, p, min(a.MaxDrafts, rowsLeft)); c.len() > 0 {
			visit(a, c)
			spareRows -= c.len()
			specRows -= c.len() + ownRow
		}
	}
}

// estimate returns the expected number of tokens from a step under a policy, and the step's cost.
func (r *round) estimate(p policy) (tokens, cost float64) {
	tokens = float64(len(r.asks))
	rows := len(r.asks)
	var seqsWithDrafts, seqsWithDeviceDrafts, passes int
	r.eachChain(p, func(_ *Ask, c chain) {
		tokens += float64(c.meanAccepted)
		rows += c.len()
		seqsWithDrafts++
		if c.device > 0 {
			seqsWithDeviceDrafts++
			passes = max(passes, r.devices[p.drafter].passes(c.host, c.device))
		}
	})
	// Noisy timings could make more rows look cheaper than a plain step, so the plain step is a lower bound.
	cost = max(r.costs.targetPass(r.load, rows), r.costs.targetPass(r.load, len(r.asks)))
	cost += r.costs.stateReplay(seqsWithDrafts)
	if passes > 0 {
		passes = r.devices[p.drafter].forwardPasses(passes)
		cost += float64(passes) * r.costs.drafterPass(p.drafter, r.load, seqsWithDeviceDrafts)
	}
	return tokens, cost
}

// takesHostDrafts reports whether a policy gives any sequence a host draft.
func (r *round) takesHostDrafts(p policy) (found bool) {
	r.eachChain(p, func(_ *Ask, c chain) { found = found || c.host > 0 })
	return found
}

// apply sets the asks' drafts to those that a policy gives.
func (r *round) apply(p policy) {
	r.hostDrafts = r.hostDrafts[:0]
	rowsLeft := min(r.spareRows, r.specRows)
	seqsWithDrafts := 0
	r.eachChain(p, func(a *Ask, c chain) {
		first := len(r.hostDrafts)
		for _, draft := range a.hostProposals[:c.host] {
			r.hostDrafts = append(r.hostDrafts, draft.Token)
		}
		a.HostDrafts = r.hostDrafts[first:]
		a.DeviceDrafts = c.device
		rowsLeft -= c.len() + 1
		seqsWithDrafts++
	})
	if !p.budgeted {
		return
	}

	// With a budget the device stops by itself when drafts no longer pay, so the remaining rows are shared out too.
	for i := range r.asks {
		if a := &r.asks[i]; a.DeviceDrafts > 0 {
			extra := max(0, rowsLeft/seqsWithDrafts)
			proposals := r.devices[p.drafter].proposalsAfter(a, len(a.HostDrafts))
			a.DeviceDrafts = min(a.DeviceDrafts+extra, len(proposals), a.MaxDrafts-len(a.HostDrafts))
		}
	}
}

// draftBudget returns the budget for a policy that has been applied, or nil if no sequence has device drafts. A budget
// gives costs in tokens, so they are converted at the policy's expected throughput.
func (r *round) draftBudget(p policy) *graph.DraftBudget {
	rows := len(r.asks)
	draftingSeqs := 0
	for i := range r.asks {
		rows += len(r.asks[i].HostDrafts)
		if r.asks[i].DeviceDrafts > 0 {
			draftingSeqs++
		}
	}
	if draftingSeqs == 0 {
		return nil
	}

	b := &r.budget
	drafter := r.devices[p.drafter]
	for bucket, rate := range drafter.byMargin {
		b.AcceptRate[bucket] = rate.mean
	}
	b.MeanAcceptRate = drafter.byDepth[0].mean
	b.PassCost = float32(p.throughput * r.costs.drafterPass(p.drafter, r.load, draftingSeqs))
	for depth := range drafter.maxDepth(0) {
		before := rows + depth*draftingSeqs
		increase := r.costs.targetPass(r.load, before+draftingSeqs) - r.costs.targetPass(r.load, before)
		b.RowCost[depth] = float32(p.throughput * max(0, increase) / float64(draftingSeqs))
	}
	return b
}
