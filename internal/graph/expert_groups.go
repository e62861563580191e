package graph

import (
	"slices"

	"lathe/internal/arith"
)

// MaxExpertGroups is the most groups that a router may have. A GPU gives each group at least one lane of a warp.
const MaxExpertGroups = 32

// ExpertGroups describes grouped top-k routing, as in DeepSeek-V3. The experts form Count equal groups of neighbours,
// and a row selects its experts from the TopK best groups only. A group's score is the sum of its two largest biased
// scores, in which NaN counts as -Inf. The lower group number wins a tie.
type ExpertGroups struct{ Count, TopK int }

// fit reports whether the groups divide the experts, and leave a row topK of them to select.
func (g ExpertGroups) fit(experts, topK int) bool {
	if g == (ExpertGroups{}) {
		return true
	}
	if g.TopK < 1 || g.TopK > g.Count || g.Count > MaxExpertGroups || experts%g.Count != 0 {
		return false
	}
	size := experts / g.Count
	return size >= 2 && topK <= g.TopK*size
}

// best returns a bit for each group that a row may select from, and the number of experts in a group.
func (g ExpertGroups) best(scores, bias []float32) (open uint32, size int) {
	if g.Count == 0 {
		return 1, len(scores)
	}
	size = len(scores) / g.Count
	var keys [MaxExpertGroups]uint64
	for group := range g.Count {
		first, second := arith.NegInf, arith.NegInf
		for expert := group * size; expert < (group+1)*size; expert++ {
			if score := biasedScore(scores, bias, expert); score > second {
				second = min(first, score)
				first = max(first, score)
			}
		}
		keys[group] = sortKey(first+second, group)
	}
	slices.Sort(keys[:g.Count])
	for _, key := range keys[:g.TopK] {
		open |= 1 << uint32(key)
	}
	return open, size
}
