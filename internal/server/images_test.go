package server

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/server/intake"
)

const (
	placeholder = firstWord // ab!
	countPath   = messagesPath + "/count_tokens"
)

// imageTemplate is like Qwen's, but puts tools' results in the order of their ids, as GLM's may.
const imageTemplate = `{% macro show(m) %}[{{ m.role[0] }}]{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}` +
	`{% if p.type == 'text' %}{{ p.text }}{% elif m.role == 'system' %}{{ raise_exception('no') }}{% else %}(ab!){% endif %}{% endfor %}{% endif %}{% endmacro %}` +
	`{% for m in messages if m.role != 'tool' %}{{ show(m) }}{% for c in m.tool_calls or [] %}{{ c.function.name }}` +
	`{% for r in messages if r.tool_call_id == c.id %}{{ show(r) }}{% endfor %}{% endfor %}{% endfor %}[a]{% if add_generation_prompt %}?{% endif %}`

// A fakeImage has a token for each byte of its file. A file that starts with X has a bad header, and a file
// that ends with X has bad pixels.
type fakeImage string

func (fakeImage) Digest() (none [32]byte)     { return none }
func (f fakeImage) Grid() (rows, columns int) { return 1, len(f) }

func (fakeImage) Open(context.Context) (func([]float32, int), error) { return nil, nil }

// withVision makes the test model take fakeImages, and counts in decoded how many it decodes.
func withVision(t testing.TB, decoded *atomic.Int32, domains ...string) serverOption {
	template, err := chat.NewTemplate(imageTemplate, nil)
	if err != nil {
		t.Fatal(err)
	}
	return func(_ *Server, m *frontend.Model) {
		m.Template = template
		m.WantsStablePrefix = true
		m.Vision = &frontend.Vision{Token: placeholder, MaxImages: 4, Domains: domains,
			Layout: func(file []byte) (int, []string, error) {
				if len(file) == 0 || file[0] == 'X' {
					return 0, nil, errors.New("bad header")
				}
				return len(file), nil, nil
			},
			Prepare: func(_ context.Context, _ string, file []byte) ([]engine.Image, error) {
				decoded.Add(1)
				if file[len(file)-1] == 'X' {
					return nil, errors.New("bad pixels")
				}
				return []engine.Image{fakeImage(file)}, nil
			},
		}
	}
}

// promptWithImages returns a request's prompt with each image's file in place of its placeholders.
// A placeholder that belongs to no image shows as #.
func promptWithImages(t *testing.T, r engine.Request) string {
	t.Helper()
	text := make([]byte, len(r.Prompt))
	end := 0 // of the previous image
	for i, id := range r.Prompt {
		text[i] = byte(id)
		if id == placeholder {
			text[i] = '#'
		}
	}
	for _, p := range r.Images {
		file := p.Image.(fakeImage)
		if p.At < end || string(text[p.At:p.At+len(file)]) != strings.Repeat("#", len(file)) {
			t.Fatalf("%q cannot be at %d in %q", file, p.At, text)
		}
		end = p.At + copy(text[p.At:], file)
	}
	return string(text)
}

func base64Of(file string) string { return base64.StdEncoding.EncodeToString([]byte(file)) }
func dataURL(file string) string  { return "data:image/png;base64," + base64Of(file) }
func chatImage(url string) string {
	return fmt.Sprintf(`{"type":"image_url","image_url":{"url":%q,"detail":"low"}}`, url)
}
func inputImage(url string) string { return fmt.Sprintf(`{"type":"input_image","image_url":%q}`, url) }
func imageBlock(file string) string {
	return fmt.Sprintf(`{"type":"image","source":{"type":"base64","media_type":"image/png","data":%q}}`, base64Of(file))
}
func textOf(text string) string { return fmt.Sprintf(`{"type":"text","text":%q}`, text) }

// userRequest returns a body that every dialect takes, with one message from the user.
func userRequest(fields string, parts ...string) string {
	messages := `[{"role":"user","content":[` + strings.Join(parts, ",") + `]}]`
	return `{` + fields + `"messages":` + messages + `,"input":` + messages + `}`
}

