package reply_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
	"lathe/internal/grammar"
)

// A callFormat lets a test run in every format.
type callFormat struct {
	calls reply.CallFormat
	spell func(value string) string // a call of f with one string
}

func quoted(value string) string { return `"` + strings.ReplaceAll(value, "\n", `\n`) + `"` }

var callFormats = []callFormat{
	{reply.Hermes, func(v string) string { return hermesCall(`{"name": "f", "arguments": {"s": ` + quoted(v) + `}}`) }},
	{reply.QwenXML, func(v string) string { return qwenCall("f", "s", v) }},
	{reply.GLM, func(v string) string { return glmCall("f", "s", v) }},
	{reply.Granite, func(v string) string {
		return `<|tool_call|>[{"name": "f", "arguments": {"s": ` + quoted(v) + `}}]`
	}},
	{reply.Mistral, func(v string) string { return `[TOOL_CALLS]f[ARGS]{"s": ` + quoted(v) + `}` }},
	{reply.MistralList, func(v string) string {
		return `[TOOL_CALLS][{"name": "f", "arguments": {"s": ` + quoted(v) + `}}]`
	}},
	{reply.GLM45, func(v string) string {
		return "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>" + v + "</arg_value>\n</tool_call>"
	}},
	{reply.MiniMax, func(v string) string { return miniMaxBlock(miniMaxCall("f", "s", v)) }},
	{reply.DeepSeekV3, func(v string) string { return deepSeekBlock(v3Call("f", `{"s": `+quoted(v)+`}`)) }},
	{reply.DeepSeekV31, func(v string) string { return deepSeekBlock(v31Call("f", `{"s": `+quoted(v)+`}`)) }},
	{reply.DeepSeekV32, func(v string) string { return dsmlBlock(dsmlCall("f", "s", "true", v)) }},
	{reply.Kimi, func(v string) string { return kimiBlock(kimiCall("functions.f:0", `{"s": `+quoted(v)+`}`)) }},
	{reply.Gemma, func(v string) string { return gemmaCall("f{s:~", v, "~}") }},
	{reply.Llama, func(v string) string { return `{"name": "f", "parameters": {"s": ` + quoted(v) + `}}` }},
}

const fencedValue = "a `b\n\n```\nls\n```\n~~~\n`"

// expand takes a reply in which ' is a backtick, E is an example and C a real call. {e} and {c} are the
// same with code in their arguments. It returns the reply's text, and its transcript without the whitespace
// that is dropped beside calls.
func (f callFormat) expand(script string) (text, want string) {
	script = strings.ReplaceAll(script, "'", "`")
	const opener = "[TOOL_CALLS]" // its C is not a call
	plain, fenced := f.spell("x"), f.spell(fencedValue)
	text = strings.NewReplacer(opener, opener, "E", plain, "C", plain, "{e}", fenced, "{c}", fenced).Replace(script)
	want = strings.NewReplacer(opener, opener, "E", plain, "C", `⟦f {"s": "x"}⟧`, "{e}", fenced, "{c}",
		`⟦f {"s": `+quoted(fencedValue)+`}⟧`).Replace(script)
	return text, trimAroundCalls(want)
}

func trimAroundCalls(transcript string) string {
	for _, pair := range [][2]string{{"\n⟦", "⟦"}, {"⟧\n", "⟧"}, {"⟧ ", "⟧"}, {"\n»", "»"}} {
		for strings.Contains(transcript, pair[0]) {
			transcript = strings.ReplaceAll(transcript, pair[0], pair[1])
		}
	}
	return transcript
}

