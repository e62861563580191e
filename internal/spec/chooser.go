package spec

import (
	"math"
	"slices"

	"lathe/internal/graph"
)

// Config says which drafters there are, and how to use them.
type Config struct {
	// Program is the target model. Its Drafters make the device drafts.
	Program *graph.Program
	// Suffix turns on suffix decoding.
	Suffix bool
	// HostDrafter, if set, makes the host drafts in place of suffix decoding.
	HostDrafter Drafter
	// Depth is num_speculative_tokens: the number of drafts to take whatever they cost. Zero lets each step choose.
	Depth int
	// FlopsPerByte is about how many flops the device does in the time that it takes to read a byte.
	FlopsPerByte float64
	// UsesDraftBudget says that the executor is a backend.DraftBudgeter, which can stop drafting early.
	UsesDraftBudget bool
}

// A Seed says whether a step had an MTP head make a sequence's first draft of the next step, and which head. No other
// head can draft in that next step.
type Seed struct {
	Made    bool
	Drafter int
}

// Ask is one decoding sequence's request for drafts in the step being planned.
type Ask struct {
	*Sequence
	// MaxDrafts is the most drafts that the sequence can take.
	MaxDrafts int
	// InFlight says that a step in flight will add to Tokens. Proposals from the text would then be out of date.
	InFlight bool
	// Seed is that of the sequence's previous step.
	Seed Seed
	// HasSpecRow says that the sequence's decode row is speculative even without drafts, and has been counted already.
	HasSpecRow bool
	// Forced is a tokenization of the text that a grammar forces next. The model may spell that text with other tokens.
	Forced []int32

	// HostDrafts and DeviceDrafts are set by Choose, for the fields of graph.Seq with the same names.
	HostDrafts   []int32
	DeviceDrafts int

	hostProposals   []Draft
	deviceProposals [graph.MaxDrafters][]Draft
}

// Chooser decides each step's drafts. For each step the scheduler calls BeginStep and then, if that returns true,
// Choose. It reports the outcome through Learn, Observe and Finish.
type Chooser struct {
	Counts
	// DrafterLoading says that the self-drafter is not ready, so it is not chosen.
	DrafterLoading bool

	config  Config
	host    Drafter        // nil if there is no host drafter
	suffix  *suffixDrafter // the same as host, or nil
	devices []*deviceDrafter
	vocab   *vocabTrimmer // nil if the program has no drafter
	costs   costModel

	// wantsMTPSeed says that the next step should seed the MTP head whose index is head.
	wantsMTPSeed   bool
	head           int
	waitsForTokens bool
	hasPrefill     bool // the step being planned also has prefills
	// probeCredit is the time saved up for a probe, as a fraction of a step.
	probeCredit float64
	// probes counts the probes, at which the drafters take turns.
	probes int
	// rounds counts the steps whose drafts were chosen by cost.
	rounds int
	// nextTrial is the round from which the drafter that is not the best gets a step.
	nextTrial int

	// These buffers are reused by each call of Choose.
	proposals  []Draft
	hostDrafts []int32
	budget     graph.DraftBudget
}

const (
	// maxAutoDepth is the most device drafts that a sequence gets, unless Config.Depth asks for more or the
	// drafter has a larger block.
	maxAutoDepth = 8
	// maxBudgetedDepth takes its place for an executor that stops drafting by itself. The CPU verifies 12 rows in one
	// tile, in about the time of one row.
	maxBudgetedDepth = 11
	// forcedAcceptRate is below 1 because the model may spell forced text with other tokens.
	forcedAcceptRate = 0.9
)

// NewChooser returns a chooser that starts from default acceptance rates and a roofline estimate of costs.
func NewChooser(config Config) *Chooser {
	c := &Chooser{
		config:       config,
		host:         config.HostDrafter,
		wantsMTPSeed: true,
		head:         graph.FindDrafter(config.Program.Drafters, graph.MTPHead),
		costs:        costModel{target: config.Program.Work(), flopsPerByte: config.FlopsPerByte},
	}
	if config.Suffix && config.HostDrafter == nil {
		c.suffix = newSuffixDrafter()
		c.host = c.suffix
	}
	for i, drafter := range config.Program.Drafters {
		device := newDeviceDrafter(drafter, i)
		if config.UsesDraftBudget {
			device.autoDepth = maxBudgetedDepth
		}
		c.devices = append(c.devices, device)
		c.costs.drafters[i] = config.Program.PassWork(graph.DraftPass(i))
		c.costs.blockRows[i] = drafter.Block.Rows
	}
	if config.UsesDraftBudget && config.Program.HasDrafter(graph.DraftModel) {
		c.costs.expectCascade(graph.FindDrafter(config.Program.Drafters, graph.SelfDrafter))
	}
	if len(c.devices) > 0 {
		c.vocab = newVocabTrimmer(config.Program.Vocab())
	}
	return c
}

