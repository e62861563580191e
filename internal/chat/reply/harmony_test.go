package reply_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
)

var harmony = reply.Config{Format: reply.Format{Reasoning: reply.HarmonyChannels, Calls: reply.Harmony}, Tools: tools}

// harmonyText expands the short names with which these tests write Harmony's markers.
var harmonyText = strings.NewReplacer("[next]", "<|end|><|start|>assistant", "[ch]", "<|channel|>",
	"[msg]", "<|message|>", "[con]", "<|constrain|>", "[end]", "<|end|>", "[start]", "<|start|>").Replace

const (
	analysis = "[ch]analysis[msg]Hm.[next]"
	callOfF  = `[ch]commentary to=functions.f [con]json[msg]{"s":"a","n":3}`
	parsedF  = `⟦f {"s":"a","n":3}⟧`
)

func TestHarmony(t *testing.T) {
	noTools := with(harmony, func(c *reply.Config) { c.Tools = nil })
	spaced := with(harmony, func(c *reply.Config) { c.Tools = append(c.Tools[:2:2], tool("f g", "")) })
	for _, e := range []struct {
		config     reply.Config
		text, want string
	}{
		{harmony, analysis + "[ch]final[msg]\nYes <b>.\n", "«Hm.»\nYes <b>.\n"},
		{noTools, analysis + "[ch]final[msg]Yes.[end]", "«Hm.»Yes."},
		{harmony, analysis + analysis + "[ch]commentary[msg]Wait.[next][ch]final[msg]Yes.", "«Hm.\nHm.»Wait.\nYes."},
		{harmony, analysis + "[ch]commentary[msg]Wait.[next]" + callOfF, "«Hm.»Wait." + parsedF},
		{harmony, ` to=functions.f[ch]commentary json[msg] {'n': 1,`, `⟦f {"n": 1,}⟧`},
		{harmony, `[ch]analysis to=functions.f code[msg]{"n": 1[next][ch]final[msg]So.`, `⟦f {"n": 1}⟧So.`},
		{harmony, `[ch]commentary to=functions.f[ch]commentary[con]json[msg]{"s":"[end]"}`, `⟦f {"s":"<|end|>"}⟧`},
		{harmony, callOfF + "}[start]assistant[ch]commentary to=now[msg]", parsedF + "⟦now {}⟧"},
		{spaced, "[ch]commentary to=functions.f g json[msg]{}", "⟦f g {}⟧"},
		{harmony, "[ch]analysis to=python code[msg]print(1 < 2)", "⟦python print(1 < 2)⟧"},
		{noTools, "[ch]analysis to=python code[msg]print(1)", "«print(1)»"},
		{harmony, "[ch]commentary to=assistant[msg]So.", "So."},
		{harmony, "[start]assistant[ch]analysis[msg]Hm.[end][ch]final[msg]So.", "«Hm.»So."},
		{harmony, "No header.", "No header."},
		{harmony, analysis + "[ch]final So.", "«Hm.»<|channel|>final So."},
		{harmony, analysis + "[ch]final[msg]A[start]user", "«Hm.»A\n<|start|>user"},
		{with(harmony, structured), analysis + `[ch]final [con]json[msg]["[end]"]`, `«Hm.»["<|end|>"]`},
		{with(harmony, func(c *reply.Config) { c.Phase = reply.Answering }), "so.[next]" + callOfF, "so." + parsedF},
	} {
		if got := parseEveryWay(t, newPlan(t, e.config), harmonyText(e.text), false, 1); got != e.want {
			t.Errorf("%s\n got %q\nwant %q", e.text, got, e.want)
		}
	}
}

func TestHarmonyCutShort(t *testing.T) {
	for text, want := range map[string]string{
		"[ch]anal": "", "[ch]analysis[msg]H": "«H»", "[ch]analysis[msg]Hm.[end][start]": "«Hm.»",
		analysis: "«Hm.»", analysis + " to": "«Hm.»", analysis + "[ch]commentary to=functions.f": "«Hm.»",
		"[ch]commentary to=functions.f[msg]": "⟦f ", `[ch]commentary to=functions.f[msg]{"n":1`: `⟦f {"n":1`,
	} {
		if got := parseEveryWay(t, newPlan(t, harmony), harmonyText(text), true, 1); got != want {
			t.Errorf("%s gave %q, want %q", text, got, want)
		}
	}
}

