package reply_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"lathe/internal/chat/reply"
	"lathe/internal/grammar"
)

var gemma = reply.Config{Format: reply.Format{Reasoning: reply.GemmaThought, Calls: reply.Gemma}, Tools: tools}

// gemmaCall joins the parts of a call. In the first part and in every other one after it, ~ stands for Gemma's quote.
func gemmaCall(parts ...string) string {
	for i := 0; i < len(parts); i += 2 {
		parts[i] = strings.ReplaceAll(parts[i], "~", reply.GemmaQuote)
	}
	return "<|tool_call>call:" + strings.Join(parts, "") + "<tool_call|>"
}

const gemmaThought = "<|channel>thought\nHm.\n<channel|>"

func TestGemma(t *testing.T) {
	for text, want := range map[string]string{
		gemmaThought + "So." + gemmaCall("now{}") + gemmaCall("now"): "«Hm.»So.⟦now {}⟧⟦now {}⟧",
		"<|channel>thought\nHm." + gemmaCall("f{n:1}"):               `«Hm.»⟦f {"n": 1}⟧`,
		"<|channel>thought\n<channel|>So.":                           "So.",

		gemmaCall("f{s:~é \"\\n\n},<tool_call|>~}"):         `⟦f {"s": "é \"\\n\n},<tool_call|>"}⟧`,
		gemmaCall("f{a:{b c:[1.50,null,{},~~]},1:true}"):    `⟦f {"a": {"b c": [1.50, null, {}, ""]}, "1": true}⟧`,
		gemmaCall(`f{ ~a:b~ : "x\n" , "c": ['y',None,],}}`): `⟦f {"a:b": "x\n", "c": ["y", null]}⟧`,
		gemmaCall("f{s:12:30 pm ,list:[a"):                  `⟦f {"s": "12:30 pm", "list": ["a"]}⟧`,
		"<|tool_call>call:f{n:1":                            `⟦f {"n": 1}⟧`,
		`<|tool_call>call:f{s:<|"|>a`:                       `⟦f {"s": "a⟧`,
		"<|tool_call>f{}":                                   "<|tool_call>f{}",
	} {
		for _, phase := range []reply.Phase{reply.Undecided, reply.Answering} {
			plan := newPlan(t, with(gemma, func(c *reply.Config) { c.Phase = phase }))
			if got := parseEveryWay(t, plan, text, false, 1); got != want {
				t.Errorf("%s\n got %q\nwant %q", text, got, want)
			}
		}
	}
}

func TestACutGemmaCallIsNeitherEndedNorRepaired(t *testing.T) {
	text := gemmaCall("f{list:[1,23],s:~a~}")
	const want = `⟦f {"list": [1, 23], "s": "a"}`
	for end := strings.Index(text, "{") + 1; end < len(text); end++ {
		got := parseEveryWay(t, newPlan(t, gemma), text[:end], true, 1)
		if !strings.HasPrefix(want, got) {
			t.Errorf("%q gave %q", text[:end], got)
		}
	}
}

func TestGemmaDoesNotDependOnThePieces(t *testing.T) {
	pieces := strings.Split(`<|tool_call>call:f{;<tool_call|>;<|"|>;<|channel>thought;<channel|>;{;};[;];,;:;";\;<;é;1; ;`+
		"`;\n", ";")
	random := rand.New(rand.NewPCG(1, 2))
	plan := newPlan(t, gemma)
	for seed := range uint64(3000) {
		text := pieces[seed%2]
		for range 1 + random.IntN(14) {
			text += pieces[random.IntN(len(pieces))]
		}
		parseEveryWay(t, plan, text, seed%4 < 2, seed)
	}
}

func TestGemmaGrammar(t *testing.T) {
	required := with(gemma, func(c *reply.Config) {
		c.Choice = reply.Required
		c.Tools = []json.RawMessage{tool("f", `, "strict": true, "parameters": {"required": ["Z", "a"], "properties": {
			"Z": {"type": "string", "maxLength": 3}, "a": {"const": {"k": ["v"]}}, "x:y": {}}}`)}
	})
	_, start := compile(t, required)
	for arguments, want := range map[string]bool{
		"{a:{k:[~v~]},Z:~\"\n~}":                    true,
		"{a:{k:[~v~]},~x:y~:{p q:[~~],~:~:1},Z:~~}": true,
		"{Z:~~,a:{k:[~v~]}}":                        false,
		"{a:{k:[~v~]},Z:~abcd~}":                    false,
		`{a:{k:[~v~]},Z:"a"}`:                       false,
		`{a:{k:[~v~]},~x:y~:"a",Z:~~}`:              false,
		"{a:{k:[~v~]}}":                             false,
	} {
		if got := matches(start, gemmaThought+gemmaCall("f"+arguments)); got != want {
			t.Errorf("accepting %s is %t", arguments, got)
		}
	}
}

func TestGemmaRefusesUniqueItemsOnlyInAStrictTool(t *testing.T) {
	for _, isStrict := range []bool{false, true} {
		plan := newPlan(t, with(gemma, func(c *reply.Config) {
			c.Tools = []json.RawMessage{tool("f", fmt.Sprint(`, "strict": `, isStrict,
				`, "parameters": {"properties": {"a": {"type": "array", "uniqueItems": true}}}`))}
		}))
		_, err := plan.Grammar(t.Context(), grammar.Expr{})
		if strings.Contains(fmt.Sprint(err), "uniqueItems") != isStrict {
			t.Errorf("with strict %t, the error is %v", isStrict, err)
		}
	}
}

func TestAGemmaReplyThatIsCutAfterItsFirstTokenIsEmpty(t *testing.T) {
	for text, want := range map[string]string{"<|channel>": "", "<|channel>th": "", "<": "<"} {
		if got := parseEveryWay(t, newPlan(t, gemma), text, true, 1); got != want {
			t.Errorf("%q gave %q", text, got)
		}
	}
}

func TestGemmaMayReopenItsChannelUnderAGrammarForFreeText(t *testing.T) {
	c := with(gemma, strict)
	c.Phase = reply.Answering
	plan, start := compile(t, c)
	const text = gemmaThought + "So."
	if got := parseEveryWay(t, plan, text, false, 1); got != "«Hm.»So." || !matches(start, text) {
		t.Errorf("got %q, and accepting it is %t", got, matches(start, text))
	}
	if _, start := compile(t, with(c, structured)); matches(start, gemmaThought+"[42]") {
		t.Error("a structured answer may follow reasoning although the prompt has closed it")
	}
}
