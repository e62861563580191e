package server

import (
	"cmp"

	"lathe/internal/sample"
)

type chatRequest struct {
	openAIOptions
	openAIConversation
	Logprobs    bool  `json:"logprobs"`
	TopLogprobs whole `json:"top_logprobs"`
	AddSpecial  bool  `json:"add_special_tokens"`
}

type chatCall struct {
	*openAICall
	echo           string // the assistant's last message, if the reply is to start with it
	promptReported bool
}

func chatCompletions(x *exchange) error {
	c, err := receive(x, prepareChat)
	if err != nil {
		return err
	}
	object := "chat.completion"
	if c.stream {
		object = "chat.completion.chunk"
	}
	return c.answer(x, "chatcmpl-", object, c.add)
}

func prepareChat(m *served, body []byte) (*chatCall, error) {
	var r chatRequest
	if err := decodeOpenAI(body, maxChatValues, &r); err != nil {
		return nil, err
	}
	call, err := r.newCall(m)
	if err != nil {
		return nil, err
	}
	if err := within("top_logprobs", &r.TopLogprobs, 0, sample.MaxTop); err != nil {
		return nil, err
	}
	if r.Logprobs {
		call.wantLogprobs(int(r.TopLogprobs))
	} else if r.TopLogprobs > 0 {
		return nil, invalid("top_logprobs", "needs logprobs to be true")
	}
	limit, err := r.limit(cmp.Or(m.MaxNewTokens, m.MaxLen))
	if err != nil {
		return nil, err
	}
	conversation, options, err := r.read()
	if err != nil {
		return nil, err
	}
	text, err := m.render(conversation, options)
	if err != nil {
		return nil, err
	}
	ids, err := m.encode("messages", text, r.CacheSalt, r.AddSpecial)
	if err != nil {
		return nil, err
	}
	call.request.Rewrite = m.rewrite(conversation, options, text, ids)
	// The Python SDK's stream helper files choices by order of arrival, not by index, and counts the
	// log-probabilities twice in the first chunk of every choice but one.
	call.announce = call.n > 1
	c := &chatCall{openAICall: call}
	if last := r.Messages[len(r.Messages)-1]; r.Echo && last.Role == "assistant" {
		c.echo = last.Content.text
	}
	if c.n*len(c.echo) > maxBodyBytes {
		return nil, errEchoSize
	}
	return c, c.addPrompt("messages", ids, limit)
}

type chatChoice struct {
	choiceReport
	Message  *chatReply    `json:"message,omitempty"`
	Delta    *chatReply    `json:"delta,omitempty"`
	Logprobs *chatLogprobs `json:"logprobs"`
}

type chatReply struct {
	Role    string `json:"role,omitempty"`
	Content string `json:"content"`
}

func (c *chatCall) add(e *envelope, d *delta) {
	reply := &chatReply{Content: d.text}
	// The role travels with the first token. Benchmarks time any chunk as output, so an earlier
	// one would falsify the time to that token.
	if d.first {
		reply.Role, reply.Content = "assistant", c.echo+d.text
	}
	choice := &chatChoice{choiceReport: c.reportChoice(d)}
	if c.stream {
		choice.Delta = reply
	} else {
		choice.Message = reply
	}
	if c.logprobs {
		choice.Logprobs = c.chatLogprobs(d.tokens)
	}
	if !c.promptReported {
		e.promptReport, c.promptReported = c.reportPrompt(d), true
	}
	e.Choices = append(e.Choices, choice)
}
