// Package repl holds a conversation, in a terminal, with any OpenAI-compatible server.
// Control characters from the server never reach the terminal, whether in a reply or in an error.
package repl

import (
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"
)

// Options are the user's choices.
type Options struct {
	URL, Key string
	Model    string // empty means the first that the server lists
	System   string
	Settings Settings // may be nil
	// Quick, if set, is the only message.
	Quick string
}

type conversation struct {
	client   *client
	screen   screen
	system   string
	settings Settings
	// turns alternates between the user's messages and their replies.
	turns []message
	last  reply
}

// Run chats until the input ends if the input is a terminal. Any other input is sent as a single message. The model's
// answers are written to `answers`. Reasoning, statistics and the input prompt are written to `info`.
func Run(ctx context.Context, o Options, in io.Reader, answers, info io.Writer) error {
	defer enableEscapes(info)()
	if err := run(ctx, o, in, screen{answers: answers, info: info}); err != nil {
		return errors.New(printable(err.Error()))
	}
	return nil
}

func newConversation(ctx context.Context, o Options, s screen) (*conversation, error) {
	client, err := connect(ctx, o)
	if err != nil {
		return nil, err
	}
	c := &conversation{client: client, screen: s, system: o.System, settings: Settings{}}
	maps.Copy(c.settings, o.Settings)
	return c, nil
}

func run(ctx context.Context, o Options, in io.Reader, s screen) error {
	c, err := newConversation(ctx, o, s)
	if err != nil {
		return err
	}
	switch {
	case o.Quick != "":
		return c.say(ctx, o.Quick)
	case isTerminal(in):
		c.screen.note("Talking to " + c.client.model + ". /help lists the commands.")
		c.screen.note("Ctrl-C stops a reply, and Ctrl-D leaves.")
		return c.converse(ctx, newKeyboard(in.(*os.File), s.info).read)
	}
	piped, err := io.ReadAll(in)
	if err != nil {
		return err
	}
	text := strings.TrimRight(string(piped), "\r\n")
	if text == "" {
		return errors.New("the input is empty; pipe a message in, or give --quick")
	}
	return c.say(ctx, text)
}

// A lineReader shows a prompt, and returns what the user has typed or pasted.
type lineReader func(prompt string) (string, error)

func (c *conversation) converse(ctx context.Context, read lineReader) error {
	for {
		text, err := read("> ")
		quoted := strings.HasPrefix(text, tripleQuote)
		if err == nil && quoted {
			text, err = readQuoted(text, read)
		}
		switch {
		case errors.Is(err, io.EOF):
			c.screen.note("")
			return nil
		case err != nil:
			return err
		case strings.TrimSpace(text) == "":
			continue
		case !quoted && isCommand(text):
			err = c.command(ctx, text, read)
			if errors.Is(err, errLeave) {
				return nil
			}
		case !quoted && strings.HasPrefix(text, "//") && !strings.HasPrefix(text, "// "): // not a comment in code
			err = c.say(ctx, text[1:])
		default:
			err = c.say(ctx, text)
		}
		if err != nil {
			c.screen.note("[" + err.Error() + "]")
		}
	}
}

const tripleQuote = `"""`

// readQuoted reads the rest of a message whose first line starts with tripleQuote, and returns it without the quotes.
func readQuoted(first string, read lineReader) (string, error) {
	text := strings.TrimPrefix(first, tripleQuote)
	for {
		if whole, closed := strings.CutSuffix(strings.TrimRight(text, " \t\n"), tripleQuote); closed {
			return strings.Trim(whole, "\n"), nil
		}
		line, err := read(". ")
		if err != nil {
			return "", err
		}
		text += "\n" + line
	}
}

var errStopped = errors.New("stopped")

func (c *conversation) say(ctx context.Context, text string) error {
	return c.sayAfter(ctx, c.turns, text)
}

// sayAfter sends a message after some earlier turns, and shows the reply. The conversation changes only if at least
// part of an answer came, so that the roles always alternate.
func (c *conversation) sayAfter(ctx context.Context, earlier []message, text string) error {
	ctx, restore := signal.NotifyContext(ctx, os.Interrupt)
	defer restore()
	turns := append(slices.Clip(earlier), message{Role: "user", Content: text})
	messages := turns
	if c.system != "" {
		messages = slices.Concat([]message{{Role: "system", Content: c.system}}, turns)
	}
	r, err := c.client.ask(ctx, messages, c.settings, c.screen.show)
	c.screen.endLine()
	if err == nil || r.Content != "" {
		turns = append(turns, r.message)
		c.turns = turns
		c.last = r
	}
	switch {
	case err == nil:
		c.screen.note(r.stats())
	case ctx.Err() != nil:
		return errStopped
	}
	return err
}
