package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/graph"
)

// speculation is the value of --speculative-config.
type speculation struct {
	method  string // empty unless the flag is given
	depth   int
	ignored []string
}

const methods = "auto, mtp, self, suffix or none"

func (s *speculation) UnmarshalText(text []byte) error {
	var keys map[string]json.RawMessage
	var c struct {
		Method, Model string
		Depth         json.RawMessage `json:"num_speculative_tokens"`
	}
	if errors.Join(json.Unmarshal(text, &keys), json.Unmarshal(text, &c)) != nil {
		return fmt.Errorf(`%q is not a JSON object such as {"method": "mtp", "num_speculative_tokens": 3}`, text)
	}
	method := strings.ToLower(c.Method)
	if named := strings.Trim(strings.ToLower(c.Model), "[]"); method == "" && (named == "ngram" || named == "suffix") {
		method, c.Model = named, ""
	}
	switch {
	case method == "":
		method = "auto"
	case method == "ngram" || method == "ngram_gpu":
		method = "suffix"
	case strings.HasSuffix(method, "_mtp"):
		method = "mtp"
	case !slices.Contains([]string{"auto", "mtp", "self", "suffix", "none"}, method):
		return fmt.Errorf("there is no method %q; use %s", c.Method, methods)
	}
	*s = speculation{method: method}
	var depth *int
	whole := c.Depth == nil || json.Unmarshal(c.Depth, &depth) == nil
	switch s.depth = or(depth, 0); {
	case c.Model != "" && method == "auto":
		return fmt.Errorf("a separate draft model is not supported; set the method to %s", methods)
	case method != "none" && (!whole || depth != nil && (s.depth < 1 || s.depth > graph.MostDrafts)):
		return fmt.Errorf("num_speculative_tokens must be an integer from 1 to %d; leave it out to have it chosen, or use the method none", graph.MostDrafts)
	}
	s.ignored = slices.DeleteFunc(slices.Sorted(maps.Keys(keys)), func(key string) bool {
		return strings.EqualFold(key, "method") || strings.EqualFold(key, "num_speculative_tokens") || strings.EqualFold(key, "model") && c.Model == ""
	})
	return nil
}