var scripts = map[string]string{
	"fence":                           "So:\n\n'''xml\nE\n'''\n\nThat is all.",
	"closed at the very end":          "'''\nE\n'''",
	"tildes":                          "~~~ a'b\nE\n'''\nE\n~~~~ \nC",
	"longer fence":                    "''''md\n'''\nE\n'''\nE\n''''\nC",
	"indented fence":                  "   '''\nE\n '''\nC",
	"CRLF":                            "'''\r\nE\r\n'''\r\nC",
	"call between examples":           "'''\nE\n'''\nC\n'''\nE\n'''",
	"call between fences":             "'''\na\n'''\nC\n'''\nb\n'''",
	"example with code in it":         "'''\n{e}\n'''\nC",
	"code in a call opens nothing":    "{c}\nC\n'''\nE\n'''",
	"list item":                       "1. a\n   - b\n\n     '''\n     E\n     '''\nC",
	"tab in a list item":              "-\t'''\n\tE\n\t'''\nC",
	"quote":                           "> '''\n> E\n> '''\nC",
	"fence ends with its quote":       "> '''\n> E\n\nC",
	"fence ends with its item":        "- '''\n  E\nC",
	"call after an item's open fence": "- '''\n  a\nC\nC\nSo.",
	"example that lost its indent":    "- '''\nE\n  '''\nC",
	"call on the closing line":        "'''\nE\n'''C",
	"closed on the example's line":    "'''\nE'''\nC",
	"example on the opening line":     "'''xml E\n'''\nC",
	"fence opened within a line":      "So: '''xml\nE\n'''\nC",

	"never closed":                 "'''sh\nls\nC",
	"never closed, then more":      "'''sh\nls\n\nC\nC\nSo.",
	"never closed, code in a call": "'''sh\nls\n{c}\n{c}",
	"closer too short":             "''''\nC\n'''",
	"closer of the other kind":     "~~~\nC\n'''",
	"closer with text":             "'''\nC\nx\n''' x",
	"closer indented too far":      "'''\nC\nx\n    '''",
	"too far indented for a fence": "    ~~~\nC\nx\n~~~",
	"two tildes":                   "~~\nC\nx\n~~",

	"span":                         "Use 'E' or ''a ' E''. C",
	"span of three":                "'''E''' C",
	"span over lines":              "Use 'a\nE\n'''b'.C",
	"span with code in it":         "Use '{e}'.",
	"span after a stray run":       "A '' and 'E'.",
	"call between spans":           "'a' C 'b'",
	"call after a line-long span":  "'''a'''\nC",
	"stray backtick":               "A ' here.\n{c}",
	"span ends with its paragraph": "A ' here.\nC\nb\n\nc '",
	"span ends with its heading":   "# A '\nC\nb '",
	"span ends at a list":          "A ' C b\n- c '",
	"span ends at a rule":          "A ' C b\n***\nc '",
	"span ends at an underline":    "A ' C b\n==\nc '",
	"runs of different lengths":    "A '' C b '",
	"escaped backtick":             `A \' C b '`,
	"escaped backslash":            `A \\'E\'`,
}

func TestAnExampleIsNotACall(t *testing.T) {
	for _, f := range callFormats {
		for _, enforced := range []bool{false, true} {
			c := config(f.calls, reply.Answering)
			if enforced {
				c.AllowedTools = []string{"f"}
			}
			plan := newPlan(t, c)
			for name, script := range scripts {
				text, want := f.expand(script)
				if got := trimAroundCalls(parseEveryWay(t, plan, text, false, 1)); got != want {
					t.Errorf("%v, %s:\n got %q\nwant %q", f.calls, name, got, want)
				}
			}
		}
	}
}

func TestExamplesInReasoning(t *testing.T) {
	for _, f := range callFormats[:len(callFormats)-1] { // Llama's calls never open in reasoning
		for script, wantScript := range map[string]string{
			"'''\nE\n'''\nSo.</think>C": "«'''\nE\n'''\nSo.»C",
			"'E'</think>Yes.":           "«'E'»Yes.",
			"'''\nE\n'''</think>C":      "«'''\nE\n'''»C",
			"'''\na</think>C\n'''":      "«'''\na»C'''",
			"'''\na\n{c}":               "«'''\na»{c}",
			"'''\na\nC\n</think>'E'":    "«'''\na»C'E'",
		} {
			text, _ := f.expand(script)
			_, want := f.expand(wantScript)
			if got := parseEveryWay(t, newPlan(t, config(f.calls, reply.Thinking)), text, false,
				1); trimAroundCalls(got) != want {
				t.Errorf("%v:\n got %q\nwant %q", f.calls, got, want)
			}
		}
	}
}

