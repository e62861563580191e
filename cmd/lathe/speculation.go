package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/graph"
	"lathe/internal/loader/sizing"
)

// speculation is the value of --speculative-config. It maps vLLM's methods to Lathe's.
type speculation sizing.Speculation

// separateMethods are those whose drafter has a checkpoint of its own. That checkpoint's config decides which is used.
var separateMethods = []string{"draft_model", "eagle3", "dflash", "dspark"}

func (s *speculation) UnmarshalText(text []byte) error {
	var keys map[string]json.RawMessage
	var given struct {
		Method, Model, Revision string
		Depth                   json.RawMessage `json:"num_speculative_tokens"`
	}
	if errors.Join(json.Unmarshal(text, &keys), json.Unmarshal(text, &given)) != nil {
		return fmt.Errorf(`%q is not a JSON object such as {"method": "mtp", "num_speculative_tokens": 3}`, text)
	}
	method := strings.ToLower(given.Method)
	// vLLM also takes these two methods as the name of a model.
	if name := strings.Trim(strings.ToLower(given.Model), "[]"); method == "" && (name == "ngram" || name == "suffix") {
		method = name
		given.Model = ""
	}
	separate := given.Model != "" && (method == "" || method == "auto" || slices.Contains(separateMethods, method))
	switch {
	case separate:
		method = "auto"
	case slices.Contains(separateMethods, method):
		*s = speculation{Unavailable: fmt.Sprintf("the method %q needs a model", given.Method)}
		return nil
	case method == "":
		method = "auto"
	case method == "ngram" || method == "ngram_gpu":
		method = "suffix"
	case strings.HasSuffix(method, "_mtp"):
		method = "mtp"
	case !slices.Contains([]string{"auto", "mtp", "self", "suffix", "none"}, method):
		*s = speculation{Unavailable: fmt.Sprintf("the method %q is not one of auto, mtp, self, suffix, %s and none",
			given.Method, strings.Join(separateMethods, ", "))}
		return nil
	}

	*s = speculation{Method: method}
	if separate {
		s.Model = given.Model
		s.Revision = given.Revision
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		name := strings.ToLower(key)
		used := name == "method" || name == "num_speculative_tokens" || name == "model" && given.Model == "" ||
			separate && (name == "model" || name == "revision")
		if !used {
			s.Ignored = append(s.Ignored, key)
		}
	}
	if method == "none" || given.Depth == nil {
		return nil
	}
	var depth *int // null leaves it nil
	if json.Unmarshal(given.Depth, &depth) != nil || valueOr(depth, 1) < 1 {
		return fmt.Errorf("num_speculative_tokens must be an integer from 1 to %d; "+
			"leave it out to have it chosen, or use the method none", graph.MaxDrafts)
	}
	s.TooDeep = valueOr(depth, 0) > graph.MaxDrafts
	if !s.TooDeep {
		s.Depth = valueOr(depth, 0)
	}
	return nil
}
