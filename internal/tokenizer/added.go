package tokenizer

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// addedToken is an entry of added_tokens: a string that is cut out of the text before merging.
type addedToken struct {
	Content    string `json:"content"`
	Special    bool   `json:"special"`     // Decode may skip it
	Normalized bool   `json:"normalized"`  // matched after normalizing, not before
	SingleWord bool   `json:"single_word"` // not matched next to a word character
	LeftStrip  bool   `json:"lstrip"`      // takes the white space before it
	RightStrip bool   `json:"rstrip"`      // takes the white space after it
	SavedID    int    `json:"id"`          // the id in the file, which may differ from the real id

	id int32
}

// addedTokens indexes the added tokens. The zero value has none.
type addedTokens struct {
	raw, normalized matcher
	unnormalized    matcher // the tokens of normalized, as they are spelled before normalizing
	list            []AddedToken
	byContent       map[string]int32
	byID            map[int32]decodedToken
	size, longest   int
}

type decodedToken struct {
	bytes    []byte
	spelling string
	special  bool
}

// newAddedTokens numbers the tokens as the library does, ignoring the ids in the file. A token that is in the
// vocabulary keeps its id there, and the others get the ids after the vocabulary, in order.
func newAddedTokens(tokens []addedToken, t *Tokenizer, c *config) addedTokens {
	a := addedTokens{byContent: map[string]int32{}, byID: map[int32]decodedToken{}}
	next := int32(t.vocab.count)
	for _, token := range tokens {
		if token.Content == "" {
			continue
		}
		var known bool
		token.id, known = a.byContent[token.Content]
		if !known {
			token.id, known = t.vocab.findSpelled(token.Content)
		}
		if !known {
			token.id = next
			next++
		}
		text, m := token.Content, &a.raw
		if token.Normalized {
			text = t.normalize.apply(text)
			m = &a.normalized
		}
		if !token.Special || !c.splitSpecial {
			m.add(text, &token)
			if token.Normalized {
				a.unnormalized.add(token.Content, &token)
			}
			if token.Normalized && t.normalize.prepends() { // Its normalized text takes the space before it.
				a.unnormalized.add(" "+token.Content, &token)
			}
		}
		if _, repeated := a.byContent[token.Content]; !repeated {
			control := token.Special || slices.Contains(c.chatControl, token.Content)
			a.list = append(a.list, AddedToken{ID: token.id, Text: token.Content, Control: control})
		}
		// The library decodes an added token's normalized text like any other token. If normalizing changed the
		// text, the library no longer treats the token as special.
		a.byID[token.id] = decodedToken{t.decoder.tokenBytes(text), text, token.Special && text == token.Content}
		a.byContent[token.Content] = token.id
		a.size = max(a.size, int(token.id)+1)
		a.longest = max(a.longest, len(text), len(token.Content))
	}
	return a
}

// matcher finds added tokens in text with a trie. The zero value finds none.
type matcher struct {
	starts [256]bool // by a token's first byte, so that most text never touches the trie
	edges  map[edge]int32
	tokens map[int32]*addedToken // by the node where each ends
}

// edge leaves a node of the trie, whose root is node 0.
type edge struct {
	node int32
	b    byte
}

func (m *matcher) add(text string, token *addedToken) {
	if m.edges == nil {
		m.edges, m.tokens = map[edge]int32{}, map[int32]*addedToken{}
	}
	m.starts[text[0]] = true
	var node int32
	for i := range len(text) {
		e := edge{node, text[i]}
		if m.edges[e] == 0 {
			m.edges[e] = int32(len(m.edges) + 1)
		}
		node = m.edges[e]
	}
	m.tokens[node] = token
}

// A tokenFilter reports whether text[start:end] may be the token id. A nil filter allows every token.
type tokenFilter func(id int32, start, end int) bool

// find returns the leftmost token at or after from, or nil. If several tokens start at the same place, it
// returns the longest.
func (m *matcher) find(text string, from int, allow tokenFilter) (token *addedToken, start, end int) {
	if m.edges == nil {
		return nil, 0, 0
	}
	for start = from; start < len(text); start++ {
		if !m.starts[text[start]] {
			continue
		}
		var node int32
		for i := start; i < len(text); i++ {
			node = m.edges[edge{node, text[i]}]
			if node == 0 {
				break
			}
			if found := m.tokens[node]; found != nil && (allow == nil || allow(found.id, start, i+1)) {
				token, end = found, i+1
			}
		}
		if token != nil {
			break
		}
	}
	return token, start, end
}

// split cuts text at its added tokens. In order, it passes each token's id to emit, and each non-empty piece of
// other text, with its offset, to plain.
func (m *matcher) split(text string, allow tokenFilter, emit func(int32), plain func(string, int)) {
	done := 0
	// As in the library, the search resumes where a match ends, not after the spaces it strips.
	for token, start, end := m.find(text, 0, allow); token != nil; token, start, end = m.find(text, end, allow) {
		if token.SingleWord && touchesWord(text, start, end) {
			continue
		}
		before := text[done:max(done, start)]
		if token.LeftStrip {
			before = strings.TrimRightFunc(before, unicode.IsSpace)
		}
		if before != "" {
			plain(before, done)
		}
		emit(token.id)
		if token.RightStrip {
			done = len(text) - len(strings.TrimLeftFunc(text[max(done, end):], unicode.IsSpace))
		} else {
			done = end
		}
	}
	if done < len(text) {
		plain(text[done:], done)
	}
}

func touchesWord(text string, start, end int) bool {
	// At either end of the text these are U+FFFD, which is no word character.
	before, _ := utf8.DecodeLastRuneInString(text[:start])
	after, _ := utf8.DecodeRuneInString(text[end:])
	return isWord(before) || isWord(after)
}
