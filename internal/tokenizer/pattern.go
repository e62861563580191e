package tokenizer

import (
	"fmt"
	"regexp"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// Patterns are written for Oniguruma and run here by regexp2, which follows .NET. The two accept
// much of the same syntax with other meanings (^, $, \w, \b, \h, {1,3}+, && and nested classes), so
// only constructs on which they agree are let through.
var sharedSyntax = func() *regexp.Regexp {
	const (
		escape  = `\\[pP]\{[LMNPSZ][a-z]?\}|\\[sSdDrntf]|\\[^0-9A-Za-z]`
		class   = `\[\^?(?:` + escape + `|[^\\\[\]])+\]`
		literal = `[^\\\[{(^$?*+]`
		open    = `\((?:\?(?:[:=!>]|<[=!]))?`
		// Enough for contractions. Beyond ASCII letters, the engines fold case differently.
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

// runeBuffers holds *[]rune, because regexp2 reads runes and a text may come in many small pieces.
var runeBuffers = sync.Pool{New: func() any { return new([]rune) }}

// splitPattern cuts text at both ends of every match, and keeps the matches, the gaps or both.
func splitPattern(expr string, keepMatches, keepGaps bool) (splitter, error) {
	if err := checkSyntax(expr); err != nil {
		return nil, err
	}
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
