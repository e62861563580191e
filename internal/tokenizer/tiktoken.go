package tokenizer

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// A tiktoken.model holds only ranked tokens. The split pattern and the number of special tokens are in Python code
// in the checkpoint, which is never run. These are the values in Kimi's tokenization_kimi.py.
const (
	kimiClass         = "tokenization_kimi.TikTokenTokenizer"
	kimiSpecialTokens = 256

	// Kimi's pattern intersects two classes, as in [\p{Lo}&&[^\p{Han}]]. regexp2 writes that as a subtraction.
	kimiUpper       = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}-[\p{Han}]]`
	kimiLower       = `[\p{Ll}\p{Lm}\p{Lo}\p{M}-[\p{Han}]]`
	kimiContraction = `(?i:'s|'t|'re|'ve|'m|'ll|'d)?`
	kimiPattern     = `\p{Han}+` +
		`|[^\r\n\p{L}\p{N}]?` + kimiUpper + `*` + kimiLower + `+` + kimiContraction +
		`|[^\r\n\p{L}\p{N}]?` + kimiUpper + `+` + kimiLower + `*` + kimiContraction +
		`|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

// parseTiktoken reads a tiktoken.model. For this format, the tiktoken library is the specification.
func parseTiktoken(files Files, c *config) (*Tokenizer, error) {
	// The class may have the name of another repository before it.
	class := gjson.GetBytes(files.Config, "auto_map.AutoTokenizer.0").Str
	if !strings.HasSuffix(class, kimiClass) {
		return nil, unsupported("the split pattern of the class %q (auto_map in tokenizer_config.json)", class)
	}
	vocab, err := parseRanks(files.Tiktoken)
	if err != nil {
		return nil, err
	}
	split, err := compileSplit(kimiPattern, true, true)
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{vocab: vocab, decoded: vocab, splitters: []splitter{split}, splitting: kimiPattern}
	t.bpe = newBPE(vocab, mergesByRank(vocab), true)

	tokens := make([]addedToken, kimiSpecialTokens)
	for i := range tokens {
		id := vocab.count + i
		tokens[i] = addedToken{Content: fmt.Sprintf("<|reserved_token_%d|>", id), Special: true}
		// tiktoken matches a special token exactly, whatever other options its entry has.
		if listed, ok := c.listed[id]; ok {
			tokens[i] = addedToken{Content: listed.Content, Special: listed.Special || c.isNamed(listed.Content)}
		}
	}
	t.added = newAddedTokens(tokens, t, c)
	for i, token := range tokens {
		if id := vocab.count + i; int(t.added.byContent[token.Content]) != id {
			return nil, fmt.Errorf("the added token %d, %q, is empty or repeats another token", id, token.Content)
		}
	}
	for id, token := range c.listed {
		if id < vocab.count || id >= t.Size() {
			return nil, fmt.Errorf("there are %d tokens, so tokenizer_config.json cannot give %q the id %d",
				vocab.count, token.Content, id)
		}
	}
	return t, nil
}

// parseRanks reads lines that hold a token in base64 and its rank, which is also its id.
func parseRanks(file []byte) (*vocabulary, error) {
	lines := bytes.Count(file, []byte("\n")) + 1
	if lines > maxID {
		return nil, fmt.Errorf("there are more than %d lines", maxID)
	}
	vocab := newVocabulary(lines)
	for line := range bytes.Lines(file) {
		line = bytes.TrimSpace(line)
		if len(line) == 0 {
			continue
		}
		encoded, number, _ := strings.Cut(string(line), " ")
		token, badToken := base64.StdEncoding.DecodeString(encoded)
		rank, badRank := strconv.Atoi(number)
		if badToken != nil || badRank != nil || rank < 0 || rank > maxID {
			return nil, fmt.Errorf("the line %.60q is not a token in base64 and a rank", line)
		}
		if _, repeated := vocab.find(string(token)); repeated || vocab.bytes(int32(rank)) != nil {
			return nil, fmt.Errorf("the line %.60q repeats a token or a rank", line)
		}
		vocab.add(int32(rank), token)
	}
	if vocab.size() != vocab.count {
		return nil, fmt.Errorf("there are %d tokens, but the ranks reach %d", vocab.count, vocab.size()-1)
	}
	for b := range 256 {
		if _, ok := vocab.find(string([]byte{byte(b)})); !ok {
			return nil, fmt.Errorf("the byte 0x%02X has no token", b)
		}
	}
	return vocab, nil
}

// mergesByRank lists tiktoken's merges: any two tokens merge if their bytes together are a token, at its rank.
func mergesByRank(vocab *vocabulary) map[pair]merge {
	merges := make(map[pair]merge, 2*vocab.count)
	for id := range int32(vocab.size()) {
		token := string(vocab.bytes(id))
		for cut := 1; cut < len(token); cut++ {
			left, ok := vocab.find(token[:cut])
			if !ok {
				continue
			}
			if right, ok := vocab.find(token[cut:]); ok {
				merges[pair{left, right}] = merge{priority: id, id: id}
			}
		}
	}
	return merges
}
