package chat

import (
	"crypto/rand"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/chat/jinja"
)

// An image is represented by a mark in a message's text, so that it keeps its place however Fit joins messages.
// The template gets an image part between two copies of the mark, and Render removes both from the prompt.
// Counting placeholders would not work, because a client's text may spell one and GLM's template reorders
// results.
const imageMarkClose = ";"

// imageMarkOpen is random and never reaches a prompt, so no client can learn it and forge a mark.
var imageMarkOpen = "IMAGE" + rand.Text()

// Image returns the mark that represents an image in a message's Content. Each image needs a different number.
func Image(number int) string { return imageMarkOpen + strconv.Itoa(number) + imageMarkClose }

// ImageRange says that the template wrote Prompt.Text[From:To] for the image with the number Image.
type ImageRange struct{ Image, From, To int }

// An ImageError says that the template has no place for an image.
type ImageError struct {
	Image int
	Role  string // of the image's message
}

func (e *ImageError) Error() string {
	return fmt.Sprintf("the chat template does not show an image in this %s message", e.Role)
}

const noImage = -1

// splitAtImages splits text at its image marks. It yields each piece with the number of the image that follows the
// piece, or with noImage for the last piece.
func splitAtImages(text string) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		for rest := text; ; {
			before, after, _ := strings.Cut(rest, imageMarkOpen)
			digits, after, _ := strings.Cut(after, imageMarkClose)
			number, err := strconv.ParseUint(digits, 10, 31)
			if err != nil {
				yield(rest, noImage)
				return
			}
			rest = after
			if !yield(before, int(number)) {
				return
			}
		}
	}
}

func hasImage(text string) bool { return strings.Contains(text, imageMarkOpen) }

// contentParts converts the content of a message that has images to the list of parts that templates expect. If
// imageFirst is set, an image that starts the message is the first part, and both of its marks follow it.
func contentParts(content string, imageFirst bool) (parts jinja.List) {
	add := func(kind, text string) {
		part := jinja.Dict{}
		part.Set("type", kind)
		if kind == "text" {
			part.Set("text", text)
		}
		parts = append(parts, part)
	}
	for text, number := range splitAtImages(content) {
		if text != "" {
			add("text", text)
		}
		switch {
		case number == noImage:
		case imageFirst && len(parts) == 0:
			add("image", "")
			add("text", Image(number)+Image(number))
		default:
			add("text", Image(number))
			add("image", "")
			add("text", Image(number))
		}
	}
	return parts
}

// findLeadingImage returns the text that the template writes for an image, if a mark ahead of a message's first image
// would change the prompt. SmolVLM's template, for one, omits a space if the first part is an image. For other
// templates it returns "".
func (t *Template) findLeadingImage() string {
	message := Message{Role: "user", Content: Image(0) + probeUser.Content}
	marked := unmark(t.probe(nil, nil, message))
	if len(marked.Images) != 1 {
		return ""
	}
	trial := *t
	trial.leadingImage = marked.Text[marked.Images[0].From:marked.Images[0].To]
	bare := unmark(trial.probe(nil, nil, message))
	if bare.Text == marked.Text || len(bare.Images) != 1 ||
		!strings.HasSuffix(bare.Text[:bare.Images[0].From], trial.leadingImage) {
		return ""
	}
	return trial.leadingImage
}

// locateLeadingImages corrects the range of each image whose marks both follow it.
func (t *Template) locateLeadingImages(p Prompt) {
	for i, image := range p.Images {
		if image.From == image.To && strings.HasSuffix(p.Text[:image.From], t.leadingImage) {
			p.Images[i].From -= len(t.leadingImage)
		}
	}
}

// checkImages returns an *ImageError for the first image that is not placed.
func checkImages(messages []Message, placed func(m *Message, number int) bool) error {
	for i := range messages {
		for _, number := range splitAtImages(messages[i].Content) {
			if number != noImage && !placed(&messages[i], number) {
				return &ImageError{number, messages[i].Role}
			}
		}
	}
	return nil
}

// findImageRoles returns the roles for which the template writes an image the same way as in a user message.
func (t *Template) findImageRoles() (roles []string) {
	written := func(messages ...Message) string {
		p := unmark(t.probe(nil, nil, messages...))
		if len(p.Images) != 1 {
			return ""
		}
		return p.Text[p.Images[0].From:p.Images[0].To]
	}
	with := func(m Message) Message {
		m.Content += Image(0)
		return m
	}
	usual := written(with(probeUser))
	for role, text := range map[string]string{
		"user":      usual,
		"system":    written(with(probeSystem), probeUser),
		"assistant": written(probeUser, with(probeAnswer), probeUser),
		"tool":      written(probeUser, Message{Role: "assistant", ToolCalls: probeCalls[:1]}, with(probeResult)),
	} {
		if text != "" && text == usual {
			roles = append(roles, role)
		}
	}
	return roles
}

// moveResultImages moves the images in each run of tool results to a user message that follows the run. Numbered
// labels link each image to the place that it came from.
func moveResultImages(messages []Message) []Message {
	if !slices.ContainsFunc(messages, func(m Message) bool { return m.Role == "tool" && hasImage(m.Content) }) {
		return messages
	}
	var moved []Message
	var images []string
	for i, m := range messages {
		if m.Role == "tool" {
			var rest strings.Builder
			for text, number := range splitAtImages(m.Content) {
				rest.WriteString(text)
				if number != noImage {
					label := fmt.Sprintf("Image %d", len(images)+1)
					rest.WriteString("[" + label + " follows in the next user message.]")
					images = append(images, label+" of the tool results: "+Image(number))
				}
			}
			m.Content = rest.String()
		}
		moved = append(moved, m)
		if len(images) > 0 && (i+1 == len(messages) || messages[i+1].Role != "tool") {
			moved = append(moved, Message{Role: "user", Content: strings.Join(images, "\n")})
			images = nil
		}
	}
	return moved
}
