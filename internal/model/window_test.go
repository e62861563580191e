package model_test

import (
	"reflect"
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/sample"
)

func TestEachArchitectureHasItsWindowsWhereTransformersDoes(t *testing.T) {
	const on = `"use_sliding_window": true, "sliding_window": 4, `
	for _, c := range []struct {
		name, changes string
		want          []int
	}{
		{"mistral", `"use_sliding_window": false`, []int{24, 24}},
		{"mistral", `"sliding_window": null`, []int{0, 0}},
		{"mistral", `"sliding_window": 512`, []int{0, 0}}, // it holds the longest context
		{"mistral", `"layer_types": ["full_attention", "sliding_attention"]`, []int{0, 24}},
		{"ministral", `"layer_types": null`, []int{41, 41, 41}},
		{"qwen2", on + `"layer_types": null, "max_window_layers": 1`, []int{0, 4}},
		{"qwen2", on + `"layer_types": ["sliding_attention", "full_attention"]`, []int{4, 0}},
		{"qwen3_moe", on + `"max_window_layers": 3`, []int{4, 4, 4}},
		{"smollm3", on + `"layer_types": null`, []int{4, 0, 4}},
	} {
		var got []int
		for _, state := range must(model.Build(edited(c.name, c.changes))).Program.States {
			got = append(got, state.Window)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s with %s has the windows %v, want %v", c.name, c.changes, got, c.want)
		}
	}
}

func TestASequenceOfManyWindowsRunsInACacheSmallerThanItsLength(t *testing.T) {
	names := []string{"mistral", "ministral", "gemma4-dense"}
	eachOf(t, names, func(t *testing.T, m *model.Model, text reference, _ bool) {
		const context = 512
		request := engine.Request{Prompt: text.Tokens, MaxTokens: context - len(text.Tokens), Logprobs: true,
			Sampling: sample.Params{Temperature: 1, Seed: 1}}
		run := func(pages int) []engine.Token {
			limits := backend.Limits{Rows: context, Outputs: 1, Slots: 1, Pages: pages, Context: context}
			executor := must(cpu.Compile(m.Program, limits, cpu.Options{Threads: 1, ISA: kernel.Available()[0]}))
			e := enginetest.Start(t, planningAhead{executor},
				engine.Config{Program: m.Program, Limits: limits, MaxLen: context, PrefixCaching: true})
			tokens := enginetest.Generate(t, e, request)[0].Tokens
			if n := e.Stats().Preemptions; n > 0 {
				t.Errorf("%d preemptions in %d pages", n, pages)
			}
			return tokens
		}
		groups, _ := m.Program.CacheGroups()
		small := groups.Pages(context)
		whole := context / graph.PageTokens * groups.BlockPages()
		if 3*small > 2*whole {
			t.Errorf("the sequence needs %d pages, and %d without freeing any", small, whole)
		}
		if got := run(small); len(got) != request.MaxTokens || !reflect.DeepEqual(got, run(whole)) {
			t.Errorf("the reply changes in a cache of %d pages", small)
		}
	})
}
