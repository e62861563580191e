package reply_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
)

func miniMaxBlock(calls string) string {
	return "<minimax:tool_call>\n" + calls + "</minimax:tool_call>"
}

func miniMaxCall(name string, pairs ...string) string {
	text := `<invoke name="` + name + "\">\n"
	for pair := range slices.Chunk(pairs, 2) {
		text += `<parameter name="` + pair[0] + `">` + pair[1] + "</parameter>\n"
	}
	return text + "</invoke>\n"
}

func dsmlBlock(calls string) string {
	return "<｜DSML｜function_calls>\n" + calls + "</｜DSML｜function_calls>"
}

// dsmlCall takes a key, the attribute "string" and a value for each argument.
func dsmlCall(name string, triples ...string) string {
	text := `<｜DSML｜invoke name="` + name + "\">\n"
	for a := range slices.Chunk(triples, 3) {
		text += `<｜DSML｜parameter name="` + a[0] + `" string="` + a[1] + `">` + a[2] + "</｜DSML｜parameter>\n"
	}
	return text + "</｜DSML｜invoke>\n"
}

func deepSeekBlock(calls string) string {
	return "<｜tool▁calls▁begin｜>" + calls + "<｜tool▁calls▁end｜>"
}

func v3Call(name, arguments string) string {
	return v31Call("function", name+"\n```json\n"+arguments+"\n```")
}

func v31Call(name, arguments string) string {
	return "<｜tool▁call▁begin｜>" + name + "<｜tool▁sep｜>" + arguments + "<｜tool▁call▁end｜>"
}

func kimiBlock(calls string) string {
	return "<|tool_calls_section_begin|>" + calls + "<|tool_calls_section_end|>"
}

func kimiCall(id, arguments string) string {
	return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" + arguments + "<|tool_call_end|>"
}

var blockFragments = []string{
	"｜", "▁", "<minimax:tool_call>", "</minimax:tool_call>", `<invoke name="f">`, "</invoke>", `">`,
	"<｜DSML｜function_calls>", "</｜DSML｜parameter>", `" string="true">`, "<｜tool▁calls▁begin｜>",
	"<｜tool▁call▁end｜>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>",
}

var (
	miniMax = config(reply.MiniMax, reply.Thinking)
	v3      = config(reply.DeepSeekV3, reply.Answering)
	v31     = config(reply.DeepSeekV31, reply.Answering)
	dsml    = config(reply.DeepSeekV32, reply.Answering)
	kimi    = config(reply.Kimi, reply.Undecided)
)

func appendThink(c *reply.Config) {
	c.Format, _ = c.Format.WithReasoningParser("minimax_m2_append_think")
}

var blockExamples = []struct {
	name       string
	config     reply.Config
	text, want string
}{
	{"MiniMax", miniMax, "Hm.\n</think>\n\nSo.\n" + miniMaxBlock(miniMaxCall("f", "s", "1\n", "n", "1")+
		miniMaxCall("now")) + "\nDone.", `«Hm.»So.⟦f {"s": "1\n", "n": 1}⟧⟦now {}⟧Done.`},
	{"a call ends the reasoning", miniMax, "Hm.\n" + miniMaxBlock(miniMaxCall("now")), "«Hm.»⟦now {}⟧"},
	{"markers in a value", miniMax, miniMaxBlock(miniMaxCall("f", "s", "</invoke> </parameter> x")),
		`⟦f {"s": "</invoke> </parameter> x"}⟧`},
	{"no closing markers", miniMax, `<minimax:tool_call><invoke name="f"><parameter name="n">1</invoke>`,
		`⟦f {"n": 1}⟧`},
	{"reasoning in the content", with(miniMax, appendThink), "Hm.\n</think>\n\nSo.\n" +
		miniMaxBlock(miniMaxCall("now")), "<think>\nHm.\n</think>\n\nSo.⟦now {}⟧"},
	{"only reasoning in the content", with(miniMax, appendThink), "Hm.</think>", "<think>\nHm.\n</think>\n\n"},
	{"a structured answer stays apart", with(with(miniMax, appendThink), structured), "Hm.</think>[42]", "«Hm.»[42]"},
	{"DSML says the types", dsml, "So.\n\n" + dsmlBlock(dsmlCall("f", "id", "true", "1", "maybe", "false", "null")+
		dsmlCall("g", "x", "false", "[1]")), `So.⟦f {"id": "1", "maybe": null}⟧⟦g {"x": [1]}⟧`},
	{"V3", v3, "So." + deepSeekBlock(v3Call("f", "{\"s\": \"```\"}")+"\n"+v3Call("now", "{}")),
		"So.⟦f {\"s\": \"```\"}⟧⟦now {}⟧"},
	{"V3.1", v31, deepSeekBlock(v31Call("f", `{"s": "<｜tool▁call▁end｜>"}`) + v31Call("now", "")),
		`⟦f {"s": "<｜tool▁call▁end｜>"}⟧⟦now {}⟧`},
	{"a missing brace", v31, deepSeekBlock(v31Call("f", `{"n": 1`) + v31Call("now", "{}")), `⟦f {"n": 1}⟧⟦now {}⟧`},
	{"only a mention", v31, "Write <｜tool▁calls▁begin｜> first.", "Write <｜tool▁calls▁begin｜> first."},
	{"Kimi", kimi, "<think>Hm.\n</think>" + kimiBlock(kimiCall("functions.f:12", ` {"n": 1} `)+"\n"+
		kimiCall("now:13", "{}")+kimiCall("functions.a:b2:0", "{}")), "«Hm.\n»⟦f {\"n\": 1}⟧⟦now {}⟧⟦a:b2 {}⟧"},
	{"one call only", with(kimi, func(c *reply.Config) { c.SingleCall = true }),
		kimiBlock(kimiCall("functions.now:0", "{}") + kimiCall("functions.now:1", "{}")), "⟦now {}⟧"},
}

