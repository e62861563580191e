package frontend

import (
	"context"
	"errors"
	"slices"
	"sort"
	"strings"

	"lathe/internal/frontend/apierror"
)

// A promptLayout is a tokenized conversation in which each image is still a single placeholder token.
type promptLayout struct {
	ids          []int32
	images       []*image // in the prompt's order
	placeholders []int    // the index in ids of each image's placeholder
}

var errPlaceholder = errors.New("the tokenizer does not read the image placeholder as one token")

// layout finds the image placeholders among the ids that encodeChat returned for text, and loads the images.
func (in *ChatInput) layout(ctx context.Context, text string, ids []int32) (*promptLayout, error) {
	fe := in.frontend
	if fe.Vision == nil || len(in.images) == 0 {
		return &promptLayout{ids: ids}, nil
	}
	token := fe.Vision.Token
	placeholder := string(fe.Tokenizer.Bytes(token))
	shown := in.prompt.Images
	for _, s := range shown {
		if placeholder == "" || strings.Count(text[s.From:s.To], placeholder) != 1 {
			return nil, apierror.Invalid(in.images[s.Image].param,
				"is an image, but the chat template does not write the model's placeholder for it; "+
					"serve the model with its own template")
		}
	}
	l := &promptLayout{ids: ids}
	for at, id := range ids {
		if id == token {
			l.placeholders = append(l.placeholders, at)
		}
	}
	if len(l.placeholders) != len(shown) {
		return nil, errPlaceholder
	}
	for _, s := range shown {
		l.images = append(l.images, in.images[s.Image])
	}
	return l, in.loadImages(ctx, l.images)
}

// expandedLen returns how many tokens the first n ids become once their placeholders are expanded.
func (l *promptLayout) expandedLen(n int) int {
	tokens := n
	for i, at := range l.placeholders {
		if at < n {
			tokens += l.images[i].tokens - 1
		}
	}
	return tokens
}

func (l *promptLayout) tokens() int { return l.expandedLen(len(l.ids)) }

// expand returns the prompt with each placeholder replaced by the tokens of its image, and sets the images' positions.
func (l *promptLayout) expand() []int32 {
	if len(l.images) == 0 {
		return l.ids
	}
	ids, done := make([]int32, 0, l.tokens()), 0
	for i, at := range l.placeholders {
		ids = append(ids, l.ids[done:at]...)
		done = at + 1
		ids = l.images[i].appendTo(ids, l.ids[at])
	}
	return append(ids, l.ids[done:]...)
}

// truncate keeps at most the given number of tokens, from the start or from the end. An image that the cut would split
// is dropped whole.
func (l *promptLayout) truncate(tokens int, keepFirst bool) {
	n := len(l.ids)
	kept := sort.Search(n, func(k int) bool {
		if keepFirst {
			return l.expandedLen(k+1) > tokens
		}
		return l.tokens()-l.expandedLen(n-k-1) > tokens
	})
	from, to := n-kept, n
	if keepFirst {
		from, to = 0, kept
	}
	low, _ := slices.BinarySearch(l.placeholders, from)
	high, _ := slices.BinarySearch(l.placeholders, to)
	l.ids = slices.Clone(l.ids[from:to])
	l.images = slices.Clone(l.images[low:high])
	l.placeholders = l.placeholders[low:high]
	for i := range l.placeholders {
		l.placeholders[i] -= from
	}
}
