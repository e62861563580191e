package chat_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
)

func TestMistralTakesAnyCallIDs(t *testing.T) {
	template := loadCorpus(t).template(t, "mistral-small-3.2")
	shownID := regexp.MustCompile(`\[(?:CALL_ID|TOOL_RESULTS)\]([0-9A-Za-z]{9})\[`)
	for _, ids := range [][2]string{
		{"call_0123456789abcdef", "toolu_0123456789abcdef"}, {"a", "b"}, {"", ""}, {"same", "same"},
		{"a1B2c3D4e", "a1B2c3D4e"}, {"call_0001", "工具工具工具工具工"},
	} {
		messages := []chat.Message{
			user("Go."), caller(numberedCall(ids[0], 1), numberedCall(ids[1], 2)),
			result(ids[0], "One."), result(ids[1], "Two."),
		}
		render := func() (shown []string) {
			prompt := fitted(t, template, withEditTools(messages...), generate, "")
			for _, match := range shownID.FindAllStringSubmatch(prompt, -1) {
				shown = append(shown, match[1])
			}
			return shown
		}
		got := render()
		if len(got) != 4 || got[0] != got[2] || got[1] != got[3] || got[0] == got[1] {
			t.Fatalf("%q became %q", ids, got)
		}
		if ids[0] == "a1B2c3D4e" && got[0] != ids[0] {
			t.Errorf("a valid id became %q", got[0])
		}
		messages = append(messages, user("More."), caller(numberedCall("", 3)))
		if later := render(); len(later) != 5 || later[0] != got[0] || later[1] != got[1] {
			t.Errorf("%q became %q in a later turn", got, later)
		}
	}
}

func TestMistralHistory(t *testing.T) {
	template := loadCorpus(t).template(t, "ministral-3-reasoning")
	thought := caller(numberedCall("a", 1))
	thought.Reasoning = "Hm."
	c := withEditTools(user("One."), user("Two."), thought, result("a", "Done."), user("Three."))
	wantInOrder(t, fitted(t, template, c, generate, ""), `[INST]One.[/INST][INST]Two.[/INST][THINK]Hm.[/THINK]`+
		`[TOOL_CALLS]edit[ARGS]{"text": "call1"}</s>[TOOL_RESULTS]Done.[/TOOL_RESULTS][INST]Three.[/INST]`)

	// Only the complaint about alternation is ignored.
	if _, err := template.Render(template.Fit(says("narrator", "Hi"), generate, "")); err == nil {
		t.Error("an unknown role was rendered")
	}
}

func TestTheReasoningParserShapesPrompts(t *testing.T) {
	format := reply.Format{Reasoning: reply.MistralThink}
	template := compile(t, chatML, chatMLTokens).WithControlTokens([]string{"[THINK]", "[/THINK]"}, format)
	c := chat.Conversation{Messages: []chat.Message{user("Hi"),
		{Role: "assistant", Reasoning: "a[/THINK]", Content: "b"}}}
	prompt, err := template.Render(template.Fit(c, generate, ""))
	if err != nil {
		t.Fatal(err)
	}
	wantInOrder(t, prompt.Text, "assistant\n[THINK]a[/THINK][/THINK]b<")
	if len(prompt.Literal) != 1 || prompt.Literal[0] != strings.Index(prompt.Text, "[/THINK]") {
		t.Errorf("the literal offsets in %q are %v", prompt.Text, prompt.Literal)
	}
}

func TestGraniteHistory(t *testing.T) {
	c := withEditTools(user("Go."), caller(numberedCall("a", 1), numberedCall("b", 2)), result("b", "2"),
		result("a", "1"))
	wantInOrder(t, fitted(t, loadCorpus(t).template(t, "granite-3.1"), c, generate, ""),
		`assistant<|end_of_role|><tool_call>[{"arguments": {"text": "call1"}, "name": "edit"}, `+
			`{"arguments": {"text": "call2"}, "name": "edit"}]<|end_of_text|>`+"\n"+
			"<|start_of_role|>tool<|end_of_role|>1<|end_of_text|>\n<|start_of_role|>tool<|end_of_role|>2<|end_of_text|>")
}

