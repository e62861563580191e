package chat

import (
	"crypto/rand"
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"lathe/internal/chat/jinja"
	"lathe/internal/chat/reply"
)

// maxEncodings bounds how many times a call's arguments are decoded from a JSON string.
const maxEncodings = 4

// plainArguments undoes what clients do to a call's arguments: it decodes an object that was encoded as a
// string again, and turns every way to say "no arguments" into the empty object. Other text is unchanged.
func plainArguments(text string) string {
	inner := text
	for range maxEncodings + 1 {
		inner = strings.TrimSpace(inner)
		switch inner {
		case "", "null", "None", "undefined", "[]":
			return "{}"
		}
		if inner[0] == '{' {
			return inner
		}
		if inner[0] != '"' || !json.Valid([]byte(inner)) {
			break
		}
		inner = gjson.Parse(inner).Str
	}
	return text
}

// findTextArguments reports whether the template fails on arguments that are an object, but shows them as JSON text.
// DeepSeek's templates join the arguments to a string.
func (t *Template) findTextArguments() bool {
	if t.probe(probeTools, nil, probeUser, probeCaller, probeResult) != "" {
		return false
	}
	withText := *t
	withText.textArguments = true
	prompt := withText.probe(probeTools, nil, probeUser, probeCaller, probeResult)
	return strings.Contains(prompt, probeCalls[0].Arguments)
}

// dropAddedNulls removes from earlier calls the null arguments that the model cannot have written. See
// reply.NullFilter.
func dropAddedNulls(messages []Message, format reply.CallFormat, tools []json.RawMessage) {
	var filter *reply.NullFilter // made only when a call may need it
	for i := range messages {
		m := &messages[i]
		for j := range m.ToolCalls {
			call := &m.ToolCalls[j]
			arguments := plainArguments(call.Arguments)
			if !strings.Contains(arguments, "null") || !isObject(arguments) {
				continue
			}
			if filter == nil {
				filter = reply.NewNullFilter(format, tools)
			}
			call.Arguments = filter.Apply(call.Name, arguments)
		}
	}
}

func isObject(text string) bool { return strings.HasPrefix(text, "{") && json.Valid([]byte(text)) }

// closeObject completes an object that was cut off in or after a value, as a reply's token limit does.
func closeObject(text string) (string, bool) {
	for _, end := range []string{`}`, `"}`} {
		if isObject(text + end) {
			return text + end, true
		}
	}
	return "", false
}

// Most templates can show arguments only if they are an object. Models sometimes write other text, and clients
// send that text back in every later turn. The template then gets an object with one stand-in entry, and
// everything that it writes for that entry is replaced with the text.
var (
	standInKey   = "key" + rand.Text()
	standInValue = "value" + rand.Text()
)

// argumentFrame is what a template writes around the key and the value of a call's only argument.
type argumentFrame struct {
	before, between, after string
	isJSON                 bool
}

var jsonFrame = regexp.MustCompile(`(\{\s*["'])` + standInKey + `(["']:\s*["'])` + standInValue + `(["']\s*\})`)

// findArgumentFrame returns nil if the template does not show an argument in a way that can be replaced.
func (t *Template) findArgumentFrame() *argumentFrame {
	render := func(arguments string) string {
		call := ToolCall{ID: probeCalls[0].ID, Name: probeCalls[0].Name, Arguments: arguments}
		return t.probe(probeTools, nil, probeUser, Message{Role: "assistant", ToolCalls: []ToolCall{call}}, probeResult)
	}
	with := render(`{"` + standInKey + `": "` + standInValue + `"}`)
	if match := jsonFrame.FindStringSubmatch(with); match != nil {
		return &argumentFrame{before: match[1], between: match[2], after: match[3], isJSON: true}
	}
	head, rest, _ := strings.Cut(with, standInKey)
	between, tail, found := strings.Cut(rest, standInValue)
	without := render("{}")
	if !found || without == "" {
		return nil
	}
	// The frame is the text that the argument adds to the prompt. If its edges are ambiguous, prefer a frame
	// that starts with a tag.
	var frame *argumentFrame
	for cut := min(len(head), len(without)); cut >= 0; cut-- {
		after, endsAlike := strings.CutSuffix(tail, without[cut:])
		if endsAlike && head[:cut] == without[:cut] && (frame == nil || strings.HasPrefix(head[cut:], "<")) {
			frame = &argumentFrame{before: head[cut:], between: between, after: after}
		}
	}
	return frame
}

// A looseCall is a call whose arguments are not a JSON object.
type looseCall struct {
	function  jinja.Dict
	arguments string
}

// renderLooseCalls renders an input that has loose calls.
func (t *Template) renderLooseCalls(in *input) (string, error) {
	if frame := t.traits().argumentFrame; frame != nil {
		for i, call := range in.loose {
			call.function.Set("arguments", frame.standIn(i, call.arguments))
		}
		prompt, err := t.compiled.Render(in.Input)
		if err != nil {
			return "", err
		}
		if prompt, ok := frame.replaceStandIns(prompt, in.loose); ok {
			return prompt, nil
		}
	}
	for _, call := range in.loose {
		call.function.Set("arguments", call.arguments)
	}
	return t.compiled.Render(in.Input)
}

// standIn returns the object that the template gets for a loose call's arguments.
func (f *argumentFrame) standIn(number int, arguments string) any {
	// A model that writes arguments as tags did not write this JSON. The reply's parser did, and stopped where
	// the reply was cut off. So the complete part of the object is shown.
	if closed, ok := closeObject(arguments); ok && !f.isJSON {
		if object, err := jinja.FromJSON([]byte(closed)); err == nil {
			return object
		}
	}
	object := jinja.Dict{}
	object.Set(standInKey+strconv.Itoa(number), standInValue)
	return object
}

// replaceStandIns puts each loose call's text in place of its stand-in. It reports false if the template wrote a
// stand-in in some other frame.
func (f *argumentFrame) replaceStandIns(prompt string, calls []looseCall) (string, bool) {
	var replaced strings.Builder
	for {
		before, rest, found := strings.Cut(prompt, f.before+standInKey)
		replaced.WriteString(before)
		if !found {
			return replaced.String(), !strings.Contains(replaced.String(), standInKey)
		}
		digits, rest, _ := strings.Cut(rest, f.between+standInValue+f.after)
		number, err := strconv.Atoi(digits)
		if err != nil || number < 0 || number >= len(calls) {
			return "", false
		}
		// GLM's template writes the arguments right after the tool's name.
		if last, _ := utf8.DecodeLastRuneInString(before); unicode.IsLetter(last) || unicode.IsDigit(last) ||
			last == '_' {
			replaced.WriteByte('\n')
		}
		replaced.WriteString(calls[number].arguments)
		prompt = rest
	}
}
