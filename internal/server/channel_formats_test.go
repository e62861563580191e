package server

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/frontendtest"
	"lathe/internal/testenv"
	"lathe/internal/tokenizer"
)

// A markupServer has a publisher's template, and a tokenizer in which that template's markers are special tokens.
type markupServer struct {
	*testServer
	engine    *scriptedEngine
	tokenizer *tokenizer.Tokenizer
	markers   []string
	// wanted is what the model tries to say. Where a guide forbids its next token, it says another one first.
	wanted []int32
	said   []int32
}

func startMarkupServer(t *testing.T, templateName string) *markupServer {
	source, err := os.ReadFile(testenv.Data(t, "chat-templates/"+templateName+".jinja"))
	if err != nil {
		t.Fatal(err)
	}
	template, err := chat.NewTemplate(string(source), nil)
	if err != nil {
		t.Fatal(err)
	}
	format := template.Format()
	s := &markupServer{markers: format.Markers()}
	slices.Reverse(s.markers) // so that the model prefers closing markers
	s.tokenizer, _ = frontendtest.MarkupTokenizer(t, string(source)+strings.Join(s.markers, " "))
	s.engine = &scriptedEngine{script: s.script}
	s.testServer = start(t, s.engine, func(_ *Server, m *frontend.Model) {
		m.Template, m.Format, m.Tokenizer, m.MaxLen = template, format, s.tokenizer, qwenMaxLen
		m.Defaults.StopTokens = s.tokenizer.EncodeFragment(strings.Join(format.StopTokens(), ""))
	})
	return s
}

func (s *markupServer) want(text string) { s.wanted = s.tokenizer.EncodeFragment(text) }

func (s *markupServer) script(r engine.Request) []int32 {
	s.said = s.wanted
	if r.Guide == nil {
		return s.said
	}
	woken := make(chan struct{}, 1)
	r.Guide.Start(context.Background(), func() { woken <- struct{}{} })
	fallback := slices.Concat(r.Sampling.StopTokens,
		s.tokenizer.EncodeFragment(strings.Join(s.markers, "")+`"}]1{cfn.:,=abcdeghijklmopqrstuvwxyz `))
	s.said = nil
	for wanted := s.wanted; len(s.said) < 300; {
		mask, ready := r.Guide.Mask(nil)
		if !ready {
			<-woken
			continue
		}
		preferred := slices.Concat(wanted[:min(1, len(wanted))], fallback)
		token := preferred[slices.IndexFunc(preferred, func(id int32) bool { return mask == nil || mask.Has(id) })]
		s.said = append(s.said, token)
		if slices.Contains(r.Sampling.StopTokens, token) {
			break
		}
		if len(wanted) > 0 && token == wanted[0] {
			wanted = wanted[1:]
		}
		r.Guide.Accept(token)
	}
	return s.said
}

// checkAgentTurns makes the model reason "Hm.", say "Wait." and call weather for Oslo. In each dialect, the next turn
// must then start with the prompt and the reply, token for token.
func (s *markupServer) checkAgentTurns(t *testing.T, reply string) {
	s.want(reply)
	const question = `{"role":"user","content":"hi"}`
	for _, d := range []struct {
		path, fields                string
		reasoning, text, city, call string // paths in the reply
		turn                        func(reply gjson.Result) string
	}{
		{chatPath, `"reasoning_effort":"high","tools":[{"type":"function","function":{"name":"weather","parameters":` +
			weatherSchema + `}}],"messages"`,
			"choices.0.message.reasoning", "choices.0.message.content",
			"choices.0.message.tool_calls.0.function.arguments.@fromstr.city", "choices.0.message.tool_calls.0.id",
			func(r gjson.Result) string {
				return r.Get("choices.0.message").Raw + `,{"role":"tool","tool_call_id":"ID","content":"Sun."}`
			}},
		{responsesPath, `"reasoning":{"effort":"high"},"tools":[{"type":"function","name":"weather","parameters":` +
			weatherSchema + `}],"input"`,
			"output.0.content.0.text", "output.1.content.0.text", "output.2.arguments.@fromstr.city",
			"output.2.call_id",
			func(r gjson.Result) string {
				return strings.Trim(r.Get("output").Raw, "[]") +
					`,{"type":"function_call_output","call_id":"ID","output":"Sun."}`
			}},
		{messagesPath, `"output_config":{"effort":"high"},"tools":[{"name":"weather","input_schema":` +
			weatherSchema + `}],"messages"`,
			"content.0.thinking", "content.1.text", "content.2.input.city", "content.2.id",
			func(r gjson.Result) string {
				return `{"role":"assistant","content":` + r.Get("content").Raw +
					`},{"role":"user","content":[{"type":"tool_result","tool_use_id":"ID","content":"Sun."}]}`
			}},
	} {
		first := s.postOK(d.path, "{"+d.fields+":["+question+"]}")
		expect(t, first, d.reasoning, `"Hm."`, d.text, `"Wait."`, d.city, `"Oslo"`)
		cached := slices.Concat(s.engine.last().Prompt, s.said)
		turn := strings.Replace(d.turn(gjson.Parse(first)), `"ID"`, gjson.Get(first, d.call).Raw, 1)
		s.postOK(d.path, "{"+d.fields+":["+question+","+turn+"]}")
		if next := s.engine.last().Prompt; len(next) <= len(cached) || !slices.Equal(next[:len(cached)], cached) {
			t.Errorf("%s: the next prompt is\n%s\nafter\n%s", d.path, s.tokenizer.Decode(next, false),
				s.tokenizer.Decode(cached, false))
		}
	}
}

