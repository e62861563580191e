package sample

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
)

func occurrences(tokens []int32, token int32) (n int) {
	for _, t := range tokens {
		if t == token {
			n++
		}
	}
	return n
}

// naiveFilter returns the adjusted logits and the tokens that may be sampled, likeliest first. It uses a full sort and
// no shortcuts.
func naiveFilter(logits []float32, p *Params, at Context) (x []float32, order []int32) {
	x = slices.Clone(logits)
	for _, b := range p.Bias {
		x[b.Token] += b.Value
	}
	reply := at.Tokens[at.Prompt:]
	for token := range int32(len(x)) {
		if p.RepetitionPenalty != 0 && slices.Contains(at.Tokens, token) {
			x[token] = min(x[token]/p.RepetitionPenalty, x[token]*p.RepetitionPenalty)
		}
		if n := occurrences(reply, token); n > 0 {
			x[token] -= p.FrequencyPenalty*float32(n) + p.PresencePenalty
		}
		banned := len(reply) < p.MinTokens && slices.Contains(p.StopTokens, token)
		if !banned && (at.Mask == nil || at.Mask[token/32]&(1<<(token%32)) != 0) {
			order = append(order, token)
		}
	}
	slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(x[b], x[a]) })
	if len(order) == 0 || p.Temperature == 0 {
		return x, order
	}
	best := order[0]

	score := func(t int32) float64 { return float64(x[t]-x[best]) / float64(p.Temperature) }
	order = slices.DeleteFunc(order, func(t int32) bool { return math.Exp(score(t)) < float64(p.MinP) })
	if p.TopK > 0 {
		order = order[:min(p.TopK, len(order))]
	}
	var total, sum float64
	for _, t := range order {
		total += math.Exp(score(t))
	}
	for i, t := range order {
		sum += math.Exp(score(t))
		if p.TopP > 0 && p.TopP < 1 && sum >= float64(p.TopP)*total {
			order = order[:i+1]
			break
		}
	}
	return x, order
}

// naiveChoose is the definition of Choose.
func naiveChoose(logits []float32, p *Params, at Context) int32 {
	x, order := naiveFilter(logits, p, at)
	if len(order) == 0 {
		return None
	}
	if p.Temperature == 0 {
		return order[0]
	}
	score := func(t int32) float64 { return float64(x[t]-x[order[0]]) / float64(p.Temperature) }
	noise := newNoise(p.Seed, p.Choice, len(at.Tokens))
	noisy := func(t int32) float64 {
		return score(t) - math.Log(-math.Log(float64(noise.bits(uint64(t)))/0x1p64))
	}
	return slices.MaxFunc(order, func(a, b int32) int { return cmp.Compare(noisy(a), noisy(b)) })
}

// naiveProcess is the definition of Process.
func naiveProcess(logits []float32, p *Params, at Context) []float32 {
	x, order := naiveFilter(logits, p, at)
	processed := slices.Repeat([]float32{arith.NegInf}, len(x))
	for _, token := range order {
		processed[token] = x[token] / cmp.Or(p.Temperature, 1)
	}
	return processed
}

func TestChooseAndProcessEqualTheirDefinitions(t *testing.T) {
	const vocab = 150
	rng := rand.New(rand.NewPCG(1, 1))
	s := New(vocab, arith.Vector{})
	oneOf := func(values ...float32) float32 { return values[rng.IntN(len(values))] }
	randomTokens := func(n int) (ids []int32) {
		for range n {
			ids = append(ids, rng.Int32N(vocab))
		}
		return ids
	}
	for range 5000 {
		logits := make([]float32, vocab)
		for i := range logits {
			logits[i] = float32(math.Round(rng.NormFloat64()*8)) / 4 // coarse, so that ties are common
		}
		p := Params{
			Temperature:       oneOf(0, 0.3, 1, 1, 2, 0.125),
			TopK:              int(oneOf(0, 0, 1, 7, 100, 1000)),
			TopP:              oneOf(0, 0.013, 0.517, 0.913, 1),
			MinP:              oneOf(0, 0, 0.05, 1),
			RepetitionPenalty: oneOf(0, 1, 1.5),
			FrequencyPenalty:  oneOf(0, 0.5, -1),
			PresencePenalty:   oneOf(0, 0.25),
			StopTokens:        randomTokens(30),
			MinTokens:         rng.IntN(60),
			Seed:              rng.Uint64(),
			Choice:            rng.Uint32N(3),
			Bias:              []Bias{{rng.Int32N(vocab), 5}}[:rng.IntN(2)],
		}
		at := Context{Tokens: randomTokens(80), Prompt: rng.IntN(81)}
		if rng.IntN(4) == 0 {
			at.Mask = NewMask(vocab, randomTokens(rng.IntN(20)))
		}
		before := slices.Clone(logits)
		got := s.Choose(logits, &p, at)
		if !slices.Equal(before, logits) {
			t.Fatalf("Choose modified the logits, with %+v", p)
		}
		if want := naiveChoose(logits, &p, at); got != want {
			t.Fatalf("chose %d, want %d, with %+v", got, want, p)
		}
		if got == None {
			continue
		}
		near := func(a, b float32) bool { return a == b || math.Abs(float64(a-b)) < 1e-4 }
		if got, want := s.Process(logits, &p, at), naiveProcess(logits, &p, at); !slices.EqualFunc(got, want, near) {
			t.Fatalf("with %+v, the processed logits are\n%v, want\n%v", p, got, want)
		}
	}
}

