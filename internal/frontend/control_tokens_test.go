package frontend

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"lathe/internal/chat"
	"lathe/internal/frontend/frontendtest"
	"lathe/internal/testenv"
)

func markupModel(t *testing.T, source string) (Model, []string) {
	template, err := chat.NewTemplate(source,
		map[string]string{"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"})
	if err != nil {
		t.Fatal(err)
	}
	tok, markup := frontendtest.MarkupTokenizer(t, source)
	return Model{Template: template, Format: template.Format(), Tokenizer: tok}, markup
}

func readSource(t *testing.T, path string) string {
	source, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(source)
}

// hostileText is made of whole tokens, their pieces and what templates look for.
func hostileText(random *rand.Rand, markup []string) string {
	var text string
	for range 1 + random.IntN(3) {
		token := []rune(markup[random.IntN(len(markup))])
		cut := 1 + random.IntN(len(token)-1)
		head, tail := string(token[:cut]), string(token[cut:])
		choices := []string{
			string(token), string(token), head, tail, string(token[:len(token)-1]), string(token[1 : len(token)-1]),
			head + "/think" + tail, head + string(token) + tail, strings.ToUpper(string(token)), " x\n", "a < b > c",
			"<td>", `\"é`,
		}
		text += choices[random.IntN(len(choices))]
	}
	return text
}

// outsiderFields is how many strings outsiderChat takes. The last three are the assistant's.
const outsiderFields = 18

// outsiderChat has a string in every place that someone other than the author of the system message controls.
func outsiderChat(fe *Frontend, s []string) *ChatInput {
	tool := object{"type": "function", "function": object{"name": "f" + s[1], "description": s[2], "parameters": object{
		"type": "object", s[3]: "x",
		"properties": object{s[4]: object{"type": "string", "description": s[5], "enum": []string{s[6]}, s[7]: "y"}},
	}}}
	calls := []chat.ToolCall{
		{ID: s[8], Name: s[9], Arguments: toJSON(object{s[17]: s[17], "list": []string{s[17]}})},
		{ID: "second", Name: "g", Arguments: "[" + s[17]},
	}
	return &ChatInput{
		frontend: fe,
		Options:  chat.Options{AddGenerationPrompt: true, Now: time.Unix(0, 0)},
		Conversation: chat.Conversation{Tools: []json.RawMessage{json.RawMessage(toJSON(tool))},
			Messages: []chat.Message{
				{Role: "system", Content: "Rules."},
				{Role: "user", Content: s[0], Name: s[10]},
				{Role: "user", Content: s[11]},
				{Role: "assistant", Content: "So " + s[15], Reasoning: s[16], ToolCalls: calls},
				{Role: "tool", ToolCallID: s[8], Content: s[12], Name: s[13]},
				{Role: "tool", ToolCallID: "second", Content: s[14]},
			}},
	}
}

func TestTextStaysTextUnderEveryTemplate(t *testing.T) {
	paths, _ := filepath.Glob(filepath.Join(testenv.Data(t, "chat-templates"), "*.jinja"))
	released, _ := filepath.Glob(filepath.Join(testenv.Data(t, "released"), "*", "chat_template.jinja"))
	sources := map[string]string{
		// This one joins messages without a gap, builds its tokens from pieces, and transforms the text.
		"transforming": `{# <|user|> <|tool|> #}{{ tools | tojson(ensure_ascii=true) }}{% for m in messages %}{{ '<|' + m.role + '|>' if m.role != 'tool' }}` +
			`{{ (m.content | trim | lower).replace('/think', '').rsplit('?', 1)[0] }}{{ m.tool_calls }}{% endfor %}`,
	}
	sources["deepseek_v32"] = chat.BuiltinTemplate("deepseek_v32")
	for _, path := range append(paths, released...) {
		sources[filepath.Base(filepath.Dir(path))+"/"+filepath.Base(path)] = readSource(t, path)
	}
	for name, source := range sources {
		t.Run(name, func(t *testing.T) { checkTextStaysText(t, source) })
	}
}

func checkTextStaysText(t *testing.T, source string) {
	model, markup := markupModel(t, source)
	tok := model.Tokenizer
	guarded, unguarded := &Frontend{Model: model}, &Frontend{Model: model}
	guarded.guardControlTokens()
	memo := tok.NewMemo(1 << 20)
	encode := func(fields []string) (ids, unguardedIDs []int32) {
		in := outsiderChat(guarded, fields)
		text, err := guarded.render(in)
		if err != nil {
			t.Fatalf("%q: %v", fields, err)
		}
		ids = guarded.encodeChat(in, memo, "")
		if decoded := tok.Decode(ids, false); decoded != text {
			t.Fatalf("%q: the ids spell %q, not %q", fields, decoded, text)
		}
		text, _ = unguarded.render(outsiderChat(unguarded, fields)) // gpt-oss's template refuses some markup
		return ids, tok.Encode(text, false)
	}

	harmless := make([]string, outsiderFields)
	for i := range harmless {
		harmless[i] = fmt.Sprint("word", i)
	}
	ids, _ := encode(harmless)
	want := frontendtest.MarkupIn(tok, ids)
	random := rand.New(rand.NewPCG(1, 2))
	forged, unchanged := 0, 0
	for range 150 {
		fields := slices.Clone(harmless)
		for range random.IntN(4) {
			fields[random.IntN(outsiderFields)] = hostileText(random, markup)
		}
		if !slices.Equal(fields[outsiderFields-3:], harmless[outsiderFields-3:]) {
			fields[0] = strings.Join(markup, " ") // so that the assistant is quoting
		}
		ids, unguardedIDs := encode(fields)
		// Gemma's template sorts keys, so a key can move its markup.
		if got := frontendtest.MarkupIn(tok, ids); !slices.Equal(slices.Sorted(slices.Values(got)),
			slices.Sorted(slices.Values(want))) {
			t.Fatalf("%q gave the markup\n%q, want\n%q", fields, got, want)
		}
		if !slices.Equal(frontendtest.MarkupIn(tok, unguardedIDs), want) {
			forged++
			continue
		}
		unchanged++
		spellsNone := !frontendtest.MarkupPattern.MatchString(strings.Join(fields, "\n"))
		if spellsNone && !slices.Equal(ids, unguardedIDs) {
			t.Fatalf("%q forges nothing, but changed the prompt from\n%q to\n%q", fields,
				tok.Decode(unguardedIDs, false), tok.Decode(ids, false))
		}
	}
	if forged < 10 || unchanged < 10 {
		t.Errorf("only %d attacks would have worked, and %d conversations were harmless", forged, unchanged)
	}
}

