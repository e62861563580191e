package repl

import (
	"errors"
	"io"
	"os"

	"golang.org/x/term"
)

// A keyboard reads messages from a terminal, with editing and recall.
type keyboard struct {
	fd     int
	editor *term.Terminal
}

func newKeyboard(in *os.File, echo io.Writer) keyboard {
	return keyboard{int(in.Fd()), term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{in, echo}, "")}
}

// read keeps the terminal raw only while it waits, so that Ctrl-C is a signal during a reply.
// Pasted lines make one message.
func (k keyboard) read(prompt string) (text string, err error) {
	k.editor.SetPrompt(prompt)
	before, err := term.MakeRaw(k.fd)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, term.Restore(k.fd, before)) }()
	if width, height, err := term.GetSize(k.fd); err == nil && width > 0 {
		_ = k.editor.SetSize(width, height) // a failure to write shows again below
	}
	k.editor.SetBracketedPasteMode(true)
	defer k.editor.SetBracketedPasteMode(false)
	for {
		line, err := k.editor.ReadLine()
		if !errors.Is(err, term.ErrPasteIndicator) {
			return text + line, err
		}
		text += line + "\n"
	}
}