// Varying any one of the seed, the choice and the position must give independent draws from the softmax.
func TestDrawsFollowTheDistribution(t *testing.T) {
	const draws = 40_000
	probabilities := []float64{0.5, 0.25, 0.125, 0.0625, 0.05, 0.0115, 0.001}
	history := make([]int32, draws)
	logits := make([]float32, len(probabilities))
	for i, p := range probabilities {
		logits[i] = float32(0.7 * math.Log(p))
	}
	s := New(len(logits), arith.Vector{})
	for name, vary := range map[string]func(i int, p *Params, at *Context){
		"seed":     func(i int, p *Params, _ *Context) { p.Seed = uint64(i) },
		"choice":   func(i int, p *Params, _ *Context) { p.Choice = uint32(i) },
		"position": func(i int, _ *Params, at *Context) { at.Tokens = history[:i] },
	} {
		counts := make([]float64, len(logits))
		for i := range draws {
			p := Params{Temperature: 0.7}
			var at Context
			vary(i, &p, &at)
			counts[s.Choose(logits, &p, at)]++
		}
		var chiSquared float64
		for i, p := range probabilities {
			deviation := counts[i] - p*draws
			chiSquared += deviation * deviation / (p * draws)
		}
		if chiSquared > 22.5 { // exceeded by chance once in a thousand, at six degrees of freedom
			t.Errorf("varying the %s gave counts %v", name, counts)
		}
	}
}

func TestNoiseStaysWithinItsBounds(t *testing.T) {
	least := gumbel(0)
	common := gumbel(RareBits)
	most := gumbel(math.MaxUint64)
	if common > CommonNoise || least-most <= MinWinningScore {
		t.Errorf("noise runs from %v to %v, and commonly to %v", least, most, common)
	}
}

func TestExtremeLogitsAndParameters(t *testing.T) {
	nan := float32(math.NaN())
	s := New(4, arith.Vector{})
	at := Context{Tokens: []int32{1, 2}}
	for _, c := range []struct {
		logits []float32
		p      Params
		want   int32
	}{
		{[]float32{1, 3, 2, 0}, Params{Temperature: math.SmallestNonzeroFloat32, TopP: 0.5}, 1},
		{[]float32{1, 3, 2, 0}, Params{Temperature: math.MaxFloat32, TopP: math.SmallestNonzeroFloat32}, 1},
		{[]float32{1, 3, -2, 0}, Params{Temperature: 1, RepetitionPenalty: math.SmallestNonzeroFloat32}, 1},
		{[]float32{nan, arith.NegInf, 2, nan}, Params{Temperature: 1, TopK: 3, TopP: 0.9}, 2},
		{[]float32{nan, nan, nan, nan}, Params{}, None},
		{[]float32{1, -arith.NegInf, 2, 0}, Params{Temperature: 1}, None},
	} {
		if got := s.Choose(c.logits, &c.p, at); got != c.want {
			t.Errorf("%v with %+v gave %d, want %d", c.logits, c.p, got, c.want)
		}
	}
}

func TestScoreGivesLogprobsBestFirst(t *testing.T) {
	logits := []float32{9, float32(9 + math.Ln2), arith.NegInf, 9}
	top := make([]Scored, 4)
	got := New(4, arith.Vector{}).Score(logits, 0, 3, nil, top)
	want := []Scored{{1, -math.Ln2}, {0, -2 * math.Ln2}, {3, -2 * math.Ln2}, {None, 0}}
	near := func(a, b Scored) bool { return a.Token == b.Token && math.Abs(float64(a.Logprob-b.Logprob)) < 1e-6 }
	if !slices.EqualFunc(top, want, near) || got != top[2].Logprob {
		t.Errorf("got %v and %v, want %v", got, top, want)
	}
}

// A draft must nearly always be the token that Choose gives. Lowering its logit by just under its margin must keep it
// the winner, and by just over must not.
func TestDraftAgreesWithChooseAndGivesItsMargin(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	s := New(300, arith.Vector{})
	agreed := 0
	for trial := range 1000 {
		logits := make([]float32, 300)
		for i := range logits {
			logits[i] = float32(3 * rng.NormFloat64())
		}
		p := &Params{Temperature: float32(trial%3) / 2, TopK: trial % 2 * 20, Seed: uint64(trial)}
		token, margin := s.Draft(logits, p, Context{})
		if token == s.Choose(logits, p, Context{}) {
			agreed++
		}
		if p.TopK > 0 || margin < 0.01 || margin > 2 {
			continue
		}
		for _, share := range []float32{0.99, 1.01} {
			lowered := slices.Clone(logits)
			lowered[token] -= share * margin
			if got, _ := s.Draft(lowered, p, Context{}); (got == token) != (share < 1) {
				t.Errorf("trial %d: lowering token %d by %v times its margin of %v gave token %d",
					trial, token, share, margin, got)
			}
		}
	}
	if agreed < 995 {
		t.Errorf("only %d drafts of 1000 agreed with Choose", agreed)
	}
}
