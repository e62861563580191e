package chat_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"lathe/internal/chat"
)

// withImagesMarked returns the prompt, with each image's number in braces around what the template wrote for it.
func withImagesMarked(template *chat.Template, o chat.Options, messages ...chat.Message) (string, error) {
	rendered, err := template.Render(template.Fit(withEditTools(messages...), o, ""))
	prompt := rendered.Text
	for _, s := range slices.Backward(rendered.Images) {
		prompt = fmt.Sprintf("%s{%d%s}%s", prompt[:s.From], s.Image, prompt[s.From:s.To], prompt[s.To:])
	}
	return prompt, err
}

func TestPublishedTemplatesShowImages(t *testing.T) {
	const qwen = "<|vision_start|><|image_pad|><|vision_end|>"
	c := loadCorpus(t)
	for name, written := range map[string]string{"qwen3.5": qwen, "qwen3.6": qwen, "qwen3.8": qwen,
		"glm-5.2": "<|begin_of_image|><|image|><|end_of_image|>"} {
		conversation := func(image func(int) string) []chat.Message {
			return []chat.Message{
				user(" Is " + image(0) + image(1) + " like " + written + "?\n"),
				{Role: "assistant", Reasoning: "Look.", ToolCalls: editCalls},
				result("a", image(2)+" \n"), result("b", "Here: "+image(3)), system("Go on."),
				{Role: "assistant", Content: "No."}, user("\n" + image(4)),
			}
		}
		template := c.template(t, name)
		got, err := withImagesMarked(template, generate, conversation(chat.Image)...)
		want, _ := withImagesMarked(template, generate,
			conversation(func(i int) string { return fmt.Sprintf("{%d%s}", i, written) })...)
		if got != want || err != nil {
			t.Errorf("%s: %v\n got %q\nwant %q", name, err, got, want)
		}

		request, o := template.Fit(withEditTools(conversation(chat.Image)...), generate, "")
		rendered, _ := template.Render(request, o)
		prompt := rendered.Text
		if kept := template.StablePrefixLen(request, o, prompt); kept < strings.LastIndex(prompt,
			written)+len(written) {
			t.Errorf("%s keeps only %q", name, prompt[:kept])
		}
		got, err = withImagesMarked(template, chat.Options{ContinueFinalMessage: true}, user("Is "+chat.Image(0)+" a"))
		if !strings.HasSuffix(got, "Is {0"+written+"} a") {
			t.Errorf("%s continues %q, %v", name, got, err)
		}
	}
}

// imageTemplate shows images in some of the messages, which it takes in some order.
func imageTemplate(t *testing.T, messages, condition string) *chat.Template {
	return compile(t, `{{ tools }}{% for m in `+messages+` %}[{{ m.role }}]{% for c in m.tool_calls or [] %}{{ c.function.name }} {% endfor %}`+
		`{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}`+
		`{% if p.type == 'text' %}{{ p.text }}{% elif `+condition+` %}@{% endif %}{% endfor %}{% endif %}{% endfor %}`,
		nil)
}

func TestImagesFollowTheirMessages(t *testing.T) {
	messages := []chat.Message{
		user("Q"), {Role: "assistant", ToolCalls: editCalls}, result("a", "A"+chat.Image(0)),
		result("b", chat.Image(1)+"B"), user(chat.Image(2)),
	}
	for template, want := range map[*chat.Template]string{
		imageTemplate(t, "messages[::-1]", "true"): "[user]{2@}[tool]{1@}B[tool]A{0@}",
		imageTemplate(t, "messages",
			"m.role == 'user'"): "[tool]A[Image 1 follows in the next user message.][tool][Image 2 follows in the next user message.]B" +
			"[user]Image 1 of the tool results: {0@}\nImage 2 of the tool results: {1@}[user]{2@}",
	} {
		if got, err := withImagesMarked(template, generate, messages...); !strings.Contains(got, want) {
			t.Errorf("got %q, %v\nwant %q", got, err, want)
		}
	}
}

func TestNoImageIsLost(t *testing.T) {
	c, image := loadCorpus(t), chat.Image(7)
	for _, test := range []struct {
		template *chat.Template
		role     string
		messages []chat.Message
	}{
		{c.template(t, "qwen3.8"), "system", []chat.Message{system(image), user("Q")}},
		{c.template(t, "qwen3.8"), "system", []chat.Message{user("Q"), system(image)}},
		{c.template(t, "qwen3.5"), "assistant",
			[]chat.Message{user("Q"), {Role: "assistant", Content: "<think>" + image + "</think>A"}, user("Q")}},
		{c.template(t, "qwen3"), "user", []chat.Message{user(image)}},
		{imageTemplate(t, "messages[-1:]", "true"), "user", []chat.Message{user(image), user("Q")}},
	} {
		prompt, err := withImagesMarked(test.template, generate, test.messages...)
		if e, ok := errors.AsType[*chat.ImageError](err); !ok || *e != (chat.ImageError{Image: 7, Role: test.role}) {
			t.Errorf("%v gave %q, %v", test.messages, prompt, err)
		}
	}
}

func TestATemplateSeesThatAMessageStartsWithAnImage(t *testing.T) {
	template, err := chat.NewTemplate(`{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}`+
		`{{ m.content[0].type }}:{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}`+
		`{% endif %};{% endfor %}`, nil)
	if err != nil {
		t.Fatal(err)
	}
	conversation := chat.Conversation{Messages: []chat.Message{
		user(chat.Image(0) + chat.Image(1) + "a"), {Role: "assistant", Content: "b"}, user("<image>" + chat.Image(2)),
	}}
	got, err := template.Render(conversation, generate)
	want := []chat.ImageRange{{Image: 0, From: 6, To: 13}, {Image: 1, From: 13, To: 20}, {Image: 2, From: 36, To: 43}}
	if err != nil || got.Text != "image:<image><image>a;b;text:<image><image>;" || !slices.Equal(got.Images, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}
