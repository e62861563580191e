package spec

// A policy is a rule that gives every sequence in a step its drafts. The search for the best drafts is a search over a
// few policies, which is far cheaper than trying each sequence's depths separately.
type policy struct {
	// threshold is what a draft must beat: the chance that it and all the drafts before it are accepted must be higher.
	threshold float32
	// drafter is the index of the device's drafter, and passes is the most forward passes that it may run. A block
	// drafter runs one, and passes is the most drafts that a sequence takes from it.
	drafter, passes int
	// ideal treats each sequence as if it had no step in flight and its MTP head were seeded. The best ideal policy
	// shows whether it would pay to arrange that for the next step.
	ideal bool
	// budgeted sends a graph.DraftBudget with the batch, so that the device decides when to stop drafting.
	budgeted bool
	// throughput is the expected number of tokens for each unit of cost.
	throughput float64
}

// Every proposal passes the threshold takeAll, and no proposal passes takeNone.
const (
	takeAll  = -1
	takeNone = 2
)

// thresholds are the values that the search tries.
var thresholds = [...]float32{0.85, 0.7, 0.55, 0.4, 0.28, 0.18, 0.1}

const (
	// minSpeedup is what drafts must promise over plain decoding, because the estimates are not exact.
	minSpeedup = 1.04
	// probeShare is the fraction of time that is spent on probes while drafts do not pay.
	probeShare = 0.004
	// ditherRounds is how often a step runs one pass more or fewer than is best.
	ditherRounds = 16
	// trialRounds is how often a step uses the drafter that is not the best, whose estimates would otherwise go stale.
	trialRounds = 29
)

func (p policy) takesDrafts() bool { return p.threshold <= 1 }

// fixedDepthPolicy returns the policy for a fixed Config.Depth, which uses the first drafter. It prepares the next step
// to draft too.
func (r *round) fixedDepthPolicy() policy {
	for i := range r.asks {
		if len(r.asks[i].hostProposals) > 0 {
			r.waitsForTokens = true
		}
	}
	if len(r.devices) > 0 {
		r.wantSeedFor(r.devices[0])
	}
	return policy{threshold: takeAll, passes: r.config.Depth}
}

// adaptivePolicy returns the policy with the best expected throughput, or now and then one that improves the estimates.
// It also decides whether the next step should wait for tokens, and whether it should seed the MTP head.
func (r *round) adaptivePolicy() policy {
	r.rounds++
	plain := policy{threshold: takeNone, throughput: float64(len(r.asks)) / r.costs.targetPass(r.load, len(r.asks))}
	ideal := r.search(plain, true)
	best := ideal
	if !r.isIdeal(ideal) {
		best = r.search(plain, false)
	}
	r.waitsForTokens = ideal.takesDrafts() && r.takesHostDrafts(ideal)
	// The MTP head stays seeded during host drafts too, so that it can take over when they run out.
	r.wantsMTPSeed = r.waitsForTokens
	if ideal.passes > 0 {
		r.wantSeedFor(r.devices[ideal.drafter])
	}
	best.budgeted = r.config.UsesDraftBudget && best.passes > 0

	switch {
	case r.hasPrefill:
		// The step is compute-bound, so each draft costs a whole row's flops. The draft must be expected to save at
		// least that much time in later steps that have only decodes.
		best.threshold = max(best.threshold, float32(best.throughput*r.costs.computeBoundRow(r.load)))
		best.budgeted = false
		r.waitsForTokens = false
	case ideal.passes > 0 && len(r.devices) > 1 && r.rounds >= r.nextTrial:
		return r.trial(best, r.devices[1-ideal.drafter])
	case !best.takesDrafts() && len(r.devices) > 0:
		return r.probe(plain)
	case best.passes > 0 && !best.budgeted && r.rounds%ditherRounds == 0:
		// Steps that all have one size would never show what another size costs.
		if r.rounds/ditherRounds%2 == 0 {
			best.passes++
		} else {
			best.passes--
		}
		best.threshold /= 2
	}
	return best
}

// trial returns the best policy for the drafter that is not the best, with at least two drafts. It returns the given
// policy if that drafter cannot run yet.
func (r *round) trial(best policy, other *deviceDrafter) policy {
	if !r.prepare(other) {
		return best
	}
	r.nextTrial = r.rounds + trialRounds
	p := r.searchDrafter(policy{}, other.index, false)
	if p.passes < 2 {
		return policy{threshold: takeAll, drafter: other.index, passes: 2}
	}
	p.budgeted = r.config.UsesDraftBudget
	return p
}

// prepare reports whether a drafter can run in this step. If it lacks only a seed, this step or the next makes one.
func (r *round) prepare(d *deviceDrafter) (ready bool) {
	if !d.lacksSeed(&r.asks[0]) {
		return r.canUse(d)
	}
	if !r.batch.Seeds(d.index) {
		r.wantSeedFor(d)
	}
	return false
}

// isIdeal reports whether every sequence can use all the proposals that a policy takes in this step.
func (r *round) isIdeal(p policy) bool {
	for i := range r.asks {
		a := &r.asks[i]
		if a.InFlight && len(a.hostProposals) > 0 || p.passes > 0 && r.devices[p.drafter].lacksSeed(a) {
			return false
		}
	}
	return true
}

// search returns the policy with the best throughput, or plain if no policy beats it by minSpeedup.
func (r *round) search(plain policy, ideal bool) policy {
	best := plain
	best.throughput *= minSpeedup
	for drafter := range max(1, len(r.devices)) {
		best = r.searchDrafter(best, drafter, ideal)
	}
	return best
}

// searchDrafter returns the best policy for one drafter, unless the given one is better. It tries more passes for as
// long as they help.
func (r *round) searchDrafter(best policy, drafter int, ideal bool) policy {
	maxPasses := 0
	if len(r.devices) > 0 {
		maxPasses = r.devices[drafter].maxDepth(0)
	}
	previousTop := 0. // the best throughput with one pass fewer
	for passes := 0; passes <= maxPasses; passes++ {
		top := 0.
		for _, threshold := range thresholds {
			p := policy{threshold: threshold, drafter: drafter, passes: passes, ideal: ideal}
			tokens, cost := r.estimate(p)
			p.throughput = tokens / cost
			if p.throughput > best.throughput {
				best = p
			}
			top = max(top, p.throughput)
		}
		if passes > 1 && top <= previousTop {
			break
		}
		previousTop = top
	}
	return best
}

// probe is for steps in which no drafts pay. It usually returns plain, but now and then gives every sequence one device
// draft, so that the chooser notices when the acceptance rate recovers. Each step earns probeShare of credit, and a
// probe runs once the credit covers its expected loss. So the closer drafts come to paying, the more often one runs.
func (r *round) probe(plain policy) policy {
	for i := range r.asks {
		r.asks[i].hostProposals = nil
	}
	drafter := r.devices[r.probes%len(r.devices)]
	tokens, cost := r.estimate(policy{threshold: takeAll, drafter: drafter.index, passes: 1, ideal: true})
	if drafter.needsSeed() {
		cost += r.costs.drafterPass(drafter.index, r.load, len(r.asks)) // the probing step seeds the MTP head too
	}
	const minLoss = 4 * probeShare // keeps probes a few steps apart
	loss := max(0, (cost*plain.throughput-tokens)/float64(len(r.asks))) + minLoss
	r.probeCredit = min(r.probeCredit+probeShare, loss)
	if r.probeCredit < loss {
		return plain
	}
	if !r.prepare(drafter) {
		return plain
	}
	r.probeCredit = 0
	r.probes++
	return policy{threshold: takeAll, drafter: drafter.index, passes: 1}
}