func TestImagesTakeTheirPlacesInEveryDialect(t *testing.T) {
	e, decoded := engineSaying("Yes.", eos), new(atomic.Int32)
	r := start(t, e, withVision(t, decoded))
	const want = "[u]Is\n(ab!)(ONE)or(TWOO)[a]f[t]ab!(THREE)g[t](4)[a]?"
	chatBody := `{"n":2,"return_token_ids":true,"messages":[{"role":"user","content":[` + textOf("Is") + "," + textOf("(ab!)") + "," + chatImage(dataURL("ONE")) + "," + textOf("or") +
		`,{"type":"image_url","image_url":"` + dataURL("TWOO") + `"}]},
		{"role":"assistant","tool_calls":[{"id":"1","function":{"name":"f"}},{"id":"2","function":{"name":"g"}}]},
		{"role":"tool","tool_call_id":"2","content":[` + chatImage(dataURL("4")) + `]},
		{"role":"tool","tool_call_id":"1","content":[` + textOf("ab!") + "," + chatImage(dataURL("THREE")) + `]}]}`
	responsesBody := `{"input":[{"role":"user","content":[` + textOf("Is\n(ab!)") + "," + inputImage(dataURL("ONE")) + "," + textOf("or") + "," + inputImage(dataURL("TWOO")) + `]},
		{"type":"function_call","call_id":"1","name":"f"},{"type":"custom_tool_call","call_id":"2","name":"g"},
		{"type":"custom_tool_call_output","call_id":"2","output":[` + inputImage(dataURL("4")) + `]},
		{"type":"function_call_output","call_id":"1","output":[` + textOf("ab!") + "," + inputImage(dataURL("THREE")) + `]}]}`
	messagesBody := `{"messages":[{"role":"user","content":[` + textOf("Is\n(ab!)") + "," + imageBlock("ONE") +
		`,{"type":"document","source":{"type":"content","content":[` + textOf("or") + "," + imageBlock("TWOO") + `]}}]},
		{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f"},
		{"type":"tool_use","id":"2","name":"g"}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"2","content":[` + imageBlock("4") + `]},
		{"type":"tool_result","tool_use_id":"1","content":[` + textOf("ab!") + "," + imageBlock("THREE") + `]}]}]}`

	count := fmt.Sprint(len(want))
	expect(t, r.postOK(countPath, messagesBody), "input_tokens", count)
	tokens := gjson.Get(r.postOK("/tokenize", chatBody), "tokens").Raw
	expect(t, r.postOK(chatPath+"/render", chatBody), "token_ids", tokens)
	if decoded.Load() != 0 {
		t.Error("counting decoded an image")
	}
	expect(t, r.postOK(chatPath, chatBody), "usage.prompt_tokens", count, "prompt_token_ids", tokens)
	expect(t, r.postOK(responsesPath, responsesBody), "usage.input_tokens", count)
	r.postOK(messagesPath, messagesBody)
	for _, request := range e.submitted() {
		if got := promptWithImages(t, request); got != want || request.StablePrefixLen != len(want)-1 {
			t.Errorf("got %q, of which %d stay\nwant %q", got, request.StablePrefixLen, want)
		}
	}
	if len(e.submitted()) != 4 || decoded.Load() != 12 {
		t.Errorf("%d requests decoded %d images", len(e.submitted()), decoded.Load())
	}

	// Text must be encoded the same way with and without images, so that a later turn with images can reuse its prefix.
	r.postOK(chatPath, userRequest("", textOf("ab!")))
	if promptWithImages(t, e.last()) != "[u]ab![a]?" {
		t.Errorf("got %q", promptWithImages(t, e.last()))
	}
	r.postOK(responsesPath, `{"input":[{"type":"function_call","call_id":"1","name":"f"},{"type":"function_call_output","call_id":"1","output":[{"type":"input_file"}]}]}`)
	if !strings.Contains(promptWithImages(t, e.last()), unreadableFileNote) {
		t.Errorf("got %q", promptWithImages(t, e.last()))
	}
	expect(t, r.postOK(chatPath,
		`{"echo":true,"messages":[{"role":"assistant","content":[`+textOf("A")+","+chatImage(dataURL("ONE"))+`]}]}`),
		"choices.0.message.content", `"AYes."`)
}

func TestTruncationKeepsImagesWhole(t *testing.T) {
	e := engineSaying("Yes.", eos)
	r := start(t, e, withVision(t, new(atomic.Int32)))
	const whole = "[u](ONE)(TWO)[a]?"
	divides := func(cut int) bool { return slices.Contains([]int{5, 6, 10, 11}, cut) }
	for n := 1; n <= len(whole); n++ {
		from, to := len(whole)-n, n
		for divides(from) {
			from++
		}
		for divides(to) {
			to--
		}
		for side, want := range map[string]string{"left": whole[from:], "right": whole[:to]} {
			r.postOK(chatPath, userRequest(fmt.Sprintf(`"truncate_prompt_tokens":%d,"truncation_side":%q,`, n, side),
				chatImage(dataURL("ONE")), chatImage(dataURL("TWO"))))
			if got := promptWithImages(t, e.last()); got != want {
				t.Errorf("%d from the %s: got %q, want %q", n, side, got, want)
			}
		}
	}
}

