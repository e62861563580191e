package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"lathe/internal/testenv"
)

// suite is a tokenizer.json and what the tokenizers library did with it.
type suite struct {
	Name string
	File json.RawMessage
	// Tiktoken and Config are a tiktoken.model and its tokenizer_config.json, in place of File.
	Tiktoken string
	Config   json.RawMessage
	Vocab    map[string]int32
	Words    []struct {
		Text, Normalized string
		Lengths          []int
	}
	Encodings []struct {
		Text    string
		Special bool
		IDs     []int32
	}
	Decodings []struct {
		IDs           []int32
		Text, Skipped string
	}
}

func reference(t testing.TB, args ...string) []suite {
	t.Helper()
	return runReference(t, append([]string{"tools/tokenizer_reference.py"}, args...)...)
}

func runReference(t testing.TB, args ...string) []suite {
	t.Helper()
	const exitNoDownload = 3
	cmd := testenv.Python(t, args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == exitNoDownload {
		testenv.Need(t, "a tokenizer from the Hugging Face Hub", errors.New(stderr.String()))
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	var suites []suite
	if err := json.Unmarshal(out, &suites); err != nil || len(suites) == 0 {
		t.Fatalf("read %d suites: %v", len(suites), err)
	}
	return suites
}

func mustParse(t testing.TB, file []byte) *Tokenizer {
	t.Helper()
	tok, err := Parse(file)
	if err != nil {
		t.Fatal(err)
	}
	return tok
}

func TestEqualsLibrary(t *testing.T) {
	groups := []string{"qwen2", "qwen3.5", "glm", "llama3", "smollm2", "gpt2", "options", "unicode", "megabytes"}
	if testenv.Long() {
		groups = append(groups, "pieces 10000", "patterns 10000", "piece-megabytes")
	} else {
		groups = append(groups, "pieces 1500", "patterns 1000")
	}
	for _, group := range groups {
		t.Run(group, func(t *testing.T) {
			t.Parallel()
			for _, s := range reference(t, strings.Fields(group)...) {
				t.Run(s.Name, s.check)
			}
		})
	}
}

func (s suite) check(t *testing.T) {
	tok, err := ParseFiles(Files{Tokenizer: s.File, Tiktoken: []byte(s.Tiktoken), Config: s.Config})
	if err != nil {
		t.Fatal(err)
	}
	if len(s.Words)+len(s.Encodings) == 0 {
		t.Fatal("the suite is empty")
	}
	size := 0
	for token, want := range s.Vocab {
		if got, ok := tok.ID(token); !ok || got != want {
			t.Fatalf("ID(%q) = %d, %t; want %d", token, got, ok, want)
		}
		size = max(size, int(want)+1)
	}
	if s.Vocab != nil && tok.Size() != size {
		t.Errorf("Size() = %d, want %d", tok.Size(), size)
	}
	memo := tok.NewMemo(20_000)
	for i := range s.Encodings {
		for _, c := range s.Encodings[max(0, i-1) : i+1] { // each text comes twice
			if got := memo.Encode(c.Text, "", c.Special); !slices.Equal(got, c.IDs) || memo.bytes > memo.limit/2 {
				t.Fatalf("with a memo of %d bytes, encoding %+.200q: %s", memo.bytes, c.Text, difference(got, c.IDs))
			}
		}
	}
	for _, c := range s.Words {
		normalized := tok.normalize.apply(c.Text)
		if normalized != c.Normalized {
			t.Fatalf("normalizing %+.200q: %s", c.Text, difference([]rune(normalized), []rune(c.Normalized)))
		}
		var lengths []int
		if normalized != "" {
			words := chain(tok.splitters, func(word string) { lengths = append(lengths, len(word)) })
			words(tok.metaspace.apply(normalized, true))
		}
		if !slices.Equal(lengths, c.Lengths) {
			t.Fatalf("lengths of the words of %+.200q: %s", normalized, difference(lengths, c.Lengths))
		}
	}
	for _, c := range s.Encodings {
		if ids := tok.Encode(c.Text, c.Special); !slices.Equal(ids, c.IDs) {
			t.Fatalf("Encode(%+.200q, %t): %s", c.Text, c.Special, difference(ids, c.IDs))
		}
	}
	for _, c := range s.Decodings {
		for skip, want := range map[bool]string{false: c.Text, true: c.Skipped} {
			if got := tok.Decode(c.IDs, skip); got != want {
				t.Fatalf("Decode(%v, %t) = %+q, want %+q", c.IDs, skip, got, want)
			}
			checkStream(t, tok, c.IDs, skip)
		}
	}
}

// difference shows where two lists part, since they may be a million long.
func difference[T comparable](got, want []T) string {
	i := 0
	for i < len(got) && i < len(want) && got[i] == want[i] {
		i++
	}
	return fmt.Sprintf("from index %d got %v, want %v", i, got[i:min(i+8, len(got))], want[i:min(i+8, len(want))])
}
