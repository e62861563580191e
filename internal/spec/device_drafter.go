package spec

import "lathe/internal/graph"

// deviceDrafter is the host's view of one of the program's drafters. It tracks the acceptance rates of its drafts.
type deviceDrafter struct {
	*graph.Drafter
	index           int // in Program.Drafters
	hasReducedVocab bool
	// byDepth is indexed by the number of device drafts before a draft, and byMargin by graph.MarginBucket.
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
	d := &deviceDrafter{Drafter: drafter, index: index, hasReducedVocab: drafter.HasReducedVocab()}
	for depth := range d.byDepth {
		d.byDepth[depth] = acceptRate{mean: 0.8, trials: depthPriorTrials}
	}
	for bucket := range d.byMargin {
		d.byMargin[bucket] = acceptRate{mean: min(0.4+0.08*float32(bucket), 0.98), trials: 4}
	}
	return d
}

// needsSeed reports whether the drafter can draft for a sequence only if its previous step seeded it.
func (d *deviceDrafter) needsSeed() bool { return d.Kind == graph.MTPHead }

// lacksSeed reports whether the drafter needs a seed that a sequence does not have.
func (d *deviceDrafter) lacksSeed(a *Ask) bool {
	return d.needsSeed() && a.Seed != Seed{Made: true, Drafter: d.index}
}

// passes returns how many passes the drafter takes to add some drafts to some host drafts. An MTP head spends a pass
// on each host draft before it can continue from there.
func (d *deviceDrafter) passes(hostDrafts, deviceDrafts int) int {
	return d.Lead()*hostDrafts + deviceDrafts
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
	for depth := range judged {
		draft := result.DeviceDrafts[depth]
		accepted := draft.Token == newTokens[len(seq.HostDrafts)+depth]
		s.deviceRecords[d.index].observe(d.byDepth[depth].mean, accepted)
		d.byMargin[graph.MarginBucket(draft.Margin)].observe(accepted, marginMemory)
		d.byDepth[depth].observe(accepted, depthMemory)
		// The following depths copy this rate until they have been tried themselves.
		for deeper := depth + 1; deeper < len(d.byDepth) && d.byDepth[deeper].trials <= depthPriorTrials; deeper++ {
			d.byDepth[deeper].mean = d.byDepth[depth].mean
		}
	}
}
