package tokenizer

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// Files holds the contents of a checkpoint's tokenizer files. It needs Tokenizer or Tiktoken.
type Files struct {
	Tokenizer []byte // tokenizer.json
	Tiktoken  []byte // tiktoken.model, which is read only if Tokenizer is nil
	Config    []byte // tokenizer_config.json
	// transformers reads these two older files only if Config has no added_tokens_decoder.
	SpecialTokensMap []byte // special_tokens_map.json
	AddedTokens      []byte // added_tokens.json
}

// standardTokenNames is in the order in which transformers adds the tokens.
var standardTokenNames = []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token",
	"mask_token"}

// config is what the files beside tokenizer.json say about added tokens.
type config struct {
	listed map[int]addedToken // added_tokens_decoder, or else added_tokens.json
	legacy bool               // there is no added_tokens_decoder

	names []string              // the keys of named, in the order in which their tokens are added
	named map[string]addedToken // eos_token and the like
	extra []addedToken          // special tokens without a name

	splitSpecial bool     // split_special_tokens
	chatControl  []string // chat_control_tokens
}

func parseConfig(files Files) (*config, error) {
	settings := gjson.ParseBytes(files.Config)
	decoder := settings.Get("added_tokens_decoder")
	c := &config{
		listed:       map[int]addedToken{},
		legacy:       !decoder.Exists(),
		names:        slices.Clone(standardTokenNames),
		named:        map[string]addedToken{},
		splitSpecial: settings.Get("split_special_tokens").Bool(),
	}
	for _, token := range settings.Get("chat_control_tokens").Array() {
		c.chatControl = append(c.chatControl, token.Str)
	}
	c.readNamed(settings)
	c.extra = tokenList(settings.Get("extra_special_tokens"))
	if len(c.extra) == 0 {
		c.extra = tokenList(settings.Get("additional_special_tokens"))
	}
	if c.legacy {
		return c, c.readLegacy(files)
	}
	for key, value := range decoder.Map() {
		id, err := strconv.Atoi(key)
		token, ok := savedToken(value, false)
		if err != nil || !ok || !value.IsObject() {
			return nil, fmt.Errorf("tokenizer_config.json: added_tokens_decoder: "+
				"the entry %.40q must map an id to an object with a content", key)
		}
		c.listed[id] = token
	}
	return c, nil
}

func (c *config) readLegacy(files Files) error {
	tokensMap := gjson.ParseBytes(files.SpecialTokensMap)
	c.readNamed(tokensMap)
	c.extra = append(c.extra, tokenList(tokensMap.Get("extra_special_tokens"))...)

	var ids map[string]int
	if err := unmarshalOptional(json.RawMessage(files.AddedTokens), &ids); err != nil {
		return fmt.Errorf("added_tokens.json: must map tokens to ids: %w", err)
	}
	special := map[string]bool{}
	for _, name := range standardTokenNames {
		special[c.named[name].Content] = true
	}
	for _, token := range c.extra {
		special[token.Content] = true
	}
	for _, content := range slices.Sorted(maps.Keys(ids)) {
		c.listed[ids[content]] = addedToken{Content: content, Special: special[content], Normalized: !special[content]}
	}
	configHasList := gjson.GetBytes(files.Config, "extra_special_tokens").IsArray() ||
		gjson.GetBytes(files.Config, "additional_special_tokens").IsArray()
	if len(c.extra) == 0 && !configHasList {
		c.extra = tokenList(tokensMap.Get("additional_special_tokens"))
	}
	return nil
}

// readNamed reads the keys that end in _token, and extra_special_tokens if that is an object.
func (c *config) readNamed(settings gjson.Result) {
	set := func(name string, value gjson.Result) {
		token, ok := savedToken(value, true)
		_, known := c.named[name]
		switch {
		case slices.Contains(standardTokenNames, name):
			c.named[name] = token
		case ok && !known: // for a model's own names, tokenizer_config.json wins over the older file
			c.names = append(c.names, name)
			c.named[name] = token
		}
	}
	for key, value := range settings.ForEach {
		if strings.HasSuffix(key.Str, "_token") {
			set(key.Str, value)
		}
	}
	if extra := settings.Get("extra_special_tokens"); extra.IsObject() {
		for key, value := range extra.ForEach {
			set(key.Str, value)
		}
	}
}

// isNamed reports whether a token is eos_token or the like, or one of the extra special tokens.
func (c *config) isNamed(content string) bool {
	tokens := slices.AppendSeq(slices.Clone(c.extra), maps.Values(c.named))
	return slices.ContainsFunc(tokens, func(token addedToken) bool { return token.Content == content })
}

// savedToken reads a string or a saved AddedToken. special is the default for a value that does not say whether
// it is special.
func savedToken(value gjson.Result, special bool) (token addedToken, ok bool) {
	if value.Type == gjson.String {
		return addedToken{Content: value.Str, Special: special}, true
	}
	if value.Get("content").Type != gjson.String || json.Unmarshal([]byte(value.Raw), &token) != nil {
		return addedToken{}, false
	}
	if !value.Get("special").Exists() {
		token.Special = special
	}
	if !value.Get("normalized").Exists() {
		token.Normalized = !token.Special
	}
	return token, true
}

func tokenList(list gjson.Result) (tokens []addedToken) {
	if !list.IsArray() {
		return nil
	}
	for _, value := range list.Array() {
		if token, ok := savedToken(value, true); ok {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

// extend returns tokenizer.json's added tokens with those that transformers adds to them. The listed
// ids only give the order: a new token gets the next free id, as it does in transformers.
func (c *config) extend(own []addedToken) []addedToken {
	tokens := slices.Clone(own)
	listed := maps.Clone(c.listed)
	position := map[string]int{}
	for i, token := range tokens {
		position[token.Content] = i
		if c.legacy {
			listed[token.SavedID] = token
		}
	}
	add := func(token addedToken) {
		if at, known := position[token.Content]; known {
			token.Special = token.Special || tokens[at].Special
			tokens[at] = token
			return
		}
		position[token.Content] = len(tokens)
		tokens = append(tokens, token)
	}

	var named []addedToken
	isNamed := map[string]bool{}
	for _, name := range c.names {
		named = append(named, c.named[name])
		isNamed[c.named[name].Content] = true
	}
	for _, id := range slices.Sorted(maps.Keys(listed)) {
		token := listed[id]
		token.Special = token.Special || isNamed[token.Content]
		add(token)
	}
	// A token that is already in one of the lists keeps the options that it has there.
	inLists := len(tokens)
	for _, token := range append(named, c.extra...) {
		if at, known := position[token.Content]; !known || at >= inLists {
			token.Special = true
			add(token)
		}
	}
	return tokens
}
