package tokenizer

import (
	"fmt"
	"regexp"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// sharedSyntax matches the constructs on which two regex engines agree. Split patterns are written for
// Oniguruma, but run here on regexp2, which follows .NET. The engines give different meanings to ^, $, \w, \b,
// \h, {1,3}+, && and nested classes, so patterns that use them are refused.
var sharedSyntax = func() *regexp.Regexp {
	const (
		escape  = `\\[pP]\{[LMNPSZ][a-z]?\}|\\[sSdDrntf]|\\[^0-9A-Za-z]`
		class   = `\[\^?(?:` + escape + `|[^\\\[\]])+\]`
		literal = `[^\\\[{(^$?*+]`
		open    = `\((?:\?(?:[:=!>]|<[=!]))?`
		// This is enough for English contractions. The engines fold case differently beyond ASCII letters.
		caseless = `\(\?i:(?:[a-z'|]|\[[a-z]+\])+\)`
		repeat   = `[?*+][?+]?|\{\d+,\d*\}\??|\{\d+\}`
		atom     = escape + `|` + class + `|` + caseless + `|` + literal
	)
	return regexp.MustCompile(`^(?:(?:` + atom + `)(?:` + repeat + `)?|` + open + `)*`)
}()

// unsharedSyntax finds what sharedSyntax cannot exclude: the intersection of classes, and caseless
// letters that Oniguruma also matches to one character, as "ss" to ß.
var unsharedSyntax = regexp.MustCompile(`&&|\(\?i:[^)]*(?:s[st]|f[fil])`)

func checkSyntax(expr string) error {
	at := len(sharedSyntax.FindString(expr))
	if found := unsharedSyntax.FindStringIndex(expr); found != nil {
		at = min(at, found[0])
	}
	if at < len(expr) {
		return unsupported("the syntax at `%.12s` in the pattern `%s`", expr[at:], expr)
	}
	return nil
}

// runeBuffers is a pool of *[]rune. regexp2 reads runes, and a text may come in many small pieces.
var runeBuffers = sync.Pool{New: func() any { return new([]rune) }}

// splitPattern cuts text at both ends of every match, and keeps the matches, the gaps or both.
func splitPattern(expr string, keepMatches, keepGaps bool) (splitter, error) {
	if err := checkSyntax(expr); err != nil {
		return nil, err
	}
	return compileSplit(expr, keepMatches, keepGaps)
}

// compileSplit is splitPattern for a pattern that is written for regexp2.
func compileSplit(expr string, keepMatches, keepGaps bool) (splitter, error) {
	// Without a limit on its stack or its time, matching cannot fail.
	re, err := regexp2.Compile(expr, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return nil, fmt.Errorf("invalid pattern: %w", err)
	}
	return func(text string, emit func(string)) {
		buffer := runeBuffers.Get().(*[]rune)
		defer runeBuffers.Put(buffer)
		runes := slices.Grow((*buffer)[:0], utf8.RuneCountInString(text))
		for _, r := range text {
			runes = append(runes, standIn(r))
		}
		*buffer = runes

		done := 0 // runes cut from the front of text
		cut := func(end int, keep bool) {
			size := 0
			for ; done < end; done++ {
				_, n := utf8.DecodeRuneInString(text[size:])
				size += n
			}
			if keep && size > 0 {
				emit(text[:size])
			}
			text = text[size:]
		}
		err := re.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
			start, length, _ := match.GroupRange(0)
			cut(start, keepGaps)
			cut(start+length, keepMatches)
			return true
		})
		if err != nil {
			panic(fmt.Sprintf("tokenizer: matching `%s`: %v", expr, err))
		}
		cut(len(runes), keepGaps)
	}, nil
}
