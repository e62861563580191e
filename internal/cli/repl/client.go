package repl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/openai/openai-go/v3/packages/ssestream"
	"github.com/tidwall/gjson"
)

type message struct {
	Role      string `json:"role"`
	Content   string `json:"content"`
	Reasoning string `json:"reasoning,omitempty"`
}

type client struct {
	base       *url.URL // ends in /v1
	key, model string
}

// connect lists the server's models even if one is named, so that a problem shows before anything is typed.
func connect(ctx context.Context, o Options) (*client, error) {
	base, err := url.Parse(strings.TrimSuffix(strings.TrimRight(o.URL, "/"), "/v1") + "/v1")
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, errors.New("--url must look like http://127.0.0.1:8000")
	}
	c := &client{base: base, key: o.Key}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	response, err := c.send(ctx, http.MethodGet, "models", nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	list, err := io.ReadAll(io.LimitReader(response.Body, 16<<20))
	if err != nil {
		return nil, err
	}
	c.model = cmp.Or(o.Model, gjson.GetBytes(list, "data.0.id").Str)
	if c.model == "" {
		return nil, fmt.Errorf("%s lists no models; check --url", base.Redacted())
	}
	return c, nil
}

func (c *client) send(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base.JoinPath(path).String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	response, err := http.DefaultClient.Do(request)
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" ||
		errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("no server answers at %s; start one with `lathe serve MODEL`, or give its --url",
			c.base.Host)
	}
	if err != nil || response.StatusCode == http.StatusOK {
		return response, err
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(response.Body, 1<<16)) // after an error, the status alone is reported
	reason := cmp.Or(gjson.GetBytes(text, "error.message").Str, http.StatusText(response.StatusCode))
	switch response.StatusCode {
	case http.StatusUnauthorized:
		return nil, errors.New("the server needs a valid key; give --api-key, or set OPENAI_API_KEY")
	case http.StatusServiceUnavailable:
		return nil, fmt.Errorf("the server is not ready (%s); try again shortly", reason)
	}
	return nil, fmt.Errorf("the server answered %d: %s", response.StatusCode, reason)
}

// A reply is a message, with its timing.
type reply struct {
	message
	first, last time.Duration // from the request to the first and the last piece of text
	tokens      int64         // zero unless the server counted them
	finish      string
	// These are empty unless the server gives them.
	seed, fingerprint, templateDate string
}

// ask calls show for each piece of text. Even with an error, it returns the text received so far.
func (c *client) ask(ctx context.Context, history []message, settings Settings,
	show func(reasoning, answer string)) (reply, error) {
	r := reply{message: message{Role: "assistant"}}
	fields := map[string]any{"model": c.model, "messages": history, "stream": true,
		"stream_options": map[string]bool{"include_usage": true}}
	maps.Copy(fields, settings)
	body, err := json.Marshal(fields)
	if err != nil {
		return r, err
	}
	sent := time.Now()
	response, err := c.send(ctx, http.MethodPost, "chat/completions", body)
	if err != nil {
		return r, err
	}
	defer response.Body.Close()
	for events := ssestream.NewDecoder(response); events.Next(); {
		chunk := gjson.ParseBytes(events.Event().Data)
		if reported := chunk.Get("error"); reported.Type != gjson.Null {
			return r, fmt.Errorf("the server ended the reply: %s",
				cmp.Or(reported.Get("message").Str, reported.String()))
		}
		delta := chunk.Get("choices.0.delta")
		reasoning := cmp.Or(delta.Get("reasoning").Str, delta.Get("reasoning_content").Str)
		answer := delta.Get("content").Str
		if reasoning != "" || answer != "" {
			r.last = time.Since(sent)
			r.first = cmp.Or(r.first, r.last)
			r.Reasoning += reasoning
			r.Content += answer
			show(reasoning, answer)
		}
		r.tokens = cmp.Or(chunk.Get("usage.completion_tokens").Int(), r.tokens)
		r.seed = cmp.Or(chunk.Get("seed").String(), r.seed)
		r.fingerprint = cmp.Or(chunk.Get("system_fingerprint").Str, r.fingerprint)
		r.templateDate = cmp.Or(chunk.Get("template_date").Str, r.templateDate)
		r.finish = cmp.Or(chunk.Get("choices.0.finish_reason").Str, r.finish)
	}
	if r.finish == "" {
		return r, errors.New("the connection closed before the reply ended")
	}
	return r, nil
}
