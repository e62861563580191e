package tokenizer

import (
	"sort"
	"unicode"

	"golang.org/x/text/unicode/rangetable"
)

// The library's components use different versions of Unicode, and Go 1.26 uses yet another, Unicode 15. The
// tests compare every character, so they fail if either side changes its version.
var (
	normalizerRepertoire = rangetable.Assigned("9.0.0")
	patternRepertoire    = rangetable.Assigned("16.0.0")

	// The Digits pre-tokenizer follows Unicode 17, which added these numbers.
	newerNumbers = &unicode.RangeTable{R32: []unicode.Range32{
		{Lo: 0x11DE0, Hi: 0x11DE9, Stride: 1}, {Lo: 0x16FF4, Hi: 0x16FF6, Stride: 1},
	}}
)

// isNumber is the Digits pre-tokenizer's test.
func isNumber(r rune) bool {
	return unicode.IsNumber(standIn(r)) || r > unicode.MaxLatin1 && unicode.Is(newerNumbers, r)
}

// isWord is \w in Rust's regex crate, which decides single_word.
func isWord(r rune) bool {
	return unicode.In(standIn(r),
		unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control)
}

// standIn returns a character whose general category in Go's tables is that of r in Unicode 16.
// It is r itself unless the two disagree.
func standIn(r rune) rune {
	if r < sinceUnicode15[0].lo {
		return r
	}
	if unicode.Version > "16.0.0" && !unicode.Is(patternRepertoire, r) {
		return unassigned
	}
	i := sort.Search(len(sinceUnicode15), func(i int) bool { return r <= sinceUnicode15[i].hi })
	if i < len(sinceUnicode15) && sinceUnicode15[i].lo <= r {
		return sinceUnicode15[i].like
	}
	return r
}

// One character of each category, from scripts so rare that no pattern names them.
const (
	likeLu     = 0x10400
	likeLl     = 0x10428
	likeLm     = 0x16B40
	likeLo     = 0x10000
	likeMn     = 0x101FD
	likeMc     = 0x11000
	likeNd     = 0x104A0
	likePd     = 0x10EAD
	likePo     = 0x10100
	likeSm     = 0x1D6C1
	likeSo     = 0x10137
	likeHan    = 0x20000 // Lo, in the one script that a pattern does name
	unassigned = unicode.MaxRune
)

// sinceUnicode15 lists, in order, the ranges [lo, hi] that Unicode 15.1 and 16 added or moved to
// another category.
var sinceUnicode15 = [...]struct{ lo, hi, like rune }{
	{0x0897, 0x0897, likeMn}, {0x1B4E, 0x1B4F, likePo}, {0x1B7F, 0x1B7F, likePo},
	{0x1C89, 0x1C89, likeLu}, {0x1C8A, 0x1C8A, likeLl}, {0x2427, 0x2429, likeSo},
	{0x2FFC, 0x2FFF, likeSo}, {0x31E4, 0x31E5, likeSo}, {0x31EF, 0x31EF, likeSo},
	{0xA7CB, 0xA7CC, likeLu}, {0xA7CD, 0xA7CD, likeLl}, {0xA7DA, 0xA7DA, likeLu},
	{0xA7DB, 0xA7DB, likeLl}, {0xA7DC, 0xA7DC, likeLu}, {0x105C0, 0x105F3, likeLo},
	{0x10D40, 0x10D49, likeNd}, {0x10D4A, 0x10D4D, likeLo}, {0x10D4E, 0x10D4E, likeLm},
	{0x10D4F, 0x10D4F, likeLo}, {0x10D50, 0x10D65, likeLu}, {0x10D69, 0x10D6D, likeMn},
	{0x10D6E, 0x10D6E, likePd}, {0x10D6F, 0x10D6F, likeLm}, {0x10D70, 0x10D85, likeLl},
	{0x10D8E, 0x10D8F, likeSm}, {0x10EC2, 0x10EC4, likeLo}, {0x10EFC, 0x10EFC, likeMn},
	{0x11380, 0x11389, likeLo}, {0x1138B, 0x1138B, likeLo}, {0x1138E, 0x1138E, likeLo},
	{0x11390, 0x113B5, likeLo}, {0x113B7, 0x113B7, likeLo}, {0x113B8, 0x113BA, likeMc},
	{0x113BB, 0x113C0, likeMn}, {0x113C2, 0x113C2, likeMc}, {0x113C5, 0x113C5, likeMc},
	{0x113C7, 0x113CA, likeMc}, {0x113CC, 0x113CD, likeMc}, {0x113CE, 0x113CE, likeMn},
	{0x113CF, 0x113CF, likeMc}, {0x113D0, 0x113D0, likeMn}, {0x113D1, 0x113D1, likeLo},
	{0x113D2, 0x113D2, likeMn}, {0x113D3, 0x113D3, likeLo}, {0x113D4, 0x113D5, likePo},
	{0x113D7, 0x113D8, likePo}, {0x113E1, 0x113E2, likeMn}, {0x116D0, 0x116E3, likeNd},
	{0x1171E, 0x1171E, likeMc}, {0x11BC0, 0x11BE0, likeLo}, {0x11BE1, 0x11BE1, likePo},
	{0x11BF0, 0x11BF9, likeNd}, {0x11F5A, 0x11F5A, likeMn}, {0x13460, 0x143FA, likeLo},
	{0x16100, 0x1611D, likeLo}, {0x1611E, 0x16129, likeMn}, {0x1612A, 0x1612C, likeMc},
	{0x1612D, 0x1612F, likeMn}, {0x16130, 0x16139, likeNd}, {0x16D40, 0x16D42, likeLm},
	{0x16D43, 0x16D6A, likeLo}, {0x16D6B, 0x16D6C, likeLm}, {0x16D6D, 0x16D6F, likePo},
	{0x16D70, 0x16D79, likeNd}, {0x18CFF, 0x18CFF, likeLo}, {0x1CC00, 0x1CCEF, likeSo},
	{0x1CCF0, 0x1CCF9, likeNd}, {0x1CD00, 0x1CEB3, likeSo}, {0x1E5D0, 0x1E5ED, likeLo},
	{0x1E5EE, 0x1E5EF, likeMn}, {0x1E5F0, 0x1E5F0, likeLo}, {0x1E5F1, 0x1E5FA, likeNd},
	{0x1E5FF, 0x1E5FF, likePo}, {0x1F8B2, 0x1F8BB, likeSo}, {0x1F8C0, 0x1F8C1, likeSo},
	{0x1FA89, 0x1FA89, likeSo}, {0x1FA8F, 0x1FA8F, likeSo}, {0x1FABE, 0x1FABE, likeSo},
	{0x1FAC6, 0x1FAC6, likeSo}, {0x1FADC, 0x1FADC, likeSo}, {0x1FADF, 0x1FADF, likeSo},
	{0x1FAE9, 0x1FAE9, likeSo}, {0x1FBCB, 0x1FBEF, likeSo}, {0x2EBF0, 0x2EE5D, likeHan},
}