func TestBlocks(t *testing.T) {
	for _, e := range blockExamples {
		if got := parseEveryWay(t, newPlan(t, e.config), e.text, false, 1); got != e.want {
			t.Errorf("%s: got %q, want %q", e.name, got, e.want)
		}
	}
}

func TestACutBlockEndsOnlyItsWholeCalls(t *testing.T) {
	plan := newPlan(t, kimi)
	call := kimiCall("functions.f:0", `{"n": 1}`)
	text := kimiBlock(call)
	for end := strings.Index(text, "}") + 1; end <= len(text); end++ {
		want := `⟦f {"n": 1}`
		if strings.Contains(text[:end], call) {
			want += "⟧"
		}
		if got := parseEveryWay(t, plan, text[:end], true, 1); got != want {
			t.Errorf("%q gave %q", text[:end], got)
		}
	}
}

func TestACutHeaderOfALaterCallIsNotText(t *testing.T) {
	call := kimiCall("functions.now:0", "{}")
	for end := range strings.Index(call, "{") + 1 {
		text := "<|tool_calls_section_begin|>" + call + call[:end]
		if got := parseEveryWay(t, newPlan(t, kimi), text, true, 1); got != "⟦now {}⟧" {
			t.Errorf("%q gave %q", text, got)
		}
	}
}

func TestMangledBlocks(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 9))
	pieces := slices.Concat(fragments, blockFragments, blockFragments)
	for seed := range uint64(4000) {
		e := blockExamples[random.IntN(len(blockExamples))]
		text := []rune(e.text)
		for range random.IntN(4) {
			at := random.IntN(len(text) + 1)
			end := min(len(text), at+random.IntN(3)*random.IntN(12))
			text = slices.Replace(text, at, end, []rune(pieces[random.IntN(len(pieces))])...)
		}
		if random.IntN(2) == 0 {
			text = text[:random.IntN(len(text)+1)]
		}
		e.config.SingleCall = random.IntN(4) == 0
		checkAnyText(t, e.config, string(text), random.IntN(2) == 0, seed)
	}
}

func TestGLMParsersKeepTheDetectedForm(t *testing.T) {
	for name, detected := range map[string]reply.CallFormat{"glm45": reply.GLM, "glm47": reply.GLM45} {
		if f, err := (reply.Format{Calls: detected}).WithToolCallParser(name); err != nil || f.Calls != detected {
			t.Errorf("%s turned %v into %v (%v)", name, detected, f.Calls, err)
		}
	}
}

func TestADSMLGrammarAllowsTheEmptyLineOfACallWithoutArguments(t *testing.T) {
	plan, start := compile(t, with(dsml, strict))
	text := dsmlBlock("<｜DSML｜invoke name=\"now\">\n\n</｜DSML｜invoke>\n")
	if got := parseEveryWay(t, plan, text, false, 1); got != "⟦now {}⟧" || !matches(start, text) {
		t.Errorf("got %q, and accepting it is %t", got, matches(start, text))
	}
}
