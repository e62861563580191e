package reply_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"lathe/internal/chat/reply"
	"lathe/internal/grammar"
	"lathe/internal/testenv"
)

var strictSchemas = map[string]string{
	"now": `{"type": "object", "properties": {}, "additionalProperties": false}`,
	"f": `{"type": "object", "required": ["s", "n"], "additionalProperties": false, "properties": {
		"s": {"type": "string"}, "n": {"type": "integer", "minimum": 3, "maximum": 40},
		"unit": {"enum": ["1", "cm", 2]},
		"small": {"anyOf": [{"type": "string", "pattern": "^[0-9a]{1,2}$"}, {"type": "integer", "maximum": 5}]},
		"maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "at": {"$ref": "#/$defs/point"}},
		"$defs": {"point": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
		"additionalProperties": false}}}`,
	"free": `{"type": "object", "additionalProperties": {"type": "boolean"}}`,
}

func strict(c *reply.Config) {
	c.Tools = nil
	for _, name := range []string{"now", "f", "free"} {
		c.Tools = append(c.Tools, tool(name, `, "strict": true, "parameters": `+strictSchemas[name]))
	}
}

// tokens has every ASCII character as its own id, then the pieces that lead a walk into markers.
var tokens = func() (list []string) {
	for b := range utf8.RuneSelf {
		list = append(list, string(rune(b)))
	}
	list = append(list, blockFragments...)
	list = append(list, "<|tool_call>", "<tool_call|>", reply.GemmaQuote)
	return append(append(list, fragments...), "\n</parameter>", "<|python_tag|>", "<|tool_call|>",
		`{"name": "f", "parameters": `)
}()

var vocabulary = grammar.NewVocabulary(len(tokens), func(id int32) []byte { return []byte(tokens[id]) })

func compile(t *testing.T, c reply.Config) (*reply.Plan, grammar.Matcher) {
	t.Helper()
	plan := newPlan(t, c)
	e, err := plan.Grammar(t.Context(), grammar.Text("[42]"))
	if err != nil {
		t.Fatal(err)
	}
	g, err := vocabulary.Compile(t.Context(), e)
	if err != nil {
		t.Fatal(err)
	}
	return plan, g.Start()
}

// matches reports whether a grammar accepts the whole of a text.
func matches(state grammar.Matcher, text string) bool {
	for _, r := range text {
		var ok bool
		state, ok = state.Next(int32(slices.Index(tokens, string(r))))
		if !ok {
			return false
		}
	}
	return state.Complete()
}

// walk returns a random text of the grammar, or false if it did not find the end.
func walk(s grammar.Matcher, random *rand.Rand) (string, bool) {
	var text strings.Builder
	mask := make([]uint32, (len(tokens)+31)/32)
	for range 1500 {
		s.FillBitmask(mask, false)
		var allowed []int32
		for id := range int32(len(tokens)) {
			if mask[id/32]>>(id%32)&1 == 1 {
				allowed = append(allowed, id)
			}
		}
		if len(allowed) == 0 || s.Complete() && random.IntN(12) == 0 {
			break
		}
		// The later of two favours markers.
		id := allowed[max(random.IntN(len(allowed)), random.IntN(len(allowed)))]
		s, _ = s.Next(id)
		text.WriteString(tokens[id])
	}
	return text.String(), s.Complete()
}

func validators(t *testing.T) map[string]*jsonschema.Schema {
	compiler, schemas := jsonschema.NewCompiler(), map[string]*jsonschema.Schema{}
	for name, text := range strictSchemas {
		document, err := jsonschema.UnmarshalJSON(strings.NewReader(text))
		if err == nil {
			err = compiler.AddResource("mem:///"+name, document)
		}
		if err != nil {
			t.Fatal(err)
		}
		schemas[name] = compiler.MustCompile("mem:///" + name)
	}
	return schemas
}

