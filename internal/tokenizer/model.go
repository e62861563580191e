package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// maxID bounds the tables that a damaged file can make us allocate. It is 16 times the size of the
// largest vocabularies in use.
const maxID = 1 << 22

// parseModel reads the "model" section. pieces says that it is in SentencePiece's style.
func parseModel(section gjson.Result, pieces bool) (*bpe, error) {
	model := section.Map()
	// Old files, GPT-2's among them, do not name the type.
	if kind := model["type"]; kind.Exists() && kind.Str != "BPE" {
		return nil, unsupported("type %s", kind.Raw)
	}
	if !model["vocab"].IsObject() || !model["merges"].IsArray() {
		return nil, errors.New(`a BPE model needs "vocab" and "merges"`)
	}
	for _, name := range []string{"dropout", "continuing_subword_prefix", "end_of_word_suffix"} {
		if option := model[name]; option.Num != 0 || option.Str != "" {
			return nil, unsupported("%s %s", name, option.Raw)
		}
	}
	vocab, err := parseVocabulary(model["vocab"], pieces)
	if err != nil {
		return nil, fmt.Errorf("vocab: %w", err)
	}
	merges, err := parseMerges(model["merges"], vocab)
	if err != nil {
		return nil, fmt.Errorf("merges: %w", err)
	}
	b := newBPE(vocab, merges, model["ignore_merges"].Bool())
	if pieces {
		unknown, ok := vocab.find(model["unk_token"].Str)
		if !ok && model["unk_token"].Type != gjson.Null {
			return nil, fmt.Errorf("vocab lacks the unk_token %.80s", model["unk_token"].Raw)
		}
		b.usePieces(pieceModel{unknown: unknown, fuse: model["fuse_unk"].Bool()}, model["byte_fallback"].Bool())
		return b, nil
	}
	// These two options say what happens to a byte that has no token, so they matter only if such a byte exists.
	if slices.Contains(b.byteIDs[:], noToken) {
		if model["byte_fallback"].Bool() {
			return nil, unsupported("byte_fallback in a byte-level vocabulary")
		}
		if model["unk_token"].Type != gjson.Null {
			return nil, unsupported("unk_token for bytes that the vocabulary lacks")
		}
	}
	return b, nil
}

func parseVocabulary(object gjson.Result, plain bool) (*vocabulary, error) {
	vocab := newVocabulary(count(object))
	vocab.plain = plain
	var bytes []byte
	for token, number := range object.ForEach {
		id := int32(number.Num)
		if number.Type != gjson.Number || float64(id) != number.Num || id < 0 || id > maxID {
			return nil, fmt.Errorf("token %s has the id %.20s, not one from 0 to %d", token.Raw, number.Raw, maxID)
		}
		if vocab.bytes(id) != nil {
			return nil, fmt.Errorf("two tokens have the id %d", id)
		}
		if plain {
			vocab.add(id, []byte(token.Str))
			continue
		}
		var spelled bool
		bytes, spelled = unspell(bytes[:0], token.Str)
		if spelled {
			vocab.add(id, bytes)
		} else {
			vocab.addForeign(id, bytes)
		}
	}
	if vocab.count == 0 {
		return nil, errors.New("there are no tokens")
	}
	return vocab, nil
}

func parseMerges(list gjson.Result, vocab *vocabulary) (map[pair]merge, error) {
	merges := make(map[pair]merge, count(list))
	var priority int32
	for _, entry := range list.ForEach {
		if strings.HasPrefix(entry.Str, "#version") { // the heading of a merges.txt
			continue
		}
		left, right := mergeParts(entry)
		if left == "" || right == "" {
			return nil, fmt.Errorf("%.80s is not two tokens", entry.Raw)
		}
		var ids [3]int32
		for i, token := range [3]string{left, right, left + right} {
			var ok bool
			ids[i], ok = vocab.findSpelled(token)
			if !ok {
				return nil, fmt.Errorf("%q and %q need the token %q, which vocab lacks", left, right, token)
			}
		}
		merges[pair{ids[0], ids[1]}] = merge{priority, ids[2]}
		priority++
	}
	return merges, nil
}

// mergeParts reads either spelling of a merge, "a b" or ["a", "b"]. A malformed one has an empty part.
func mergeParts(entry gjson.Result) (left, right string) {
	if !entry.IsArray() {
		left, right, _ = strings.Cut(entry.Str, " ")
		return left, right
	}
	n := 0
	for _, part := range entry.ForEach {
		left, right = right, part.Str
		n++
	}
	if n != 2 {
		return "", ""
	}
	return left, right
}

// count returns the number of items, so that a table can be allocated at its final size. Growing the table would
// double the peak memory.
func count(container gjson.Result) int {
	n := 0
	for range container.ForEach {
		n++
	}
	return n
}
