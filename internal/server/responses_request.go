package server

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/chat"
)

type responsesRequest struct {
	sharedOptions
	turnFields
	Instructions    string            `json:"instructions"`
	Input           responseInput     `json:"input"`
	Tools           []json.RawMessage `json:"tools"`
	MaxOutputTokens *whole            `json:"max_output_tokens"`
	Include         []string          `json:"include"`
	TopLogprobs     whole             `json:"top_logprobs"`
	Prompt          *struct{}         `json:"prompt"`
	Metadata        map[string]string `json:"metadata"`
	Reasoning       struct {
		Effort string `json:"effort"`
	} `json:"reasoning"`
	Text struct {
		Format json.RawMessage `json:"format"`
	} `json:"text"`
}

type responseInput []responseItem

type responseItem struct {
	Type      string   `json:"type"`
	Role      string   `json:"role"`
	Content   content  `json:"content"`
	Summary   content  `json:"summary"`
	Sealed    string   `json:"encrypted_content"`
	CallID    string   `json:"call_id"`
	Namespace string   `json:"namespace"`
	Name      string   `json:"name"`
	Arguments document `json:"arguments"`
	Input     string   `json:"input"`
	Output    content  `json:"output"`
}

func (responseInput) forms() string { return "a string or an array of items" }

func (in *responseInput) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		*in = responseInput{{Role: "user"}}
		return (*in)[0].Content.UnmarshalJSON(data)
	}
	return decodeAs[responseInput](data, (*[]responseItem)(in))
}

func prepareResponse(x *exchange, body []byte) (*responsesCall, error) {
	m := x.model
	var r responsesRequest
	if err := decodeSupported(body, maxChatValues, &r); err != nil {
		return nil, err
	}
	t, err := r.newTurn(m, "input")
	shape, shapeErr := formatShape("text.format", r.Text.Format, "schema")
	switch err := cmp.Or(err, shapeErr, t.setEffort("reasoning.effort", r.Reasoning.Effort), t.chooseTools(r.ToolChoice, responsesToolName)); {
	case err != nil:
		return nil, err
	case r.TopLogprobs != 0 || slices.Contains(r.Include, "message.output_text.logprobs"):
		return nil, unimplemented("top_logprobs", "is not supported on this route; use /v1/chat/completions")
	case r.ReturnTokenIDs:
		return nil, unimplemented("return_token_ids", "is not supported on this route; use /v1/chat/completions")
	case r.Prompt != nil:
		return nil, unimplemented("prompt", "is not supported: no prompts are stored")
	case len(r.Input) == 0:
		return nil, invalid("input", "is required")
	}
	j, err := r.newSingleJob(m, shape)
	if err != nil {
		return nil, err
	}
	limit, err := r.limit(cmp.Or(m.MaxNewTokens, m.MaxLen), limitField{"max_output_tokens", r.MaxOutputTokens})
	if err != nil {
		return nil, err
	}
	limit.param = "" // so it shrinks to fit the context
	c := &responsesCall{job: j, stream: r.Stream, tools: map[string]responseTool{}, fields: r.echo(j)}
	for i, tool := range r.Tools {
		if err := c.addTool(t, fmt.Sprintf("tools[%d]", i), "", tool); err != nil {
			return nil, err
		}
	}
	if r.Instructions != "" {
		t.conversation.Messages = []chat.Message{{Role: "system", Content: r.Instructions}}
	}
	for i := range r.Input {
		if err := r.Input[i].addTo(t, fmt.Sprintf("input[%d]", i)); err != nil {
			return nil, err
		}
	}
	err = j.addTurn(x, t, limit)
	// Codex looks for an overflow in response.failed. Recent versions would take a 400 too.
	if f, ok := errors.AsType[*failure](err); ok && f.code == codeOverflow && r.Stream {
		c.overflow, err = f, nil
	}
	return c, err
}

// echo returns the settings that a response repeats.
func (r *responsesRequest) echo(j *job) object {
	orElse := func(given json.RawMessage, otherwise string) json.RawMessage {
		return json.RawMessage(cmp.Or(gjson.ParseBytes(given).Raw, otherwise))
	}
	p := &j.request.Sampling
	fields := object{"instructions": nil, "tools": append([]json.RawMessage{}, r.Tools...), "tool_choice": orElse(r.ToolChoice, `"auto"`),
		"parallel_tool_calls": valueOr(r.Parallel, true), "text": object{"format": orElse(r.Text.Format, `{"type":"text"}`)},
		"temperature": p.Temperature, "top_p": p.TopP, "max_output_tokens": r.MaxOutputTokens, "metadata": r.Metadata,
		"store": false, "truncation": "disabled", "previous_response_id": nil}
	if r.Instructions != "" {
		fields["instructions"] = r.Instructions
	}
	if r.Reasoning.Effort != "" {
		fields["reasoning"] = object{"effort": r.Reasoning.Effort}
	}
	return fields
}

// A responseTool is what a function that the model knows stands for.
type responseTool struct {
	namespace, name string
	custom          bool // it takes free text, as the function's one argument
}