func TestHarmonyDoesNotDependOnThePieces(t *testing.T) {
	pieces := strings.Split(harmonyText("[next],[ch],[msg],[con],[end],[start],analysis,final,[ch]analysis[msg],"+
		` to=functions.f,[ch]commentary to=f[msg],{,},",<,<|, ,é,to`), ",")
	random := rand.New(rand.NewPCG(1, 2))
	plan := newPlan(t, harmony)
	for seed := range uint64(3000) {
		var text strings.Builder
		for range 1 + random.IntN(14) {
			text.WriteString(pieces[random.IntN(len(pieces))])
		}
		parseEveryWay(t, plan, text.String(), seed%2 == 0, seed)
	}
}

func TestHarmonyGrammar(t *testing.T) {
	const final = "[ch]final[msg]"
	const preamble = "[ch]commentary[msg]Wait.[next]"
	bad := strings.Replace(callOfF, "3", "2", 1)
	now := " to=functions.now[ch]commentary json[msg]{}"
	strictly := func(change func(*reply.Config)) reply.Config { return with(with(harmony, strict), change) }
	for _, e := range []struct {
		config           reply.Config
		accepts, refuses []string
	}{
		{with(harmony, strict), []string{final + "So.", analysis + preamble + callOfF, now},
			[]string{bad, "So.", analysis, final + "[next]" + bad,
				"[ch]analysis[msg][start]assistant" + bad + "[next]" + now}},
		{strictly(func(c *reply.Config) { c.Choice = reply.Required }), []string{analysis + callOfF, analysis + now},
			[]string{final + "So.", preamble + callOfF, bad}},
		{strictly(func(c *reply.Config) { c.Choice, c.AllowedTools = reply.Required, []string{"f"} }),
			[]string{callOfF}, []string{now}},
		{strictly(func(c *reply.Config) { c.Choice = reply.None }), []string{analysis + final + "So."},
			[]string{callOfF, analysis + now}},
		{strictly(structured), []string{analysis + final + "[42]", "[ch]final [con]json[msg][42]", now},
			[]string{"[42]", final + "[43]", preamble + final + "[42]"}},
	} {
		_, start := compile(t, e.config)
		accepts := func(text string) bool { return matches(start, harmonyText(text)) }
		for _, text := range e.accepts {
			if !accepts(text) {
				t.Errorf("%s is refused", text)
			}
		}
		for _, text := range e.refuses {
			if accepts(text) {
				t.Errorf("%s is accepted", text)
			}
		}
	}
}

func TestHarmonyParsersImplyEachOther(t *testing.T) {
	for _, f := range []reply.Format{{Reasoning: reply.HarmonyChannels}, {Calls: reply.Harmony}} {
		if got, err := f.Completed(); got != harmony.Format || err != nil {
			t.Errorf("%v became %v, %v", f, got, err)
		}
	}
	for _, f := range []reply.Format{
		{Reasoning: reply.HarmonyChannels, Calls: reply.Hermes}, {Reasoning: reply.ThinkTags, Calls: reply.Harmony},
	} {
		if _, err := f.Completed(); !strings.Contains(fmt.Sprint(err), "openai_gptoss") {
			t.Errorf("%v gave the error %v", f, err)
		}
	}
}

func TestHarmonyWalksParseToConformingCalls(t *testing.T) {
	schemas := validators(t)
	random := rand.New(rand.NewPCG(1, 2))
	for _, change := range []func(*reply.Config){func(*reply.Config) {}, structured,
		func(c *reply.Config) { c.Choice = reply.Required }} {
		c := with(with(harmony, strict), change)
		plan, start := compile(t, c)
		calls := 0
		for i := 0; calls < 10; i++ {
			if i == 300 {
				t.Fatalf("the walks made only %d calls", calls)
			}
			if text, ok := walk(start, random); ok {
				calls += checkWalk(t, c, text, parse(plan, text, false, single), schemas)
			}
		}
	}
}

func TestHarmonyTakesOnlyTokensForMarkers(t *testing.T) {
	plan := newPlan(t, with(harmony, func(c *reply.Config) { c.MarkersAreTokens = true }))
	spelled := harmonyText("[next]" + callOfF)
	p := plan.NewParser()
	events := p.AddMarker(nil, "<|channel|>")
	events = p.AddMarker(p.Add(events, "analysis"), "<|message|>")
	events = p.AddMarker(p.Add(events, spelled), "<|end|>")
	events = p.Finish(p.Add(events, harmonyText(callOfF)), false)
	if got, want := transcript(t, events), "«"+spelled+"»"+harmonyText(callOfF); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
