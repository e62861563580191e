package spec

import "lathe/internal/graph"

// deviceDrafter is the host's view of one of the program's drafters. It tracks the acceptance rates of its drafts.
type deviceDrafter struct {
	*graph.Drafter
	index           int // in Program.Drafters
	hasReducedVocab bool
	autoDepth       int // the most drafts that a sequence gets, unless the depth is fixed
	// byDepth is indexed by the number of device drafts before a draft, or by its position in a block. byMargin is
	// indexed by graph.MarginBucket.
	byDepth  [graph.MaxDrafts]acceptRate
	byMargin [graph.MarginBuckets]acceptRate
}

const (
	// depthMemory and marginMemory are how many drafts the two kinds of acceptance rate average over.
	depthMemory  = 512
	marginMemory = 256
	// depthPriorTrials is the number of drafts that the initial rate of each depth counts as.
	depthPriorTrials = 8
)

func newDeviceDrafter(drafter *graph.Drafter, index int) *deviceDrafter {
	d := &deviceDrafter{Drafter: drafter, index: index, autoDepth: maxAutoDepth,
		hasReducedVocab: drafter.HasReducedVocab()}
	for depth := range d.byDepth {
		d.byDepth[depth] = acceptRate{mean: initialAcceptRate(drafter.Kind), trials: depthPriorTrials}
	}
	for bucket := range d.byMargin {
		d.byMargin[bucket] = acceptRate{mean: min(0.4+0.08*float32(bucket), 0.98), trials: 4}
	}
	return d
}

// initialAcceptRate is the rate that a drafter is given until it has been tried. The drafter that is not chosen runs
// seldom, so a wrong start would take hundreds of steps to correct.
func initialAcceptRate(kind graph.DrafterKind) float32 {
	switch kind {
	case graph.SelfDrafter:
		return 0.9
	case graph.DraftModel:
		return 0.7
	default:
		return 0.8
	}
}

// needsSeed reports whether the drafter can draft for a sequence only if its previous step seeded it.
func (d *deviceDrafter) needsSeed() bool { return d.Kind == graph.MTPHead }

// lacksSeed reports whether the drafter needs a seed that a sequence does not have.
func (d *deviceDrafter) lacksSeed(a *Ask) bool {
	return d.needsSeed() && a.Seed != Seed{Made: true, Drafter: d.index}
}

// passes returns how many passes the drafter takes to add some drafts to some host drafts. An MTP head spends a pass
// on each host draft before it can continue from there. For a block drafter it counts the drafts instead, and
// forwardPasses corrects that.
func (d *deviceDrafter) passes(hostDrafts, deviceDrafts int) int {
	return d.Lead()*hostDrafts + deviceDrafts
}

// forwardPasses returns how often the drafter really runs, given the most passes that any sequence takes.
func (d *deviceDrafter) forwardPasses(passes int) int {
	if d.Kind == graph.BlockDrafter {
		return min(passes, 1)
	}
	return passes
}

// maxDepth returns the most drafts that a sequence gets from the drafter. fixedDepth is Config.Depth.
func (d *deviceDrafter) maxDepth(fixedDepth int) int {
	if d.Kind == graph.BlockDrafter {
		return d.Block.Drafts()
	}
	return max(fixedDepth, d.autoDepth)
}

// firstDepth returns the index in byDepth of the draft that follows some host drafts. Those take up a block's first
// positions.
func (d *deviceDrafter) firstDepth(hostDrafts int) int {
	if d.Kind == graph.BlockDrafter {
		return hostDrafts
	}
	return 0
}

// proposalsAfter returns those of an ask's device proposals that can follow some host drafts.
func (d *deviceDrafter) proposalsAfter(a *Ask, hostDrafts int) []Draft {
	proposals := a.deviceProposals[d.index]
	return proposals[min(d.firstDepth(hostDrafts), len(proposals)):]
}

// Propose implements Drafter. The drafts have acceptance rates but no tokens.
func (d *deviceDrafter) Propose(to []Draft, s *Sequence, n int) []Draft {
	for depth := range n {
		to = append(to, Draft{AcceptRate: s.deviceRecords[d.index].adjust(d.byDepth[depth].mean)})
	}
	return to
}

// Learn implements Drafter.
func (d *deviceDrafter) Learn(s *Sequence, seq *graph.Seq, result *graph.SeqResult) {
	// A draft can be judged only if the target model's token at its position is known. That holds for the accepted
	// drafts and the first rejected draft.
	newTokens := s.Tokens[len(s.Tokens)-len(result.Accepted):]
	judged := min(len(result.DeviceDrafts), len(newTokens)-len(seq.HostDrafts))
	for i := range judged {
		draft := result.DeviceDrafts[i]
		accepted := draft.Token == newTokens[len(seq.HostDrafts)+i]
		depth := d.firstDepth(len(seq.HostDrafts)) + i
		s.deviceRecords[d.index].observe(d.byDepth[depth].mean, accepted)
		d.byMargin[graph.MarginBucket(draft.Margin)].observe(accepted, marginMemory)
		d.byDepth[depth].observe(accepted, depthMemory)
		// The following depths copy this rate until they have been tried themselves.
		for deeper := depth + 1; deeper < len(d.byDepth) && d.byDepth[deeper].trials <= depthPriorTrials; deeper++ {
			d.byDepth[deeper].mean = d.byDepth[depth].mean
		}
	}
}
