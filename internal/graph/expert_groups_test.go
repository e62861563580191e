package graph

import (
	"math"
	"slices"
	"testing"
)

func TestARowSelectsFromItsBestGroupsOnly(t *testing.T) {
	nan := float32(math.NaN())
	for name, c := range map[string]struct{ scores, bias, want []float32 }{
		"the two best scores count": {[]float32{9, 0, 0, 5, 6, -9, 4, 4, 4}, nil, []float32{4, 3}},
		"the bias counts":           {[]float32{9, 0, 0, 5, 6, 0, 4, 4, 4}, []float32{8: 4}, []float32{8, 6}},
		"the lower group wins ties": {[]float32{0, 0, 0, 2, 2, 0, 1, 0, 3}, nil, []float32{3, 4}},
		"NaN is the worst score":    {[]float32{nan, nan, 9, nan, -2, -1, nan, nan, nan}, nil, []float32{5, 4}},
	} {
		experts := make([]float32, 2)
		selectExperts(make([]float32, 2), experts, c.scores, c.bias, ExpertGroups{Count: 3, TopK: 1})
		if !slices.Equal(experts, c.want) {
			t.Errorf("%s: got experts %v, want %v", name, experts, c.want)
		}
	}
}
