package chat

import "errors"

// Template is a checkpoint's chat template.
type Template struct{}

// NewTemplate compiles source.
func NewTemplate(_ string, _ map[string]string) (*Template, error) { return &Template{}, nil }

// Render returns the prompt for c.
func (t *Template) Render(_ Conversation, _ Options) (string, error) {
	return "", errors.New("chat templates are not implemented yet")
}