// canUse reports whether the step being planned may use a drafter. A step that has prefills is compute-bound, and a
// self-drafter has as many flops as the target model.
func (c *Chooser) canUse(d *deviceDrafter) bool {
	return d.Kind != graph.SelfDrafter || !c.DrafterLoading && (!c.hasPrefill || c.config.Depth > 0)
}

// BlockRows returns the rows of a drafter's block, or zero if it is not a block drafter.
func (c *Chooser) BlockRows(drafter int) int { return c.costs.blockRows[drafter] }

// SetSeed sets a new batch's SeedMTP and SeedDrafter, so that the step after it can have an MTP head's drafts.
func (c *Chooser) SetSeed(b *graph.Batch) {
	b.SeedMTP = c.wantsMTPSeed && c.head >= 0
	b.SeedDrafter = max(c.head, 0)
}

// wantSeedFor makes the next step seed a drafter, if that drafter needs it, and otherwise none.
func (c *Chooser) wantSeedFor(d *deviceDrafter) {
	c.wantsMTPSeed = d.needsSeed()
	if d.needsSeed() {
		c.head = d.index
	}
}

// gainsBySkipping reports whether a step runs an LM head that would be faster with a SkipVocab.
func (c *Chooser) gainsBySkipping(b *graph.Batch, p policy) bool {
	drafts := p.passes > 0 && len(c.devices) > 0 && !c.devices[p.drafter].hasReducedVocab
	return drafts || b.SeedMTP && !c.devices[b.SeedDrafter].hasReducedVocab
}

// WaitsForTokens reports whether the next step should be planned only after all steps in flight have finished. Host
// drafts need each sequence's latest token, so they are not possible while steps overlap.
func (c *Chooser) WaitsForTokens() bool { return c.waitsForTokens }

// BeginStep reports whether a step with these decodes and spare rows can have any drafts. A step that has prefills is
// compute-bound, so it gets drafts only from the host, from a drafter that is cheap enough to pay, or with a fixed
// depth.
func (c *Chooser) BeginStep(decodes, spareRows int, hasPrefill bool) bool {
	c.waitsForTokens = false
	c.hasPrefill = hasPrefill
	if decodes == 0 {
		return false
	}
	if spareRows <= 0 {
		c.wantsMTPSeed = false
		return false
	}
	return !hasPrefill || c.config.Depth > 0 || c.host != nil || slices.ContainsFunc(c.devices, c.canUse)
}

// Choose sets each ask's drafts and the batch's Drafter and SkipVocab, and returns the budget to submit the batch with,
// or nil. The drafts and the budget are valid until the next call.
//
// The drafts number at most spareRows. The sequences that get drafts have at most specRows rows in all, counting each
// one's own decode row unless it HasSpecRow.
func (c *Chooser) Choose(b *graph.Batch, asks []Ask, spareRows, specRows int) *graph.DraftBudget {
	c.collectProposals(asks)
	r := round{Chooser: c, batch: b, asks: asks, spareRows: spareRows, specRows: specRows, load: loadOf(asks)}
	var chosen policy
	if c.config.Depth > 0 {
		chosen = r.fixedDepthPolicy()
	} else {
		chosen = r.adaptivePolicy()
	}
	r.apply(chosen)

	b.Drafter = chosen.drafter
	b.SkipVocab = 0
	if c.gainsBySkipping(b, chosen) {
		// The sequences share one matmul, so it skips only the bands that are rare for all of them.
		b.SkipVocab = math.MaxUint64
		for i := range asks {
			b.SkipVocab &= c.vocab.rareBands(asks[i].Sequence)
		}
	}
	if chosen.budgeted {
		return r.draftBudget(chosen)
	}
	return nil
}

func loadOf(asks []Ask) load {
	l := load{seqs: len(asks)}
	for i := range asks {
		l.meanContext += float64(len(asks[i].Tokens)) / float64(len(asks))
	}
	return l
}