func flatName(namespace, name string) string {
	if namespace == "" {
		return name
	}
	return strings.TrimSuffix(namespace, "__") + "__" + name
}

func responsesToolName(tool gjson.Result) string {
	return flatName(tool.Get("namespace").Str, tool.Get("name").Str)
}

const customParameters = `{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}`

var hostedTool = regexp.MustCompile(`^(web_search|file_search|tool_search|code_interpreter|image_generation|mcp)($|_)`).MatchString

// addTool leaves out the tools that OpenAI would run itself.
func (c *responsesCall) addTool(t *turn, param, namespace string, text json.RawMessage) error {
	var tool struct {
		function
		Type   string            `json:"type"`
		Tools  []json.RawMessage `json:"tools"`
		Format struct{ Syntax, Definition string }
	}
	if json.Unmarshal(text, &tool) != nil || tool.Type == "" {
		return invalid(param, "must be a tool, with a type")
	}
	switch {
	case tool.Type == "namespace" && namespace == "":
		for i, member := range tool.Tools {
			if err := c.addTool(t, fmt.Sprintf("%s.tools[%d]", param, i), tool.Name, member); err != nil {
				return err
			}
		}
		return nil
	case tool.Type == "custom":
		if tool.Parameters = json.RawMessage(customParameters); tool.Format.Definition != "" {
			tool.Description += fmt.Sprintf("\nThe input must follow this grammar (%s):\n%s", tool.Format.Syntax, tool.Format.Definition)
		}
	case hostedTool(tool.Type):
		return nil
	case tool.Type != "function":
		return unimplemented(param+".type", "is %s; use function, custom or namespace", quote(tool.Type))
	}
	known := responseTool{namespace, tool.Name, tool.Type == "custom"}
	if tool.Name != "" {
		tool.Name = flatName(namespace, tool.Name)
	}
	c.tools[tool.Name] = known
	return t.addTool(param, tool.function)
}

// sealPrefix marks our own encrypted_content, which is only encoded: the client has seen the text anyway.
const sealPrefix = "lathe1:"

func (it *responseItem) reasoning() string {
	if encoded, ours := strings.CutPrefix(it.Sealed, sealPrefix); ours {
		if text, err := base64.StdEncoding.DecodeString(encoded); err == nil {
			return strings.ToValidUTF8(string(text), "\uFFFD")
		}
	}
	return cmp.Or(it.Content.text(), it.Summary.text())
}

// addTo joins the items of one of the assistant's turns into one message.
func (it *responseItem) addTo(t *turn, param string) error {
	c := &t.conversation
	if err := cmp.Or(it.Content.check(param, false), it.Output.check(param, true)); err != nil {
		return err
	}
	assistant := func(fresh func(*chat.Message) bool) *chat.Message {
		if n := len(c.Messages); n == 0 || c.Messages[n-1].Role != "assistant" || fresh != nil && fresh(&c.Messages[n-1]) {
			c.Messages = append(c.Messages, chat.Message{Role: "assistant"})
		}
		return &c.Messages[len(c.Messages)-1]
	}
	switch kind := cmp.Or(it.Type, "message"); {
	case kind != "message" && it.Content.hasImage() || it.Summary.hasImage():
		return invalid(param, "has an image, which only a message's content or a tool's output may hold")
	case kind == "message" && it.Role == "assistant":
		m := assistant(func(m *chat.Message) bool { return m.Content != "" })
		m.Content = t.join(it.Content.named(param + ".content"))
	case kind == "message":
		if !slices.Contains([]string{"user", "system", "developer"}, it.Role) {
			return invalid(param+".role", "must be system, developer, user or assistant, not %s", quote(it.Role))
		} else if !it.Content.given {
			return invalid(param+".content", "is required")
		}
		c.Messages = append(c.Messages, chat.Message{Role: strings.Replace(it.Role, "developer", "system", 1), Content: t.join(it.Content.named(param + ".content"))})
	case kind == "reasoning":
		assistant(func(m *chat.Message) bool { return m.Content != "" || m.Reasoning != "" || len(m.ToolCalls) > 0 }).Reasoning = it.reasoning()
	case kind == "function_call" || kind == "custom_tool_call":
		if it.Name == "" {
			return invalid(param+".name", "is required")
		}
		if kind == "custom_tool_call" {
			arguments, _ := json.Marshal(object{"input": it.Input}) // a string always encodes
			it.Arguments = document(arguments)
		}
		m := assistant(nil)
		m.ToolCalls = append(m.ToolCalls, chat.ToolCall{ID: it.CallID, Name: flatName(it.Namespace, it.Name), Arguments: string(it.Arguments)})
	case kind == "function_call_output" || kind == "custom_tool_call_output":
		c.Messages = append(c.Messages, chat.Message{Role: "tool", ToolCallID: it.CallID, Content: t.joinResult(it.Output.named(param + ".output"))})
	case kind == "web_search_call": // another server's, which holds no results
	default:
		return unimplemented(param+".type", "is %s, which is not supported; nothing is stored here, so send the messages and calls themselves", quote(kind))
	}
	return nil
}