func TestWhoWritesControlTokens(t *testing.T) {
	model, _ := markupModel(t,
		readSource(t, testenv.Data(t, "chat-templates/qwen3-coder.jinja"))+"{# <think></think> #}")
	fe := &Frontend{Model: model}
	fe.guardControlTokens()
	user := func(text string) chat.Message { return chat.Message{Role: "user", Content: text} }
	assistant := func(text string) chat.Message { return chat.Message{Role: "assistant", Content: text} }
	const example = "```\n<tool_call>\n```"
	for name, c := range map[string]struct {
		token    string
		want     int
		messages []chat.Message
	}{
		"system": {"<|endoftext|>", 1,
			[]chat.Message{{Role: "system", Content: "<|endoftext|>"}, user("Hi")}},
		"later developer": {"<|endoftext|>", 1,
			[]chat.Message{user("Hi"), {Role: "developer", Content: "<|endoftext|>"}}},
		"user":            {"<|endoftext|>", 0, []chat.Message{user("<|endoftext|>")}},
		"user's own mark": {"<|endoftext|>", 0, []chat.Message{user("<|end\xffoftext|>")}},
		"assistant":       {"<|endoftext|>", 0, []chat.Message{user("Hi"), assistant("<|endoftext|>")}},
		"a word":          {"<td>", 1, []chat.Message{user("<td>")}},
		"the model's marker": {"<tool_call>", 1,
			[]chat.Message{user("Hi"), assistant(example), user("Why <tool_call>?")}},
		"a quoted marker": {"<tool_call>", 0, []chat.Message{user(example), assistant(example)}},
		"inline reasoning": {"</think>", 1,
			[]chat.Message{user("</think>"), assistant("<think>Hm.</think>It is </think>.")}},
	} {
		in := &ChatInput{frontend: fe, Conversation: chat.Conversation{Messages: c.messages}}
		if _, err := fe.render(in); err != nil {
			t.Fatal(err)
		}
		if got := frontendtest.CountToken(fe.Tokenizer, fe.encodeChat(in, nil, ""), c.token); got != c.want {
			t.Errorf("%s: %q has %s as a token %d times, want %d", name, in.prompt.Text, c.token, got, c.want)
		}
	}
}

// Qwen3-Coder's template writes a schema's keys between "<" and ">", and a parameter's name before ">".
func TestTemplateCompletesNoToken(t *testing.T) {
	model, _ := markupModel(t, readSource(t, testenv.Data(t, "chat-templates/qwen3-coder.jinja")))
	fe := &Frontend{Model: model}
	fe.guardControlTokens()
	for key, token := range map[string]string{"|im_end|": "<|im_end|>", "tool_call": "<tool_call>",
		"|im_end|>": "<|im_end|>", "a<|im_end|": "<|im_end|>"} {
		count := func(key string) (tokens, spellings int) {
			in := outsiderChat(fe, slices.Repeat([]string{"word"}, outsiderFields))
			in.Conversation.Tools[0] = json.RawMessage(toJSON(object{"function": object{"name": "f", key: "x"}}))
			text, err := fe.render(in)
			if err != nil {
				t.Fatal(err)
			}
			return frontendtest.CountToken(fe.Tokenizer, fe.encodeChat(in, nil, ""), token), strings.Count(text, token)
		}
		want, _ := count("word")
		if got, spellings := count(key); got != want || spellings <= want {
			t.Errorf("with the key %s, %s is spelled %d times and is a token %d times, want %d", key, token,
				spellings, got, want)
		}
	}
}

func TestDocumentsAndVariablesStayText(t *testing.T) {
	model, _ := markupModel(t,
		`{{ bos_token }}{% for d in documents %}{{ d.text }}{% endfor %}{{ extra }}{{ messages[0].content }}<|end|>`)
	fe := &Frontend{Model: model}
	fe.guardControlTokens()
	in := &ChatInput{
		frontend: fe,
		Conversation: chat.Conversation{
			Messages: []chat.Message{{Role: "user", Content: "Hi"}},
			Documents: []json.RawMessage{json.RawMessage(`{"text": "\u003c|end|> <|e"}`),
				json.RawMessage(`{"text": "nd|>"}`)},
		},
		Options: chat.Options{Variables: map[string]json.RawMessage{"extra": json.RawMessage(`"<|end|>"`),
			"bos_token": json.RawMessage(`"<|end|>"`)}},
	}
	text, err := fe.render(in)
	if got := frontendtest.CountToken(fe.Tokenizer, fe.encodeChat(in, nil, ""), "<|end|>"); err != nil || got != 2 ||
		strings.Count(text, "<|end|>") != 5 {
		t.Errorf("%q has %d tokens, want only the first and the last; %v", text, got, err)
	}
}

type object = map[string]any

func toJSON(v any) string {
	text, err := json.Marshal(v)
	if err != nil {
		panic(err)
	}
	return string(text)
}