func TestImagesThatDoNotFitAreNotDecoded(t *testing.T) {
	decoded := new(atomic.Int32)
	r := start(t, engineSaying("Yes.", eos), withVision(t, decoded))
	half := strings.Repeat("A", testMaxLen/2)
	body := userRequest(`"stream":true,`, inputImage(dataURL(half)), inputImage(dataURL(half)))
	status, reply := r.post(chatPath, body)
	expectError(t, status, reply, 400, "messages", "the prompt has 211, of which images take 200")
	if reply := r.postOK(responsesPath, body); !strings.Contains(reply, apierror.CodeOverflow) {
		t.Error(reply)
	}
	status, reply = r.post(chatPath, userRequest(`"max_tokens":100,`, chatImage(dataURL(half))))
	expectError(t, status, reply, 400, "max_tokens", "the prompt has 109")
	body = userRequest("", imageBlock(half), imageBlock(half))
	expect(t, r.postOK(countPath, body), "input_tokens", "211")
	if _, reply := r.post(messagesPath, body); !strings.Contains(reply, "prompt is too long: 211") ||
		decoded.Load() != 0 {
		t.Errorf("%s, after decoding %d images", reply, decoded.Load())
	}
}

func TestImageRefusals(t *testing.T) {
	e := engineSaying("Yes.", eos)
	see := withVision(t, new(atomic.Int32))
	r, text := start(t, e, see), start(t, e)
	off := start(t, e, func(_ *Server, m *frontend.Model) { m.NoVision = "--language-model-only is set" })
	wrong := start(t, e, see, func(_ *Server, m *frontend.Model) { m.Vision.Token++ })
	good := chatImage(dataURL("ONE"))
	block := imageBlock("ONE")
	long := strings.Repeat("secret", 1000)
	ask := func(parts ...string) string { return userRequest(`"stream":true,`, parts...) }
	for _, c := range []struct {
		r                 *testServer
		path, body, words string
	}{
		{r, chatPath, ask(good, chatImage(dataURL("X"+long))),
			"messages[0].content[1] is not an image that can be read: bad header"},
		{r, chatPath, ask(good, chatImage(dataURL("AX")), good),
			"messages[0].content[1] is not an image that can be read: bad pixels"},
		{r, responsesPath, ask(inputImage(dataURL("AX"))), "input[0].content[0] is not an image"},
		{r, messagesPath, ask(`{"type":"tool_result","tool_use_id":"1","content":[` + block + `]}`),
			"messages[0].content[0].content[0] is an image, but the chat template does not show"},
		{r, messagesPath, ask(block, imageBlock("AX")), "messages[0].content[1] is not an image"},
		{r, countPath, ask(imageBlock("X")), "bad header"},
		{r, chatPath, ask(chatImage(dataURL(long) + "*")), "Base64 is not valid"},
		{r, chatPath, ask(chatImage("file:" + long)), "scheme"},
		{r, chatPath, ask(good, good, good, good, good), "holds 5 images, but a request may have at most 4"},
		{r, chatPath, ask(`{"type":"image_url","image_url":7}`), "without a URL"},
		{r, chatPath, ask(`{"type":"video_url"}`), `type "video_url"`},
		{r, chatPath, ask(`{"type":"input_audio"}`), `type "input_audio"`},
		{r, chatPath, ask(`{"type":"file"}`), `type "file"`},
		{r, chatPath, userRequest(`"mm_processor_kwargs":{"max_pixels":1},`, good), "mm_processor_kwargs"},
		{r, responsesPath, ask(`{"type":"input_file"}`), "PDFs are not read"},
		{r, responsesPath, ask(`{"type":"input_image","file_id":"f"}`), "no files are stored"},
		{r, responsesPath, `{"input":[{"type":"reasoning","content":[` + good + `]}]}`, "input[0] has an image"},
		{r, messagesPath, ask(`{"type":"image","source":{"type":"file","file_id":"f"}}`), "no files are stored"},
		{r, messagesPath, ask(`{"type":"document","source":{"type":"base64"}}`), "is a document"},
		{r, messagesPath, ask(`{"transformations":{"oversized_image":"error"},` + block[1:]), "must be downsize"},
		{r, messagesPath, `{"system":[` + block + `],` + hello + `}`,
			"system[0] is an image, but the chat template does not show an image in this system message"},
		{wrong, chatPath, ask(good), "does not write the model's placeholder"},
		{text, chatPath, ask(good), `the model "org/tiny" reads only text`},
		{text, "/tokenize", ask(good), "reads only text"},
		{text, responsesPath, ask(good), "reads only text"},
		{off, messagesPath, ask(block), "does not accept images: --language-model-only is set"},
	} {
		status, reply := c.r.post(c.path, c.body)
		if status != 400 || !strings.Contains(gjson.Get(reply, "error.message").Str, c.words) ||
			strings.Contains(reply, "secret") ||
			gjson.Get(reply, "type").Exists() != strings.HasPrefix(c.path, messagesPath) {
			t.Errorf("%s %.200s: got %d %.300s\nwant %q", c.path, c.body, status, reply, c.words)
		}
	}
	if len(e.submitted()) > 0 {
		t.Error("a refused request reached the engine")
	}
}

