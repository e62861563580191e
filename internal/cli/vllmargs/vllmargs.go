// Package vllmargs reads a command line that was written for `vllm serve`, and its --config file. It normalizes
// Lathe's own flags to --name=value, and decides whether each of vLLM's other flags is ignored or refused.
//
// These always hold:
//   - No flag is dropped silently: it is passed on, listed as ignored, or refused.
//   - No message quotes the value of one of Lathe's flags, or a stray word, since either may be an API key.
package vllmargs

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A Kind says what follows a flag.
type Kind int

// The kinds.
const (
	Switch   Kind = iota // nothing
	Value                // one word
	Optional             // one word, or nothing
	List                 // one word or more
	Object               // a JSON object, whole or key by key
)

// Line is a normalized command line.
type Line struct {
	// Args has --name=value for each value of Lathe's flags, and then the model.
	Args []string
	// Ignored names the flags that do not apply.
	Ignored []string
	// Refused, unless it is nil, names every flag that is unknown or cannot be honoured.
	Refused error
}

// A setting is what the command line, or the config file, says about one flag. A switch has the value true or false.
type setting struct {
	spelling string // as it was last given
	values   []string
}

type settings map[string]*setting

// Read takes the words after the command, and the kinds of Lathe's own flags by name.
func Read(words []string, own map[string]Kind) (Line, error) {
	known := newKnownFlags(own)
	given, unknown, err := known.readWords(words)
	if err != nil {
		return Line{}, errors.Join(unknown, err)
	}
	if file := given["config"]; file != nil {
		saved, err := known.readFile(file.values[0])
		if err != nil {
			return Line{}, err
		}
		maps.Copy(saved, given)
		given = saved
	}
	if err := given.findModel(); err != nil {
		return Line{}, cmp.Or(unknown, err) // the model may have been taken for an unknown flag's value
	}

	line := Line{Refused: unknown}
	var refusals []string
	for _, name := range slices.Sorted(maps.Keys(given)) {
		s := given[name]
		if f, isVLLMOnly := vllmOnly[name]; isVLLMOnly {
			if found := f.refusals(name, s); len(found) > 0 {
				refusals = append(refusals, found...)
			} else if f.refusal == "" {
				line.Ignored = append(line.Ignored, s.spelling+f.remark)
			}
		} else if _, isOwn := own[name]; isOwn {
			for _, value := range s.values {
				if value != none || own[name] == List {
					line.Args = append(line.Args, "--"+name+"="+value)
				}
			}
		}
	}
	if model := given["model"]; model != nil {
		line.Args = append(line.Args, "--", model.values[0])
	}
	if len(refusals) > 0 {
		line.Refused = errors.Join(unknown, errors.New("cannot honour "+strings.Join(refusals, "; ")))
	}
	return line, nil
}

// none is how vLLM's users leave a flag at its default.
const none = "None"

// findModel checks that a model is named. A model that follows --served-model-name has been read as the last of those
// names, and is moved from there.
func (given settings) findModel() error {
	if given["model"] != nil || given["help"] != nil || given["version"] != nil {
		return nil
	}
	names := given["served-model-name"]
	if names == nil || len(names.values) < 2 {
		return errors.New("no model is named; put its folder or its name on the Hub right after the command")
	}
	last := len(names.values) - 1
	given["model"] = &setting{values: names.values[last:]}
	names.values = names.values[:last]
	return nil
}

// add records one use of a flag. Lists grow, dotted keys join their object, and otherwise the last use wins.
func (given settings) add(f flag, values []string) error {
	s := given[f.name]
	if s == nil {
		s = &setting{}
		given[f.name] = s
	}
	s.spelling = f.spelling
	switch {
	case f.kind == Switch:
		on, ok := true, true
		if len(values) > 0 {
			on, ok = parseBool(values[0])
		}
		if !ok || len(values) > 1 {
			return fmt.Errorf("%s is true or false", f.spelling)
		}
		s.values = []string{fmt.Sprint(on != f.negated)}
	case len(values) == 0 && f.kind == Optional:
		s.values = []string{none}
	case len(values) == 0:
		return fmt.Errorf("%s needs a value", f.spelling)
	case f.kind == List:
		s.values = append(s.values, values...)
	case len(values) > 1:
		return fmt.Errorf("%s takes one value", f.spelling)
	case f.key != "":
		whole, err := withKey(s.values, f.key, values[0])
		if err != nil {
			return fmt.Errorf("%s: %w", f.spelling, err)
		}
		s.values = []string{whole}
	default:
		s.values = values
	}
	return nil
}

func parseBool(word string) (on, ok bool) {
	switch strings.ToLower(word) {
	case "true", "yes", "on", "1":
		return true, true
	case "false", "no", "off", "0":
		return false, true
	}
	return false, false
}

// refusals returns a message for each part of the setting that Lathe cannot honour, with the reason.
func (f vllmOnlyFlag) refusals(name string, s *setting) (found []string) {
	if value := strings.Join(s.values, " "); !f.allows(value) {
		return []string{fmt.Sprintf("%s (%s)", s.spelling, f.refusal)}
	}
	var keys map[string]json.RawMessage
	if json.Unmarshal([]byte(s.values[0]), &keys) != nil {
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		value := string(keys[key])
		_ = json.Unmarshal(keys[key], &value) // strips a string's quotes, and leaves the rest as it is
		if part := vllmOnly[name+"."+key]; !part.allows(value) {
			found = append(found, fmt.Sprintf("--%s.%s (%s)", name, key, part.refusal))
		}
	}
	return found
}

func (f vllmOnlyFlag) allows(value string) bool {
	unset := slices.Contains([]string{"", none, "null", "false", "{}"}, value)
	return f.refusal == "" || unset || slices.Contains(f.allowed, value)
}