func TestAnExampleThatBreaksOffSwallowsNoCall(t *testing.T) {
	for _, f := range callFormats {
		plan, call := newPlan(t, config(f.calls, reply.Answering)), f.spell("x")
		for n := range call {
			shown := "```\n" + call[:n] + "\n```\nNow:"
			if got := parseEveryWay(t, plan, shown, false, 1); got != shown {
				t.Errorf("%q gave %q", shown, got)
			}
			if got := parseEveryWay(t, plan, shown+call, false, 1); got != shown+`⟦f {"s": "x"}⟧` {
				t.Errorf("%q gave %q", shown+call, got)
			}
		}
	}
}

func TestAReplyCutInsideCodeMakesNoCall(t *testing.T) {
	for _, f := range callFormats {
		plan := newPlan(t, config(f.calls, reply.Answering))
		for _, script := range []string{"'''\n{e}\nE\n'''\n", "a 'E'."} {
			text, _ := f.expand(script)
			for n := range text + " " {
				if got := parseEveryWay(t, plan, text[:n], true, 1); got != text[:n] {
					t.Errorf("%q gave %q", text[:n], got)
				}
			}
		}
	}
}

func TestOnlyUndecidedCallsAreHeldBack(t *testing.T) {
	for _, f := range callFormats {
		for script, delivered := range map[string]string{
			"'''go\nif a < b { c }": "'''go\nif a < b { c }",
			"'''\na E\nb":           "'''\na ",
			"'''\nE\n'''\nb":        "'''\nE\n'''\nb",
			"a 'E' ":                "a 'E' ",
			"a '\n\nC b":            "a 'Cb",
			"a ' C b\n\nc":          "a ' Cb\n\nc",
			"'''\na\n'''C b":        "'''\na\n'''Cb",
		} {
			text, _ := f.expand(script)
			_, want := f.expand(delivered)
			got := transcript(t, newPlan(t, config(f.calls, reply.Answering)).NewParser().Add(nil, text))
			if trimAroundCalls(got) != want {
				t.Errorf("%q delivered %q, want %q", text, got, want)
			}
		}
	}
}

func TestAFenceMayOpenInThePrompt(t *testing.T) {
	for begun, script := range map[string]string{"So:\n```xml\n": "E\n'''\nC", "<think>~~~\n</think>": "C\nx\n~~~"} {
		text, want := callFormats[1].expand(script)
		plan := newPlan(t, with(qwen, func(c *reply.Config) { c.Continued = begun }))
		if got := parseEveryWay(t, plan, text, false, 1); got != want {
			t.Errorf("after %q:\n got %q\nwant %q", begun, got, want)
		}
	}
}

// randomScript joins blocks whose meaning does not depend on their neighbours.
func randomScript(random *rand.Rand) string {
	pick := func(options ...string) string { return options[random.IntN(len(options))] }
	var blocks []string
	for range 1 + random.IntN(5) {
		run := strings.Repeat(pick("'", "~"), 3+random.IntN(3))
		lines := []string{run + pick("", "xml")}
		for range random.IntN(4) {
			lines = append(lines, pick("E", "{e}", "", "é < {", run[1:], run+"x", "    "+run, "a 'b"))
		}
		lines = append(lines, run+pick("", run[:1], " "))
		prefixes := [][2]string{{"", ""}, {"> ", "> "}, {"- ", "  "}, {"1. > ", "   > "}}[random.IntN(4)]
		fenced := prefixes[0] + strings.Join(lines, "\n"+prefixes[1])
		blocks = append(blocks, "So.\n\n"+pick(fenced, fenced, "C", "{c}", "a ''E'' b", "a '{e}'", "a ' C", "世界"))
	}
	return strings.Join(blocks, "\n\n") + pick("", "", "\n\nSo.\n'''\nC", "\n\nSo.\n~~~\n{c}\nC")
}

