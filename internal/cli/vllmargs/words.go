package vllmargs

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// isFlag tells a flag from a value, which may be a negative number or a text that starts with a dash.
var isFlag = regexp.MustCompile(`^--?[A-Za-z][\w.+-]*(=|$)`).MatchString

// joinedLevel matches -O3, the only flag whose value may follow it without a space or an equals sign.
var joinedLevel = regexp.MustCompile(`^-O(\d)$`)

// readWords reads the command line. It continues past unknown flags and joins their errors in unknown, so that one
// message can list every obstacle.
func (v knownFlags) readWords(words []string) (_ settings, unknown, _ error) {
	given, previous := settings{}, "the command"
	for len(words) > 0 {
		word := joinedLevel.ReplaceAllString(words[0], "-O=$1")
		words = words[1:]
		if word == "--" && len(words) > 0 {
			word, words = "--model="+words[0], words[1:]
		}
		if !isFlag(word) {
			if given["model"] != nil {
				return nil, unknown, fmt.Errorf("there is a word too many after %s; quote a value that has spaces",
					previous)
			}
			given["model"] = &setting{values: []string{word}}
			previous = "the model"
			continue
		}
		spelling, value, joined := strings.Cut(word, "=")
		f, err := v.find(spelling)
		if err != nil {
			unknown = errors.Join(unknown, err)
			if !joined {
				words = words[flag{kind: List}.countValues(words):] // skips whatever may be its values
			}
			continue
		}
		values := []string{value}
		if !joined {
			n := f.countValues(words)
			values, words = words[:n:n], words[n:]
		}
		if given[f.name] != nil && f.name == "model" {
			return nil, unknown, errors.New("the model is named twice")
		}
		if given[f.name] != nil && f.name == "config" {
			return nil, unknown, errors.New("--config is given twice; put the settings in one file")
		}
		if err := given.add(f, values); err != nil {
			return nil, unknown, err
		}
		previous = f.spelling
	}
	return given, unknown, nil
}

// countValues returns how many of the next words are values of the flag.
func (f flag) countValues(words []string) (n int) {
	for f.kind != Switch && n < len(words) && !isFlag(words[n]) && words[n] != "--" && (n == 0 || f.kind == List) {
		n++
	}
	return n
}