func TestWalksParseToConformingCalls(t *testing.T) {
	schemas := validators(t)
	for _, f := range callFormats {
		calls := f.calls
		for name, change := range map[string]func(*reply.Config){
			"auto":     func(*reply.Config) {},
			"required": func(c *reply.Config) { c.Choice = reply.Required },
			"named": func(c *reply.Config) {
				c.Choice = reply.Required
				c.AllowedTools = []string{"f"}
				c.SingleCall = true
			},
			"allowed":    func(c *reply.Config) { c.AllowedTools, c.SingleCall = []string{"f"}, true },
			"structured": structured,
		} {
			if calls >= reply.GLM45 && name != "required" && !testenv.Long() {
				continue // the later formats share the grammars of the other choices with the earlier ones
			}
			t.Run(fmt.Sprint(calls, "/", name), func(t *testing.T) {
				random, total := rand.New(rand.NewPCG(1, 2)), 0
				for _, phase := range []reply.Phase{reply.Undecided, reply.Thinking, reply.Answering} {
					c := with(with(config(calls, phase), strict), change)
					if calls.IsMistral() {
						mistralThink(&c)
					}
					plan, start := compile(t, c)
					for i := 0; i < 25 || total < 5 && i < 200; i++ {
						if text, ok := walk(start, random); ok {
							total += checkWalk(t, c, text, parse(plan, text, false, single), schemas)
						}
					}
				}
				if total < 5 {
					t.Errorf("the walks made only %d calls", total)
				}
			})
		}
	}
}

// checkWalk returns the number of calls.
func checkWalk(t *testing.T, c reply.Config, text string, events []reply.Event,
	schemas map[string]*jsonschema.Schema) (calls int) {
	var name, arguments, answer string
	for _, e := range events {
		switch e.Kind {
		case reply.Text:
			answer += e.Text
		case reply.CallStart:
			name, arguments = e.Text, ""
		case reply.Arguments:
			arguments += e.Text
		case reply.CallEnd:
			calls++
			value, err := jsonschema.UnmarshalJSON(strings.NewReader(arguments))
			if err != nil || schemas[name] == nil || len(c.AllowedTools) > 0 && name != c.AllowedTools[0] ||
				schemas[name].Validate(value) != nil {
				t.Fatalf("%q gave the call %s %s", text, name, arguments)
			}
		}
	}
	onlyCalls := calls > 0 && answer == ""
	if c.SingleCall && calls > 1 || c.Choice == reply.Required && !onlyCalls ||
		c.Structured && !onlyCalls && (calls > 0 || answer != "[42]") {
		t.Fatalf("%q gave %q", text, transcript(t, events))
	}
	return calls
}

