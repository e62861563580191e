package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"lathe/internal/capacity"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/quant"
	"lathe/internal/spec"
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

// A sizing is a model's share of a device.
type sizing struct {
	engine.Config
	demand capacity.Demand
	// drafts names what it drafts with.
	drafts string
}

func (s sizing) cacheBytes() int { return s.Limits.Pages * s.demand.Page }

// speculate gives a model the drafter that the flags ask for, or else the best that leaves the cache three
// quarters of its size. Nil weights are random, and nothing can guess their output unless it is forced to try.
func (c *sizeFlags) speculate(m *model.Model, weights *checkpoint.Weights, d sizer, log *slog.Logger) (sizing, error) {
	s := c.SpeculativeConfig
	if len(s.ignored) > 0 {
		log.Warn("some settings of --speculative-config do not apply", "ignored", strings.Join(s.ignored, ","))
	}
	plain, err := c.size(m, d, false)
	if err != nil || s.method == "none" || s.method == "" && weights == nil {
		return plain, err
	}
	if s.method != "" && s.method != "auto" {
		with, err := c.sizeWith(s.method, m, weights, d)
		if errors.Is(err, model.ErrNoHead) {
			err = fmt.Errorf("%w; set the method of --speculative-config to self, suffix, auto or none", err)
		}
		return with, err
	}

	trunk := *m.Program
	for _, method := range []string{"mtp", "self", "suffix"} {
		with, err := c.sizeWith(method, m, weights, d)
		switch {
		case err == nil && 4*with.cacheBytes() >= 3*plain.cacheBytes():
			if with.Speculation.Suffix = true; method != "suffix" {
				with.drafts += " and suffix"
			}
			return with, nil
		case err == nil:
			log.Info("leaving a drafter out, to keep the memory for the cache", "method", method)
		case !errors.Is(err, model.ErrNoHead):
			log.Warn("leaving a drafter out", "method", method, "cause", err)
		}
		*m.Program = trunk
	}
	return plain, nil
}

func (c *sizeFlags) sizeWith(method string, m *model.Model, weights *checkpoint.Weights, d sizer) (sizing, error) {
	switch method {
	case "mtp":
		if err := m.AddHead(weights); err != nil {
			return sizing{}, err
		}
	case "self":
		m.Program.DraftItself()
	}
	if !c.UnroundedDrafts {
		quant.Drafter(m.Program)
	}
	s, err := c.size(m, d, true)
	if err != nil {
		return s, fmt.Errorf("with the drafter %s: %w", method, err)
	}
	s.Speculation = &spec.Config{Program: s.Program, Suffix: method == "suffix", Depth: c.SpeculativeConfig.depth, Balance: d.defaults().balance}
	if s.drafts = method; m.Program.Drafter != nil {
		s.drafts += fmt.Sprintf(" (%s)", humanize.IBytes(uint64(m.Program.DraftBytes())))
	}
	return s, nil
}