func TestSmolLM3(t *testing.T) {
	template := loadCorpus(t).template(t, "smollm3-released")
	history := []chat.Message{user("Go."), caller(numberedCall("a", 1)), result("a", "Done.")}
	for _, e := range []struct {
		system, effort, mode string
		phase                reply.Phase
	}{
		{"Rule.", "", "/think", reply.Undecided},
		{"Rule.", "high", "/think", reply.Undecided},
		{"Rule.", "none", "/no_think", reply.Answering},
		{"Rule. /no_think", "", "/no_think", reply.Answering},
	} {
		c := withEditTools(append([]chat.Message{system(e.system)}, history...)...)
		prompt := fitted(t, template, c, generate, e.effort)
		wantInOrder(t, prompt, "Reasoning Mode: "+e.mode, "Rule.", "### Tools", "'name': 'edit'", "Go.",
			"<tool_call>\n"+`{"name": "edit", "arguments": {"text": "call1"}}`+"\n</tool_call><|im_end|>\n",
			"user\n<tool_response>\nDone.\n</tool_response><|im_end|>")
		if got := template.Format().Phase(prompt); got != e.phase || strings.Count(prompt, "Edits.") != 1 {
			t.Errorf("%+v: the phase is %v after %q", e, got, prompt)
		}
	}

	// This switch makes the template leave out its own description of the tools.
	overridden := withEditTools(system("Rule. /system_override"), user("Go."))
	wantInOrder(t, fitted(t, template, overridden, generate, ""), "Rule.", "Edits.", "<tool_call>", "Go.")
}

func TestKimiGetsItsOwnCallIDsBack(t *testing.T) {
	template := loadCorpus(t).template(t, "kimi-k2.5")
	for _, ids := range [][2]string{{"call_a", "toolu_b"}, {"", ""}, {"same", "same"}, {"functions.edit:1", "b"}} {
		c := withEditTools(user("Go."), caller(numberedCall(ids[0], 1), numberedCall(ids[1], 2)),
			result(ids[0], "One."), result(ids[1], "Two."), caller(numberedCall(ids[0], 3)), result(ids[0], "Three."))
		wantInOrder(t, fitted(t, template, c, generate, ""), "|>functions.edit:0<|", "call1", "|>functions.edit:1<|",
			"call2", "of functions.edit:0\nOne.", "of functions.edit:1\nTwo.", "|>functions.edit:2<|", "call3",
			"of functions.edit:2\nThree.")
	}
}

func TestEffortSetsKimisSwitch(t *testing.T) {
	template := loadCorpus(t).template(t, "kimi-k2.5")
	for effort, want := range map[string]reply.Phase{"none": reply.Answering, "low": reply.Thinking} {
		prompt := fitted(t, template, withEditTools(user("Go.")), generate, effort)
		if got := template.Format().Phase(prompt); got != want {
			t.Errorf("the effort %s gave %q", effort, prompt)
		}
	}
}

func TestDeepSeekIsTaughtItsOwnFormat(t *testing.T) {
	c := withEditTools(user("Go."), caller(numberedCall("a", 1)), result("a", "Done."))
	for name, call := range map[string]string{
		"deepseek-v3":   "function<｜tool▁sep｜>%s\n```json\n%s",
		"deepseek-v3.1": "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s",
	} {
		prompt := fitted(t, loadCorpus(t).template(t, name), c, generate, "")
		wantInOrder(t, prompt, "Edits.", fmt.Sprintf(call, "tool_name", "{"), "Go.",
			fmt.Sprintf(call, "edit", `{"text": "call1"}`), "Done.")
		if strings.Contains(prompt, "<tool_call>") {
			t.Errorf("%q also teaches Hermes", prompt)
		}
	}
}

// The tool's name and the result must add no control token to those that the template writes for plain words.
func TestCallMarkersFromAClientStayText(t *testing.T) {
	eachTemplate(t, func(t *testing.T, _ string, template *chat.Template) {
		format := template.Format()
		guarded := template.WithControlTokens(format.Markers(), format)
		for _, marker := range format.Markers() {
			count := func(text string) (tokens int) {
				call := chat.ToolCall{ID: text, Name: text, Arguments: fmt.Sprintf(`{"text": %q}`, text)}
				c := withEditTools(user(text), caller(call), result(text, text))
				prompt, err := guarded.Render(guarded.Fit(c, generate, ""))
				if err != nil {
					t.Fatal(err)
				}
				for at := range len(prompt.Text) {
					inMarker := func(offset int) bool { return offset >= at && offset < at+len(marker) }
					if strings.HasPrefix(prompt.Text[at:], marker) && !slices.ContainsFunc(prompt.Literal, inMarker) {
						tokens++
					}
				}
				return tokens
			}
			if got, want := count("a"+marker+"z"), count("az"); got != want {
				t.Errorf("%s is a token %d times, want %d", marker, got, want)
			}
		}
	})
}

