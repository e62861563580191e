package main

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

func TestATrainedBlockDrafterIsMostlyRight(t *testing.T) {
	dir := tinyModel(t, "trained")
	drafter := filepath.Join("..", "..", "internal", "model", "testdata", "block", "trained")
	askProse := func(p *process) (replies []string) {
		for _, prompt := range []string{"Subject to the terms and conditions of this",
			"You may add Your own copyright statement", "Unless required by applicable law"} {
			_, reply := p.complete(t, object{"prompt": prompt, "max_tokens": 60, "temperature": 0, "logprobs": 2})
			replies = append(replies, reply.Get("choices").Raw)
		}
		return replies
	}
	askJSON := func(p *process) string {
		_, reply := p.complete(t, object{"prompt": "Subject to the terms", "max_tokens": 50, "n": 2, "seed": 1,
			"logprobs": 1, "stop_token_ids": []int{2}, "structured_outputs": object{"json": citySchema}})
		return reply.Get("choices").Raw
	}
	// The depth is more than the block's seven drafts.
	fixed := fmt.Sprintf(`{"method": "dflash", "model": %q, "num_speculative_tokens": 15}`, drafter)
	for name, c := range map[string]struct {
		flags            []string
		config, drafters string
	}{
		"cpu":          {nil, fixed, `drafts="dflash \(`},
		"two ranks":    {[]string{"-tp", "2"}, fixed, `drafts="dflash \(`},
		"cuda":         {smallSteps, fixed, `drafts="dflash \(`},
		"chosen depth": {nil, fmt.Sprintf(`{"model": %q}`, drafter), `drafts="dflash, mtp .* and suffix"`},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "cuda" {
				if !testenv.Long() {
					t.Skip("only the long tests serve this drafter on the emulator")
				}
				cudatest.Emulate(t)
			}
			p := serve(t, dir, slices.Concat(c.flags, []string{speculative, c.config})...)
			plain := serve(t, dir, slices.Concat(c.flags, []string{speculative, noDrafts})...)
			if !regexp.MustCompile(c.drafters).MatchString(p.log) {
				t.Errorf("the log lacks %s", c.drafters)
			}
			if got, want := askProse(p), askProse(plain); !slices.Equal(got, want) {
				t.Errorf("got  %s\nwant %s", got, want)
			}
			if c.config == fixed {
				drafted, accepted, steps := p.draftCounters(t)
				t.Logf("%v of %v drafts were accepted: %.2f tokens a step", accepted, drafted, 1+accepted/steps)
				if !(accepted > 2*steps && drafted > 6*steps && drafted <= 7*steps) {
					t.Error("the counts are not those of a trained block of eight")
				}
			}
			if got, want := askJSON(p), askJSON(plain); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		})
	}
}