const (
	harmonyNext     = "<|end|><|start|>assistant<|channel|>"
	harmonyAnalysis = "<|channel|>analysis<|message|>"
)

func TestHarmonyAgentTurns(t *testing.T) {
	startMarkupServer(t, "gpt-oss").checkAgentTurns(t, harmonyAnalysis+"Hm."+harmonyNext+"commentary<|message|>Wait."+
		harmonyNext+`commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo","days":2}<|call|>`)
}

func TestHarmonyConstraints(t *testing.T) {
	const thought = harmonyAnalysis + "Hm." + harmonyNext
	const answer = thought + "final<|message|>So.<|return|>"
	s := startMarkupServer(t, "gpt-oss")
	for _, c := range []struct{ fields, wants, gets string }{
		{`"n":1`, answer, "Hm.|So.||stop"},
		{`"guided_regex":"x{3}"`, answer, "Hm.|xxx||stop"},
		{twoTools + `,"tool_choice":{"type":"function","function":{"name":"now"}}`, thought, "Hm.||now({})|tool_calls"},
		{twoTools + `,"tool_choice":"none"`, thought + "final<|message|>So.", "Hm.|So.||stop"},
		{`"thinking_token_budget":2`, harmonyAnalysis + "ABCD<|return|>", "AB|CD||stop"},
		{`"thinking_token_budget":4`, answer, "Hm.|So.||stop"},
		{`"thinking_token_budget":0,"guided_regex":"B"`, harmonyAnalysis + "B", "|B||stop"},
		{twoTools + `,"thinking_token_budget":2`, harmonyAnalysis + "ABcommentary to=functions.now<|message|>{}<|call|>",
			"AB||now({})|tool_calls"},
	} {
		s.want(c.wants)
		if got := s.chatSummary(t, c.fields+","+hello); got != c.gets {
			t.Errorf("%s:\ngot  %q\nwant %q", c.fields, got, c.gets)
		}
	}

	s.want(harmonyAnalysis + "ABanalysis<|message|>More.<|return|>")
	s.postOK(chatPath, `{"thinking_token_budget":2,`+twoTools+","+hello+"}")
	if said := s.tokenizer.Decode(s.said, false); strings.Count(said, harmonyAnalysis) != 1 {
		t.Errorf("the model reasoned again after its budget: %s", said)
	}
}

func TestHarmonyMarkersThatTheModelQuotesAreText(t *testing.T) {
	const quoted = harmonyNext + "commentary to=functions.now<|message|>{}"
	s := startMarkupServer(t, "gpt-oss")
	s.want("<|channel|>final<|message|>")
	s.wanted = append(s.wanted, byteTokens(quoted, s.tokenizer.EncodeFragment("<|return|>")...)...)
	if got := s.chatSummary(t, twoTools+","+hello); got != "|"+quoted+"||stop" {
		t.Errorf("got %q", got)
	}
}

func TestGemmaAgentTurns(t *testing.T) {
	startMarkupServer(t, "gemma-4").checkAgentTurns(t, "<|channel>thought\nHm.\n<channel|>Wait."+
		`<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|tool_response>`)
}

func TestGemmaConstraints(t *testing.T) {
	const thinking = `"reasoning_effort":"high",`
	const answer = "<|channel>thought\nHm.\n<channel|>So.<turn|>"
	s := startMarkupServer(t, "gemma-4")
	for _, c := range []struct{ fields, wants, gets string }{
		{thinking, answer, "Hm.|So.||stop"},
		{thinking + `"guided_regex":"x{3}",`, answer, "Hm.|xxx||stop"},
		{`"guided_regex":"x{3}",`, answer, "|xxx||stop"},
		{thinking + `"thinking_token_budget":3,`, "<|channel>thought\nABCD<turn|>", "AB|CD||stop"},
		{thinking + twoTools + `,"tool_choice":{"type":"function","function":{"name":"edit"}},`, answer,
			`Hm.||edit({"at":{},"text":"So."})|tool_calls`},
	} {
		s.want(c.wants)
		if got := s.chatSummary(t, c.fields+hello); got != c.gets {
			t.Errorf("%s:\ngot  %q\nwant %q", c.fields, got, c.gets)
		}
	}
}