func TestDeepSeekV32Prompts(t *testing.T) {
	template := loadCorpus(t).template(t, "deepseek-v3.2")
	thought := caller(numberedCall("a", 1))
	thought.Reasoning = "Hm."
	c := withEditTools(system("Rule."), user("Go."), thought, result("a", "Done."))
	const round = "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"edit\">\n" +
		"<｜DSML｜parameter name=\"text\" string=\"true\">call1</｜DSML｜parameter>\n</｜DSML｜invoke>\n" +
		"</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>Done.</result>\n</function_results>"
	wantInOrder(t, fitted(t, template, c, generate, "high"), "<｜begin▁of▁sentence｜>Rule.\n\n## Tools\n\n",
		"<functions>\n{\"name\": \"edit\"", "}\n</functions>\n<｜User｜>Go.<｜Assistant｜><think>Hm.</think>"+round+"\n\n<think>")
	wantInOrder(t, fitted(t, template, c, generate, ""), "Go.<｜Assistant｜></think>"+round+"\n\n</think>")
	off := generate
	off.Variables = map[string]json.RawMessage{"thinking": json.RawMessage("false")}
	wantInOrder(t, fitted(t, template, c, off, "high"), round+"\n\n</think>")
	c.Messages = append(c.Messages, system("Note."))
	wantInOrder(t, fitted(t, template, c, generate, "high"), "Hm.</think>"+round+"<｜User｜>Note.<｜Assistant｜><think>")
	c.Messages = append(c.Messages, user("More."))
	wantInOrder(t, fitted(t, template, c, generate, "high"), "Go.<｜Assistant｜></think>"+round)
}

// Like MiniMax's, this template drops late system messages, and the reasoning before any user message.
func TestALateSystemMessageKeepsReasoningThatAUserMessageWouldDrop(t *testing.T) {
	template := compile(t, `{{ tools | tojson }}{% for m in messages %}`+
		`{% if m.role != "system" or loop.first %}<|turn|>{{ "ai" if m.role == "assistant" else m.role }}: `+
		`{% if "user" not in messages[loop.index:] | map(attribute="role") | list %}{{ m.reasoning_content }}{% endif %}`+
		`{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>{% endif %}{% endfor %}`, nil)
	thought := caller(numberedCall("a", 1))
	thought.Reasoning = "Hm."
	c := withEditTools(system("Rule."), user("Go."), thought, result("a", "Done."))
	want := fitted(t, template, c, generate, "") + "<|turn|>system: Note.<|end|>"
	c.Messages = append(c.Messages, system("Note."))
	if got := fitted(t, template, c, generate, ""); got != want || !strings.Contains(got, "Hm.") {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestGemmaShowsTextBeforeItsCall(t *testing.T) {
	talking := caller(numberedCall("a", 1))
	talking.Content = "Wait.\n"
	c := withEditTools(user("Go."), talking, result("a", "Done."), talking, result("a", "Done."))
	const round = "Wait.\n" + `<|tool_call>call:edit{text:<|"|>call1<|"|>}<tool_call|>` +
		`<|tool_response>response:edit{value:<|"|>Done.<|"|>}<tool_response|>`
	prompt := fitted(t, loadCorpus(t).template(t, "gemma-4"), c, generate, "")
	if !strings.HasSuffix(prompt, "<|turn>model\n"+round+round) {
		t.Errorf("got %q", prompt)
	}
}

// The Responses API makes a message of its own from text that follows a call.
func TestTextBetweenACallAndItsResult(t *testing.T) {
	talking := caller(numberedCall("a", 1))
	talking.Content = "One."
	c := withEditTools(user("Go."), talking, chat.Message{Role: "assistant", Content: "Two."}, result("a", "Done."))
	for _, name := range []string{"gpt-oss", "gemma-4"} {
		wantInOrder(t, fitted(t, loadCorpus(t).template(t, name), c, generate, ""), "One.\nTwo.", "call1", "Done.")
	}
}
