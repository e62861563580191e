package tokenizer

// alphabet maps the characters that spell tokens in tokenizer.json to bytes, or to -1. A byte that
// is a visible Latin-1 character spells itself; the other 68 take U+0100 onwards, in order.
var alphabet = func() (bytes [256 + 68]int16) {
	next := 256
	for b := range int16(256) {
		bytes[b] = b
		if b <= ' ' || 0x7F <= b && b <= 0xA0 || b == 0xAD {
			bytes[b], bytes[next] = -1, b
			next++
		}
	}
	return bytes
}()

// unspell appends the bytes that token spells. A token with any character outside the alphabet
// stands for its own UTF-8 instead, and spelled is false.
func unspell(dst []byte, token string) (bytes []byte, spelled bool) {
	start := len(dst)
	for _, r := range token {
		if int(r) >= len(alphabet) || alphabet[r] < 0 {
			return append(dst[:start], token...), false
		}
		dst = append(dst, byte(alphabet[r]))
	}
	return dst, true
}
