package server

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/frontend"
	"lathe/internal/testenv"
)

const (
	messagesPath  = "/v1/messages"
	responsesPath = "/v1/responses"

	qwenMaxLen  = 4000
	qwenThought = "Hm, é.\n</think>\n\n"
	// qwenBlocks has a block of each kind, and two calls in a row.
	qwenBlocks = qwenThought + "Let me look.\n\n" +
		"<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n" +
		"<tool_call>\n<function=weather>\n</function>\n</tool_call>"
	weatherSchema = `{"type":"object","properties":{"city":{"type":"string"},"days":{"type":"integer"}}}`
)

func qwenTemplateSource(t *testing.T) string {
	source, err := os.ReadFile(testenv.Data(t, "chat-templates/qwen3.8.jinja"))
	if err != nil {
		t.Fatal(err)
	}
	return string(source)
}

// withQwenTemplate gives the test model Qwen3.8's template.
func withQwenTemplate(t *testing.T) serverOption {
	template, err := chat.NewTemplate(qwenTemplateSource(t), nil)
	if err != nil {
		t.Fatal(err)
	}
	return func(_ *Server, m *frontend.Model) {
		m.Template = template
		m.Format = template.Format()
		m.MaxLen = qwenMaxLen
	}
}

// lastPrompt returns the latest request's prompt as text.
func (e *scriptedEngine) lastPrompt(r *testServer) string {
	return r.model.Load().Tokenizer.Decode(e.last().Prompt, false)
}

// namedEvents splits a stream in which each event is named after its type.
func namedEvents(t *testing.T, stream string) (all []gjson.Result) {
	t.Helper()
	for event := range strings.SplitSeq(strings.TrimSuffix(stream, "\n\n"), "\n\n") {
		name, data, _ := strings.Cut(event, "\ndata: ")
		if !gjson.Valid(data) || strings.Contains(data, "\n") || name != "event: "+gjson.Get(data, "type").Str {
			t.Fatalf("malformed event %q", event)
		}
		all = append(all, gjson.Parse(data))
	}
	return all
}

// expectOrder compares the events' types with the words of want, which names consecutive events of one type once.
func expectOrder(t *testing.T, events []gjson.Result, want string) {
	t.Helper()
	var got []string
	for _, e := range events {
		if name := strings.TrimPrefix(e.Get("type").Str, "response."); len(got) == 0 || got[len(got)-1] != name {
			got = append(got, name)
		}
	}
	if got, want := strings.Join(got, " "), strings.Join(strings.Fields(want), " "); got != want {
		t.Errorf("the events are\n%s, want\n%s", got, want)
	}
}

var varying = regexp.MustCompile(`[A-Z2-7]{26}|"seed":\d+|"created_at":\d+`)

// withoutIDs removes the ids and the time from a reply.
func withoutIDs(document string) string {
	return varying.ReplaceAllString(strings.TrimSpace(document), "")
}

func TestDialectsAgreeOnPromptAndUsage(t *testing.T) {
	e := engineSaying(qwenBlocks, eos)
	r := start(t, e, withQwenTemplate(t))
	const about = `"name":"weather","description":"Is it <5°?"`
	byChat := r.postOK(chatPath, `{"reasoning_effort":"low","tools":[{"type":"function","function":{`+about+`,"parameters":`+weatherSchema+`}}],"messages":[
		{"role":"system","content":"Be brief."},{"role":"user","content":"hi"},
		{"role":"assistant","reasoning":"Hm.","content":"Wait.",
		"tool_calls":[{"id":"a","function":{"name":"weather","arguments":"{\"days\":1}"}}]},
		{"role":"tool","tool_call_id":"a","content":"Sun."},{"role":"user","content":"More."}]}`)
	want, u := e.lastPrompt(r), gjson.Get(byChat, "usage")
	prompt := len(want)
	cached := len(want) / 2
	reply := strconv.Itoa(len(qwenBlocks) + 1)
	expect(t, u.Raw, "prompt_tokens", strconv.Itoa(prompt), "completion_tokens", reply)

	expect(t, r.postOK(responsesPath, `{"reasoning":{"effort":"low"},"tools":[{"type":"function",`+about+`,"parameters":`+weatherSchema+`}],
		"instructions":"Be brief.","input":[{"role":"user","content":[{"type":"input_text","text":"hi"}]},
		{"type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"Hm."}]},{"role":"assistant",
		"content":"Wait."},
		{"type":"function_call","call_id":"a","name":"weather","arguments":"{\"days\":1}"},
		{"type":"function_call_output","call_id":"a","output":"Sun."},{"role":"user","content":"More."}]}`),
		"usage.input_tokens", strconv.Itoa(prompt), "usage.input_tokens_details.cached_tokens", strconv.Itoa(cached),
		"usage.output_tokens", reply, "usage.total_tokens", u.Get("total_tokens").Raw,
		"usage.output_tokens_details.reasoning_tokens", u.Get("completion_tokens_details.reasoning_tokens").Raw)
	if got := e.lastPrompt(r); got != want {
		t.Errorf("the prompt of a response is\n%s\nwant\n%s", got, want)
	}

	message := `{"output_config":{"effort":"low"},"tools":[{` + about + `,"input_schema":` + weatherSchema + `}],
		"system":[{"type":"text","text":"Be brief.","cache_control":{"type":"ephemeral"}}],
		"messages":[{"role":"user","content":"hi"},
		{"role":"assistant","content":[{"type":"thinking","thinking":"Hm.","signature":"x"},
		{"type":"text","text":"Wait."},
			{"type":"tool_use","id":"a","name":"weather","input":{"days":1}}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":[{"type":"text","text":"Sun."}]},
		{"type":"text","text":"More."}]}]}`
	expect(t, r.postOK(messagesPath, message), "usage.input_tokens", strconv.Itoa(prompt-cached),
		"usage.cache_read_input_tokens", strconv.Itoa(cached), "usage.output_tokens", reply,
		"usage.output_tokens_details.thinking_tokens", u.Get("completion_tokens_details.reasoning_tokens").Raw)
	if got := e.lastPrompt(r); got != want {
		t.Errorf("the prompt of a message is\n%s\nwant\n%s", got, want)
	}
	expect(t, r.postOK(messagesPath+"/count_tokens", message), "input_tokens", strconv.Itoa(prompt))
}
