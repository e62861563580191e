package vllmargs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A flag is what one spelling of a flag means.
type flag struct {
	spelling, name string
	key            string // the dotted path into its JSON object, if any
	kind           Kind
	negated        bool
}

var shortNames = map[string]string{
	"h": "help", "q": "quantization", "O": "optimization-level", "n": "nnodes", "r": "node-rank",
	"asc": "api-server-count", "i": "input-file", "o": "output-file",
	"sc": "speculative-config", "cc": "compilation-config", "ac": "attention-config", "dc": "diffusion-config",
	"tp": "tensor-parallel-size", "pp": "pipeline-parallel-size", "ep": "enable-expert-parallel",
	"dcp": "decode-context-parallel-size", "pcp": "prefill-context-parallel-size",
	"dp": "data-parallel-size", "dpl": "data-parallel-size-local", "dpn": "data-parallel-rank",
	"dpr": "data-parallel-start-rank",
	"dpa": "data-parallel-address", "dpp": "data-parallel-rpc-port", "dpb": "data-parallel-backend",
	"dph": "data-parallel-hybrid-lb", "dpe": "data-parallel-external-lb", "dpm": "data-parallel-multi-port-external-lb",
}

// ExpandShortNames spells out vLLM's short flags of several letters, such as -tp, for a parser that lacks them.
func ExpandShortNames(words []string) []string {
	expanded := slices.Clone(words)
	for i, word := range words {
		flag, _, _ := strings.Cut(word, "=")
		short, isFlag := strings.CutPrefix(flag, "-")
		if long, ok := shortNames[short]; ok && isFlag && len(short) > 1 {
			expanded[i] = "--" + long + word[len(flag):]
		}
	}
	return expanded
}

var synonyms = map[string]string{
	"device-memory-utilization": "gpu-memory-utilization",
	"enable-uvicorn-access-log": "access-log",
	"spec-method":               "speculative-config.method",
	"spec-model":                "speculative-config.model",
	"spec-tokens":               "speculative-config.num_speculative_tokens",
	"rope-scaling":              "hf-overrides.rope_scaling",
}

// knownFlags maps the name of every flag, Lathe's or vLLM's, to its kind.
type knownFlags map[string]Kind

func newKnownFlags(own map[string]Kind) knownFlags {
	v := knownFlags{"model": Value, "config": Value}
	for name, f := range vllmOnly {
		if !strings.Contains(name, ".") {
			v[name] = f.kind
		}
	}
	maps.Copy(v, own)
	return v
}

func (v knownFlags) find(spelling string) (flag, error) {
	name, key, _ := strings.Cut(strings.TrimLeft(spelling, "-"), ".")
	name = strings.ReplaceAll(name, "_", "-")
	shown := "--" + name
	if !strings.HasPrefix(spelling, "--") {
		if _, known := v[shortNames[name]]; !known {
			return flag{}, fmt.Errorf("unknown flag -%s", name)
		}
		name = shortNames[name]
		shown = "--" + name
	}
	f, ok := v.findExact(name)
	if !ok {
		// As in argparse, a prefix of a name is accepted if it is unique.
		longer := slices.DeleteFunc(slices.Sorted(maps.Keys(v)),
			func(n string) bool { return !strings.HasPrefix(n, name) })
		switch {
		case len(longer) == 0 || name == "":
			return flag{}, fmt.Errorf("unknown flag %s", shown)
		case len(longer) > 1:
			return flag{}, fmt.Errorf("%s could be --%s", shown, strings.Join(longer, " or --"))
		}
		f, _ = v.findExact(longer[0])
		shown = "--" + longer[0]
	}
	f.spelling = shown
	if key == "" {
		return f, nil
	}
	if f.kind != Object {
		return flag{}, fmt.Errorf("%s is not a JSON object, so it has no key %s", shown, key)
	}
	f.key = strings.TrimPrefix(f.key+"."+key, ".")
	return f, nil
}

// findExact finds a flag by its whole name or a synonym. It also finds a switch by its opposites: --no-x for --x, and
// --disable-x for --enable-x or the reverse.
func (v knownFlags) findExact(name string) (flag, bool) {
	own, key, _ := strings.Cut(cmp.Or(synonyms[name], name), ".")
	if kind, ok := v[own]; ok {
		return flag{name: own, key: key, kind: kind}, true
	}
	if rest, ok := strings.CutPrefix(name, "no-"); ok {
		f, ok := v.findExact(rest)
		f.negated = !f.negated
		return f, ok && f.kind == Switch
	}
	for prefix, opposite := range map[string]string{"enable-": "disable-", "disable-": "enable-"} {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			own = cmp.Or(synonyms[opposite+rest], opposite+rest)
			kind, ok := v[own]
			return flag{name: own, negated: true}, ok && kind == Switch
		}
	}
	return flag{}, false
}
