// Package parallel implements tensor, expert and decode context parallelism: it shards one program into a program for
// each rank.
//
// A model only marks its row-parallel matmuls. Their inputs are split by columns, and that split is followed backward
// through the program to the column-parallel matmuls that produce those columns. Each operation says for itself how it
// shards; see graph.ShardPlanOp and graph.ShardOp.
//
// Every rank holds the same residual stream, and samples the same tokens from the same logits.
package parallel

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/graph"
)

// Layout says how a model is divided among ranks. It affects the order of sums, and so the bits of the results.
type Layout struct {
	// Ranks is the tensor-parallel size.
	Ranks int
	// WholeExperts asks for expert parallelism, which places each expert on one rank. Experts that cannot be split
	// cleanly are placed whole in any case.
	WholeExperts bool
	// Context is the decode context-parallel size: how many ranks divide the tokens of a latent cache. Zero means
	// all ranks.
	Context int
}

// Counts lists the tensor-parallel sizes that a layout may have. Each divides graph.PageTokens.
var Counts = []int{1, 2, 4, 8}

// Split returns the program of every rank. Their weights read from those of p, which must be bound.
func Split(p *graph.Program, l Layout) ([]*graph.Program, error) {
	ranks := make([]*graph.Program, l.Ranks)
	for r := range ranks {
		program, err := Rank(p, l, r)
		if err != nil {
			return nil, err
		}
		ranks[r] = program
	}
	return ranks, nil
}

// Rank returns the program of one rank. No rank needs more memory than rank 0.
func Rank(p *graph.Program, l Layout, rank int) (*graph.Program, error) {
	if l.Ranks == 1 {
		return p, nil
	}
	if l.Context > 1 && !Latent(p) {
		return nil, errors.New("only the latent cache of MLA can be split by token, and this model has none; " +
			"drop --decode-context-parallel-size")
	}
	l.Context = cmp.Or(l.Context, l.Ranks)
	plan, err := newPlan(p, l)
	if err != nil {
		return nil, fmt.Errorf("%d ranks do not divide this model's %w; --tensor-parallel-size can be %s",
			l.Ranks, err, strings.Join(workingCounts(p, l), " or "))
	}
	return plan.rankProgram(p, rank), nil
}

// workingCounts returns the tensor-parallel sizes that divide a model.
func workingCounts(p *graph.Program, l Layout) (counts []string) {
	for _, n := range Counts {
		if _, err := newPlan(p, Layout{Ranks: n, WholeExperts: l.WholeExperts}); err == nil {
			counts = append(counts, strconv.Itoa(n))
		}
	}
	return counts
}

// Latent reports whether a program has a cache that ranks can split by token: the latent cache of MLA.
func Latent(p *graph.Program) bool {
	return slices.ContainsFunc(p.Ops, func(op graph.Op) bool {
		attention, ok := op.(*graph.Attention)
		return ok && attention.Latent
	})
}