func TestGrammar(t *testing.T) {
	required := func(c *reply.Config) { c.Choice = reply.Required }
	none := func(c *reply.Config) { c.Choice = reply.None }
	const now = `{"name": "now", "arguments": {}}`
	good, bad := qwenCall("f", "s", " a\n", "n", "3"), qwenCall("f", "s", "a", "n", "2")
	for i, e := range []struct {
		config           reply.Config
		accepts, refuses []string
	}{
		{with(with(qwenThinking, strict), required),
			[]string{"Hm.\n</think>\n\n" + good + "\n" + qwenCall("now"), "Hm.\n" + good},
			[]string{"Hm.</think>Hello", "Hm.", "</think>" + bad, bad, "</think>" + qwenCall("g"),
				"</think>\n\n\n" + good}},
		{with(qwen, strict), []string{"", "Hello", "Wait.\n\n" + good + "\nDone"},
			[]string{"Wait." + bad, good + bad, "<tool_call>"}},
		{with(qwenThinking, none), []string{"Hm.</think>Hello"}, []string{"</think>" + good, good + "</think>"}},
		{with(llama, none), []string{`{"a": 1}`}, []string{`{"name": "now", "parameters": {}}`, "<|python_tag|>"}},
		{with(qwenThinking, structured), []string{"Hm.</think>\n\n[42]", "</think>" + qwenCall("now")},
			[]string{"[42]", "</think>[42] ", "</think>```[42]"}},
		{reply.Config{Structured: true}, []string{"[42]"}, []string{"<think></think>[42]", "\n[42]"}},
		{with(hermes, required), []string{"<think>\n</think>\n\n" + hermesCall(`{"name": "f", "arguments": {"n": 1}}`),
			hermesCall(`{"name": "now", "arguments": {}}`)},
			[]string{"Hello", hermesCall(`{"name": "f", "arguments": 1}`)}},
		{with(granite, required),
			[]string{`<|tool_call|>[` + now + `, ` + now + `]`, `<tool_call> [` + now + `]`},
			[]string{`[` + now + `]`, `<|tool_call|>[]`, `<|tool_call|>[` + now, `<|tool_call|>` + now}},
		{with(granite, func(c *reply.Config) { c.SingleCall = true }),
			[]string{`So <tool_call>[` + now + `]`},
			[]string{`<|tool_call|>[` + now + `, ` + now + `]`, "<tool_call>x"}},
		{with(granite, none), []string{"[1]"}, []string{"<|tool_call|>", "<tool_call>"}},
		{with(mistral, required),
			[]string{"[THINK]a[/THINK][TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{}",
				"[THINK]a[TOOL_CALLS]now[ARGS]{}"},
			[]string{"[THINK]a[/THINK]\n[TOOL_CALLS]now[ARGS]{}", "<think></think>[TOOL_CALLS]now[ARGS]{}",
				"[TOOL_CALLS][" + now + "]"}},
		{with(config(reply.MistralList, reply.Answering), required),
			[]string{`[TOOL_CALLS][` + now + `, {"name": "now", "arguments": {}, "id": "a1B2c3D4e"}]`},
			[]string{"[TOOL_CALLS]now[ARGS]{}"}},
		{with(glm, required), []string{glmCall("now") + glmCall("now")}, []string{glmCall("now", "a", "b")}},
		{with(config(reply.NoCalls, reply.Answering), required), []string{`{"name": "now", "parameters": {}}`},
			[]string{"Hello"}},
	} {
		_, start := compile(t, e.config)
		for j, text := range append(e.accepts, e.refuses...) {
			if got := accepts(start, text); got != (j < len(e.accepts)) {
				t.Errorf("case %d: accepting %q is %v", i, text, got)
			}
		}
	}
}

func TestOnlyStrictToolsAreRefused(t *testing.T) {
	for _, parameters := range []string{`{"properties": {"a": {"type": "array", "items": {"type": "object"}, "unevaluatedItems": false}}}`,
		`{"properties": {"a": {"type": "array", "enum": ["x"]}}, "required": ["a"]}`,
		`{"properties": {"a>b": {}}, "required": ["a>b"]}`} {
		parameters = `, "parameters": ` + parameters
		c := with(qwen, func(c *reply.Config) {
			c.Tools, c.Choice = []json.RawMessage{tool("odd", parameters)},
				reply.Required
		})
		compile(t, c)
		c.Tools[0] = tool("odd", parameters+`, "strict": true`)
		if _, err := newPlan(t, c).Grammar(t.Context(), grammar.Expr{}); !strings.Contains(fmt.Sprint(err),
			`tool "odd"`) {
			t.Errorf("%s gave %v", parameters, err)
		}
	}
}

func TestDescribingToolsCanBeCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := newPlan(t, qwen).Grammar(ctx, grammar.Expr{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestQwenXMLMayWritePythonsWords(t *testing.T) {
	tool := `{"function": {"name": "f", "strict": true, "parameters": {"type": "object", "additionalProperties": false,
		"properties": {"b": {"type": "boolean"}, "n": {"type": ["integer", "null"]}, "c": {"const": true}}}}}`
	plan, start := compile(t, with(qwen, func(c *reply.Config) { c.Tools = []json.RawMessage{json.RawMessage(tool)} }))
	for _, e := range []struct{ key, text, want string }{ // want is empty if the grammar refuses the text
		{"b", "True", "true"}, {"b", "False", "false"}, {"b", "true", "true"}, {"b", "None", ""},
		{"n", "None", "null"}, {"n", "null", "null"}, {"n", "True", ""},
		{"c", "True", "true"}, {"c", "False", ""},
	} {
		call := qwenCall("f", e.key, e.text)
		if got := accepts(start, call); got != (e.want != "") {
			t.Errorf("accepting %q is %v", call, got)
		}
		if got := parseEveryWay(t, plan, call, false, 1); e.want != "" && got != `⟦f {"`+e.key+`": `+e.want+`}⟧` {
			t.Errorf("%q gave %q", call, got)
		}
	}
}