// collectProposals fills in each ask's proposals, and lowers its MaxDrafts to the chooser's own limits.
func (c *Chooser) collectProposals(asks []Ask) {
	c.proposals = c.proposals[:0]
	for i := range asks {
		a := &asks[i]
		a.MaxDrafts = min(a.MaxDrafts, graph.MaxDrafts)
		if c.config.Depth > 0 {
			a.MaxDrafts = min(a.MaxDrafts, c.config.Depth)
		}

		first := len(c.proposals)
		if c.host != nil && a.MaxDrafts > 0 {
			c.proposals = c.host.Propose(c.proposals, a.Sequence, a.MaxDrafts)
		}
		c.proposeForced(first, a.Forced[:max(0, min(len(a.Forced), a.MaxDrafts))])
		a.hostProposals = c.proposals[first:]

		for _, d := range c.devices {
			first = len(c.proposals)
			if c.canUse(d) && a.MaxDrafts > 0 {
				depth := min(a.MaxDrafts, d.maxDepth(c.config.Depth))
				c.proposals = d.Propose(c.proposals, a.Sequence, depth)
			}
			a.deviceProposals[d.index] = c.proposals[first:]
		}
	}
}

// proposeForced makes c.proposals[first:] start with the forced tokens. The host drafter's proposals are kept up to the
// first one that disagrees with a forced token.
func (c *Chooser) proposeForced(first int, forced []int32) {
	for i, token := range forced {
		at := first + i
		if at == len(c.proposals) || c.proposals[at].Token != token {
			c.proposals = append(c.proposals[:at], Draft{Token: token})
		}
		c.proposals[at].AcceptRate = max(c.proposals[at].AcceptRate, forcedAcceptRate)
	}
}

// Learn updates the acceptance rates and Counts after a step. seq and result are the sequence's part of that step, and
// drafter is its batch's. s.Tokens must already end with all the accepted tokens.
func (c *Chooser) Learn(s *Sequence, drafter int, seq *graph.Seq, result *graph.SeqResult) {
	if c.host != nil {
		c.host.Learn(s, seq, result)
	}
	if len(c.devices) > 0 {
		c.devices[drafter].Learn(s, seq, result)
		c.vocab.learn(s, s.Tokens[len(s.Tokens)-len(result.Accepted):])
	}
	if drafted := len(seq.HostDrafts) + len(result.DeviceDrafts); drafted > 0 {
		c.count(drafted, len(result.Accepted)-1) // the last result is not a draft
	}
}

// Finish makes a finished sequence's reply available to later suffix drafts.
func (c *Chooser) Finish(s *Sequence) {
	if c.suffix != nil {
		c.suffix.remember(s)
	}
}

// Observe updates the cost model with the time of a step that had only decodes. contextTokens is the sum of the
// sequences' lengths.
func (c *Chooser) Observe(b *graph.Batch, result *graph.BatchResult, contextTokens int, seconds float64) {
	l := load{seqs: len(b.Seqs), meanContext: float64(contextTokens) / float64(len(b.Seqs))}
	var rows, draftingSeqs, passes int
	for i := range b.Seqs {
		hostDrafts := len(b.Seqs[i].HostDrafts)
		deviceDrafts := len(result.Seqs[i].DeviceDrafts)
		rows += 1 + hostDrafts + deviceDrafts
		if deviceDrafts > 0 {
			draftingSeqs++
			// An MTP head's first pass ran in the previous step.
			d := c.devices[b.Drafter]
			passes = max(passes, d.forwardPasses(d.passes(hostDrafts, deviceDrafts))-d.Lead())
		}
	}
	drafter := b.Drafter
	twoDraftersRan := false
	if b.SeedMTP {
		drafter = b.SeedDrafter
		twoDraftersRan = passes > 0 && drafter != b.Drafter
		draftingSeqs = l.seqs
		passes++
	}

	targetSeconds := seconds - result.DraftSeconds
	if targetSeconds <= 0 {
		return
	}
	c.costs.observeTarget(l, rows, targetSeconds)
	if passes > 0 && result.DraftSeconds > 0 && !twoDraftersRan {
		c.costs.observeDrafter(drafter, l, rows, draftingSeqs, float64(passes), result.DraftSeconds/targetSeconds)
	}
}