func TestRemoteImages(t *testing.T) {
	var asked, waiting atomic.Int32
	host := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		if r.URL.Path == "/slow" {
			waiting.Add(1)
			<-r.Context().Done()
			waiting.Add(-1)
		}
		fmt.Fprint(w, r.URL.Path, r.Header.Get("Authorization"))
	}))
	defer host.Close()
	e := engineSaying("Yes.", eos)
	status, reply := start(t, e, withVision(t, new(atomic.Int32))).post(chatPath, userRequest("", chatImage(host.URL)))
	expectError(t, status, reply, 400, "messages[0].content[0]", "--allowed-media-domains")
	if asked.Load() != 0 {
		t.Fatal("a host that is not allowed was asked")
	}

	r := start(t, e, withVision(t, new(atomic.Int32), "127.0.0.1"))
	send := func(path, body string) string {
		return strings.Replace(rawPost(path, body), "\r\n", "\r\nAuthorization: Bearer key\r\n", 1)
	}
	r.dial(send(messagesPath,
		userRequest("", imageBlock("ONE"), `{"type":"image","source":{"type":"url","url":"`+host.URL+`/secret"}}`)))
	eventually(t, "it is logged",
		func() bool { return strings.Contains(r.logs.String(), "200") && len(e.submitted()) > 0 })
	got := promptWithImages(t, e.last())
	if got != "[u](ONE)(/secret)[a]?" || strings.Contains(r.logs.String(), "secret") {
		t.Errorf("got %q, and the log %s", got, r.logs)
	}

	// A large request holds no worker while it waits for a host, and nothing once its client has gone.
	conn := r.dial(send(chatPath, userRequest(strings.Repeat(" ", intake.LargeBody), chatImage(host.URL+"/slow"))))
	eventually(t, "the host is asked", func() bool { return waiting.Load() == 1 })
	if !r.intake.Workers.TryAcquire(intake.WorkerCount()) {
		t.Error("a worker waits for the host")
	}
	conn.Close()
	eventually(t, "the fetch ends",
		func() bool { return waiting.Load() == 0 && r.intake.Fetchers.TryAcquire(intake.MaxFetchers) })
	eventually(t, "the body is let go", func() bool { return r.uploaded() == 0 })
}

func TestBodiesWithImagesMayBeLarger(t *testing.T) {
	r := start(t, engineSaying("Yes.", eos), withVision(t, new(atomic.Int32)))
	for size, want := range map[int]string{intake.ImageScale * intake.MaxBodyBytes: "100",
		intake.ImageScale*intake.MaxBodyBytes + 1: "413"} {
		status := make([]byte, len("HTTP/1.1 100"))
		conn := r.dial(fmt.Sprintf("POST %s HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n", chatPath, size))
		if _, err := conn.Read(status); err != nil || !strings.HasSuffix(string(status), want) {
			t.Errorf("%d bytes got %s, %v", size, status, err)
		}
		conn.Close()
	}
}

// BenchmarkScreenshots takes 48 images of 1 MiB from the body to the token ids.
func BenchmarkScreenshots(b *testing.B) {
	file := strings.Repeat("A", 1<<20)
	for path, body := range map[string]string{
		"/tokenize": `{"messages":[{"role":"user","content":` + jsonList(chatImage(dataURL(file)), 48) + `}]}`,
		countPath: `{"messages":[{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f"}]},{"role":"user","content":` +
			jsonList(`{"type":"tool_result","tool_use_id":"1","content":[`+imageBlock(file)+`]}`, 48) + `}]}`,
	} {
		b.Run(path[1:], func(b *testing.B) {
			s, m := New(slog.New(slog.DiscardHandler), Options{}), testModel(b, new(scriptedEngine))
			withVision(b, nil)(s, &m)
			m.Vision.MaxImages = 48
			m.Vision.Layout = func([]byte) (int, []string, error) { return 1000, nil, nil }
			s.Ready(m)
			b.SetBytes(int64(len(body)))
			b.ReportAllocs()
			for b.Loop() {
				w := httptest.NewRecorder()
				s.ServeHTTP(w, httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)))
				if w.Code != http.StatusOK {
					b.Fatal(w.Body)
				}
			}
		})
	}
}
