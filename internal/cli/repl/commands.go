package repl

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
)

const commandHelp = `/clear           Start a new conversation, with the same settings and system message
/retry           Ask for the last reply again
/undo            Forget the last message and its reply
/system [TEXT]   Set the system message, or remove it
/set NAME VALUE  Change a setting, as in /set temperature 0.2
/unset NAME      Go back to the server's default for a setting
/show            Show the model, the settings and the last reply's fingerprint
/help            Show this list
/exit            Leave, as /bye, /quit and Ctrl-D do

Put """ before and after a message or a system message of several lines.
To send a message that starts with /, type //.
Settings: `

// isCommand reports whether a line starts with a slash that is neither doubled nor the start of a path. A text of
// several lines has been pasted, so it is a message.
func isCommand(text string) bool {
	first, _ := cutWord(text)
	return strings.HasPrefix(text, "/") && strings.Count(first, "/") == 1 && !strings.Contains(text, "\n")
}

func cutWord(text string) (word, rest string) {
	text = strings.TrimSpace(text)
	if end := strings.IndexFunc(text, unicode.IsSpace); end >= 0 {
		return text[:end], strings.TrimSpace(text[end:])
	}
	return text, ""
}

// command runs a line that starts with a slash. It returns errLeave if the user wants to leave.
func (c *conversation) command(ctx context.Context, line string, read lineReader) error {
	switch name, rest := cutWord(line); strings.ToLower(name) {
	case "/help", "/?", "/":
		c.screen.note(commandHelp + settingNames())
	case "/exit", "/bye", "/quit":
		return errLeave
	case "/clear":
		c.turns = nil
		c.screen.note("[the conversation is cleared]")
	case "/undo":
		if len(c.turns) == 0 {
			return errNoTurn
		}
		c.turns = c.turns[:len(c.turns)-2]
		c.screen.note("[the last message and its reply are forgotten]")
	case "/retry":
		if len(c.turns) == 0 {
			return errNoTurn
		}
		last := len(c.turns) - 2
		return c.sayAfter(ctx, c.turns[:last], c.turns[last].Content)
	case "/system":
		return c.setSystem(rest, read)
	case "/set":
		return c.set(rest, read)
	case "/unset":
		return c.unset(rest)
	case "/show":
		c.show()
	default:
		return fmt.Errorf("there is no command %s; /help lists them", name)
	}
	return nil
}

var (
	errLeave  = errors.New("the user is leaving")
	errNoTurn = errors.New("there has been no reply yet")
)

func (c *conversation) setSystem(text string, read lineReader) (err error) {
	if strings.HasPrefix(text, tripleQuote) {
		if text, err = readQuoted(text, read); err != nil {
			return errLeave // the input has ended
		}
	}
	c.system = text
	if text == "" {
		c.screen.note("[there is no system message now]")
	} else {
		c.screen.note("[the system message is set]")
	}
	return nil
}

// set also takes Ollama's forms, /set parameter NAME VALUE and /set system TEXT.
func (c *conversation) set(arguments string, read lineReader) error {
	name, value := cutWord(arguments)
	if name == "parameter" {
		name, value = cutWord(value)
	}
	switch {
	case name == "system":
		return c.setSystem(value, read)
	case value == "":
		return fmt.Errorf("use /set NAME VALUE, where NAME is one of %s", settingNames())
	}
	if err := c.settings.Set(name, value); err != nil {
		return err
	}
	c.screen.note("[" + c.describeSettings() + "]")
	return nil
}

func (c *conversation) unset(typed string) error {
	name, err := settingName(typed)
	if err != nil {
		return err
	}
	delete(c.settings, name)
	c.screen.note("[" + c.describeSettings() + "]")
	return nil
}

func (c *conversation) describeSettings() string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(c.settings)) {
		var value strings.Builder
		encoder := json.NewEncoder(&value)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(c.settings[name]) // Settings.Set stores only finite numbers and texts
		parts = append(parts, name+" "+strings.TrimSpace(value.String()))
	}
	return cmp.Or(strings.Join(parts, ", "), "the server's defaults")
}

func (c *conversation) show() {
	for _, row := range [][2]string{
		{"model", c.client.model},
		{"fingerprint", c.last.fingerprint},
		{"template date", c.last.templateDate},
		{"system", c.system},
		{"settings", c.describeSettings()},
		{"turns", fmt.Sprint(len(c.turns) / 2)},
	} {
		if row[1] != "" {
			c.screen.note(fmt.Sprintf("%-14s %s", row[0], row[1]))
		}
	}
}
