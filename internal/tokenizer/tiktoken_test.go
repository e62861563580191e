package tokenizer

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

func TestEqualsTiktoken(t *testing.T) {
	t.Parallel()
	runReference(t, "tools/tiktoken_reference.py")[0].check(t)
}

func TestTiktokenNamesWhatItRefuses(t *testing.T) {
	const config = `{"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", null]},
		"added_tokens_decoder": {"257": {"content": "[EOS]"}}}`
	var ranks strings.Builder
	for b := range 256 {
		fmt.Fprintln(&ranks, base64.StdEncoding.EncodeToString([]byte{byte(b)}), b)
	}
	for _, c := range []struct{ old, replacement, want string }{
		{"_kimi", "_other", `class "tokenization_other.TikTokenTokenizer"`},
		{"AA== 0", "AA==", "is not a token in base64 and a rank"},
		{"AA== 0", "A!== 0", "is not a token in base64 and a rank"},
		{"AA== 0", "AA== 1", "repeats a token or a rank"},
		{"AA== 0", "AQ== 0", "repeats a token or a rank"},
		{"AA== 0", "AA== 300", "the ranks reach 300"},
		{"AA== 0", "AAA= 0", "the byte 0x00 has no token"},
		{`"257"`, `"512"`, `cannot give "[EOS]" the id 512`},
		{"[EOS]", "a", "repeats another token"},
	} {
		edit := func(file string) []byte { return []byte(strings.Replace(file, c.old, c.replacement, 1)) }
		_, err := ParseFiles(Files{Tiktoken: edit(ranks.String()), Config: edit(config)})
		if err == nil || !strings.HasPrefix(err.Error(), "tiktoken.model: ") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %s: got %v, want an error with %q", c.replacement, err, c.want)
		}
	}
}
