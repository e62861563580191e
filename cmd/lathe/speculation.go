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
	// vLLM also takes these two methods as the name of a model.
	name := strings.Trim(strings.ToLower(given.Model), "[]")
	if given.Method == "" && (name == "ngram" || name == "suffix") {
		given.Method = name
		given.Model = ""
	}
	method, separate, unavailable := translateMethod(given.Method, given.Model != "")
	if unavailable != "" {
		*s = speculation{Unavailable: unavailable}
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

// translateMethod returns Lathe's name for one of vLLM's methods, and whether the given model is its drafter, or
// else why the method cannot be used.
func translateMethod(given string, hasModel bool) (method string, separate bool, unavailable string) {
	method = strings.ToLower(given)
	switch {
	case method == "" || method == "auto":
		return "auto", hasModel, ""
	case slices.Contains(separateMethods, method):
		if !hasModel {
			return "", false, fmt.Sprintf("the method %q needs a model", given)
		}
		return "auto", true, ""
	case method == "ngram" || method == "ngram_gpu":
		return "suffix", false, ""
	case strings.HasSuffix(method, "_mtp"):
		return "mtp", false, ""
	case slices.Contains([]string{"mtp", "self", "suffix", "none"}, method):
		return method, false, ""
	}
	return "", false, fmt.Sprintf("the method %q is not one of auto, mtp, self, suffix, %s and none",
		given, strings.Join(separateMethods, ", "))
}
