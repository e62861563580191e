package sched

import (
	"fmt"
	"slices"
	"strings"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/spec"
)

// Config describes the device and the policy. Times are in seconds.
type Config struct {
	Limits backend.Limits
	// StatePages is how many pages a sequence's recurrent state takes.
	StatePages int
	// Groups describes the page tables of sliding-window layers, and WindowShare is their share of attention's work.
	Groups      graph.CacheGroups
	WindowShare float64
	// PrefixCaching keeps computed prefixes for later sequences.
	PrefixCaching bool
	// Without turns mechanisms off, to measure what each one gains.
	Without Mechanisms
	// StepLatencyGoal is how long a step should take while any sequence is decoding. If it is zero, the goal follows
	// the device's speed.
	StepLatencyGoal float64
	// WeightReadSeconds is about how long it takes to read every weight once, or zero if that is unknown. For an MoE
	// model it is longer than the lightest step: a decode reads few experts, but a prefill chunk reads them all.
	WeightReadSeconds float64
	// AttentionBreakEven is the context length at which a row's attention takes as much arithmetic as the rest of the
	// row. If it is zero, attention is taken to be free.
	AttentionBreakEven float64
	// PageCopySeconds is how long it takes to copy a page between the host and the device.
	PageCopySeconds float64
	// DefersMasks leaves a grammar's masks out of the batches, for the back end to ask for while it computes them.
	DefersMasks bool
	// Disk, if set, is the tier behind the host pages.
	Disk kvcache.Disk
	// Watcher, if set, is told which pages are in the prefix cache.
	Watcher kvcache.Watcher
	// Chooser, if set, turns on speculative decoding. Every sequence must then have its Speculation set.
	Chooser *spec.Chooser
}

// Mechanisms is a set of the scheduler's policies. Each can be turned off with --without.
type Mechanisms uint8

// The mechanisms, in the order of MechanismNames.
const (
	// TokenReuse matches prefixes to the token, not to the page.
	TokenReuse Mechanisms = 1 << iota
	// Seniority orders the queue by when each conversation began, not by when its latest turn arrived.
	Seniority
	// Holding pins a conversation's context between its turns.
	Holding
	// Worth evicts the pages that are expected to save the least recomputation, not the oldest.
	Worth
	// Growth admits a sequence only if the running replies can still reach their expected lengths.
	Growth
	// ShortFirst prefills short prompts before long ones, and lets them pass a sequence that does not fit.
	ShortFirst
	// Pacing sizes prefill chunks by the measured time of steps.
	Pacing
	// Rotation suspends Seniority while offloading makes it cheap for conversations to take turns.
	Rotation

	// Baseline is every mechanism. Turning it off leaves a policy modelled on vLLM's documented default: first come
	// first served, reuse of whole pages, LRU eviction, full steps, and preemption by recomputation.
	Baseline Mechanisms = 1<<iota - 1
)

// MechanismNames is how flags and reports spell the mechanisms.
var MechanismNames = []string{
	"token-reuse", "seniority", "holding", "worth", "growth", "short-first", "pacing", "rotation",
}

// UnmarshalText reads a comma-separated list of names, or "all".
func (m *Mechanisms) UnmarshalText(text []byte) error {
	for name := range strings.SplitSeq(string(text), ",") {
		switch i := slices.Index(MechanismNames, name); {
		case i >= 0:
			*m |= 1 << i
		case name == "all":
			*m = Baseline
		default:
			return fmt.Errorf("there is no mechanism %q; choose all, or from %s", name,
				strings.Join(MechanismNames, ", "))
		}
	}
	return nil
}

func (s *Scheduler) uses(m Mechanisms) bool { return s.config.Without&m == 0 }

// recurrent reports whether the model has recurrent state, as a hybrid model's linear-attention layers do.
func (s *Scheduler) recurrent() bool { return s.config.StatePages > 0 }