func TestRandomDocuments(t *testing.T) {
	random := rand.New(rand.NewPCG(23, 1))
	for seed := range uint64(2100) {
		f := callFormats[int(seed)%len(callFormats)]
		text, want := f.expand(randomScript(random))
		if got := trimAroundCalls(parseEveryWay(t, newPlan(t, config(f.calls, reply.Answering)), text, false,
			seed)); got != want {
			t.Fatalf("%q\n got %q\nwant %q", text, got, want)
		}
	}
}

func TestMangledDocuments(t *testing.T) {
	random := rand.New(rand.NewPCG(23, 2))
	for seed := range uint64(5000) {
		f := callFormats[int(seed)%len(callFormats)]
		text, _ := f.expand(randomScript(random))
		runes := []rune(text)
		for range 1 + random.IntN(4) {
			from := random.IntN(len(runes) + 1)
			to := min(len(runes), from+random.IntN(20))
			runes = []rune(string(runes[:from]) + fragments[random.IntN(len(fragments))] + string(runes[to:]))
		}
		c := config(f.calls, reply.Phase(random.IntN(3)))
		c.SingleCall = random.IntN(4) == 0
		checkAnyText(t, c, string(runes), random.IntN(3) == 0, seed)
	}
}

func accepts(s grammar.Matcher, text string) bool {
	for _, r := range text {
		var ok bool
		s, ok = s.Next(int32(slices.Index(tokens, string(r))))
		if !ok {
			return false
		}
	}
	return s.Complete()
}

func TestExamplesUnderAGrammar(t *testing.T) {
	oneCall := func(c *reply.Config) { c.SingleCall = true }
	required := func(c *reply.Config) { c.Choice, c.Phase = reply.Required, reply.Thinking }
	for _, f := range callFormats {
		for _, e := range []struct {
			change       func(*reply.Config)
			script, want string // want is empty if the grammar refuses the script
			needsMarker  bool
		}{
			{oneCall, "'''\nE\n'''\n'E' So.", unchanged, false},
			{oneCall, "'''\nE\n'''\nC", unchanged, false},
			{oneCall, "'''\n{c}\nC", "'''{c}", false},
			{oneCall, "C\nSo.C", "C", false},
			{oneCall, "'<tool_call>' opens it.C", unchanged, true},
			{required, "'''\nE\n'''\nSo.</think>C", "«'''\nE\n'''\nSo.»C", true},
			{required, "'<tool_call>' or ~~~'E'</think>C", "«'<tool_call>' or ~~~'E'»C", true},
			{required, "'''\n{c}", "«'''»{c}", true},
			{required, "'a' C so</think>C", "«'a' »CC", true},
			{required, "'''\nE\n'''", "", true},
			{required, "'''\nE\n'''</think>", "", true},
			{required, "</think>'''\nE\n'''", "", false},
		} {
			if e.needsMarker && f.calls == reply.Llama {
				continue
			}
			opener := reply.Format{Calls: f.calls}.Markers()[0]
			e.script = strings.ReplaceAll(e.script, "<tool_call>", opener)
			e.want = strings.ReplaceAll(e.want, "<tool_call>", opener)
			plan, start := compile(t, with(config(f.calls, reply.Answering), e.change))
			text, want := f.expand(e.script)
			if e.want != unchanged {
				_, want = f.expand(e.want)
			}
			if got := accepts(start, text); got != (want != "") {
				t.Errorf("%v: accepting %q is %v", f.calls, text, got)
			}
			if got := parseEveryWay(t, plan, text, false, 1); want != "" && trimAroundCalls(got) != want {
				t.Errorf("%v:\n got %q\nwant %q", f.calls, got, want)
			}
		}
	}
}

func TestAListIsOneExample(t *testing.T) {
	const list = `<|tool_call|>[{"name": "now"}, {"name": "f", "arguments": {"s": "` + "`" + `"}}]`
	for text, want := range map[string]string{
		"`" + list + "`.": "`" + list + "`.",
		"`" + list:        "`⟦now {}⟧⟦f {\"s\": \"`\"}⟧",
	} {
		if got := parseEveryWay(t, newPlan(t, granite), text, false, 1); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
