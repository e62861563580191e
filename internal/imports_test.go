package internal

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// mayImport lists, for each package, the others that it may import. Tests may import anything.
var mayImport = map[string]string{
	"server":           "server/openai server/responses server/anthropic server/httpcall server/intake server/metrics frontend frontend/apierror frontend/wire control",
	"server/openai":    "server/httpcall server/intake frontend frontend/apierror frontend/wire chat chat/reply vision/fetch engine sample",
	"server/responses": "server/openai server/httpcall server/intake frontend frontend/apierror frontend/membudget frontend/wire chat chat/reply engine",
	"server/anthropic": "server/httpcall frontend frontend/apierror frontend/wire chat chat/reply engine",
	"server/httpcall":  "server/intake server/metrics server/tracing frontend frontend/apierror frontend/membudget frontend/wire engine",
	"server/intake":    "frontend/apierror",
	"server/metrics":   "frontend engine",
	"server/tracing":   "frontend",

	"server/tracing/otlp": "",

	"runbatch": "server/httpcall server/intake frontend/apierror frontend/wire",

	"frontend":           "frontend/apierror frontend/membudget frontend/wire chat chat/reply grammar grammar/guide tokenizer vision/fetch engine sample",
	"frontend/wire":      "frontend/apierror frontend/membudget",
	"frontend/membudget": "frontend/apierror grammar",
	"frontend/apierror":  "engine",

	"grammar/guide":     "grammar tokenizer sample lru",
	"grammar":           "",
	"chat/reply":        "grammar",
	"chat":              "chat/jinja chat/reply",
	"chat/jinja":        "",
	"tokenizer":         "",
	"vision/preprocess": "lru arith",
	"vision/fetch":      "",
	"progress":          "",
	"lru":               "",

	"engine":         "sched spec kvcache backend graph sample lru",
	"control":        "engine",
	"replica":        "engine kvcache graph arith",
	"sched":          "spec kvcache backend graph sample",
	"spec":           "graph",
	"kvcache":        "graph",
	"kvcache/events": "kvcache graph",
	"kvcache/disk":   "kvcache",
	"plan": "sched spec backend backend/sim backend/cpu bench/trace bench/workload nn graph arith " +
		"loader/sizing loader/capacity model parallel backend/cuda backend/cuda/driver bench/result check",
	"loader/capacity": "backend kvcache graph",
	"sample":          "arith",

	"loader": "loader/sizing loader/capacity checkpoint checkpoint/hub model parallel engine replica control chat chat/reply " +
		"tokenizer vision/preprocess kvcache kvcache/disk kvcache/events graph sample arith quant fingerprint " +
		"backend backend/cpu backend/cpu/kernel backend/cuda backend/cuda/driver progress",
	"loader/sizing": "loader/capacity checkpoint model parallel engine sched spec spec/selfdraft " +
		"backend backend/cpu backend/cpu/kernel graph arith",

	"cli/vllmargs": "",
	"cli/repl":     "",

	"fingerprint":    "graph",
	"checkpoint":     "progress",
	"checkpoint/hub": "checkpoint",
	"model":          "nn graph checkpoint arith quant quant/packing",
	"model/golden":   "",
	"model/shapes":   "",
	"nn":             "graph arith",
	"parallel":       "spec/selfdraft graph arith quant",
	"spec/selfdraft": "backend/cpu/kernel graph arith quant",
	"graph":          "sample arith quant",
	"quant":          "arith",
	"quant/packing":  "checkpoint quant arith",
	"arith":          "",

	"backend":            "graph sample arith",
	"backend/host":       "backend graph sample arith",
	"backend/group":      "backend graph sample",
	"backend/sim":        "backend graph sample arith",
	"backend/ref":        "backend backend/host graph sample arith quant",
	"backend/cpu":        "backend backend/group backend/host backend/cpu/kernel graph sample arith quant progress",
	"backend/cpu/kernel": "arith quant",

	"backend/cuda":        "backend backend/group backend/cuda/driver backend/cuda/kernel graph sample arith quant progress",
	"backend/cuda/kernel": "backend/cuda/driver graph sample arith quant",
	"backend/cuda/driver": "arith",
	"backend/conformance": "backend nn spec/selfdraft graph sample arith quant",
	"check":               "backend backend/conformance backend/ref backend/cpu backend/cpu/kernel backend/cuda backend/cuda/driver backend/cuda/kernel engine spec spec/selfdraft parallel model model/shapes nn graph sample arith quant",

	// The benchmark reaches Lathe as it does any server. It shares only facts about models with the server: the
	// tokenizer and the reasoning markers.
	"bench":          "bench/client bench/result",
	"bench/workload": "bench bench/client bench/corpus bench/result bench/trace chat/reply",
	"bench/accept":   "bench/client bench/result chat/reply",
	"bench/report":   "bench/compare bench/result",
	"bench/compare":  "bench/result",
	"bench/corpus":   "tokenizer",
	"bench/client":   "",
	"bench/result":   "",
	"bench/trace":    "",

	"backend/cuda/cudatest": "backend/cuda/driver backend/cuda/kernel testenv",
	"engine/enginetest":     "engine backend",
	"frontend/frontendtest": "tokenizer",
	"fingerprint/pinned":    "fingerprint",
	"server/clients":        "",
	"testenv":               "checkpoint checkpoint/hub",
}

// onlyIn lists the packages that may import certain others from outside.
var onlyIn = map[string]string{
	"net/http": "server server/openai server/responses server/anthropic server/httpcall server/metrics " +
		"server/tracing vision/fetch checkpoint/hub bench/client cli/repl runbatch",
	"unsafe":  "backend/cpu backend/cpu/kernel backend/cuda backend/cuda/driver tokenizer",
	"testing": "backend/cuda/cudatest engine/enginetest frontend/frontendtest fingerprint/pinned testenv",
	"os/exec": "backend/cuda backend/cuda/driver backend/cuda/cudatest testenv",
	"C":       "",
}

func TestImportRules(t *testing.T) {
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...").Output()
	if err != nil {
		t.Fatal(err)
	}
	const prefix = "lathe/internal/"
	seen := 0
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		name, inside := strings.CutPrefix(fields[0], prefix)
		if !inside {
			continue
		}
		allowed, listed := mayImport[name]
		seen++
		if !listed {
			t.Errorf("%s has no rule", name)
		}
		for _, path := range fields[1:] {
			own, isOwn := strings.CutPrefix(path, prefix)
			users, restricted := onlyIn[path]
			switch {
			case isOwn && !slices.Contains(strings.Fields(allowed), own),
				restricted && !slices.Contains(strings.Fields(users), name):
				t.Errorf("%s must not import %s", name, path)
			case path == "time" && (name == "sched" || name == "kvcache" || name == "spec"):
				t.Errorf("%s must not read the clock", name)
			}
		}
	}
	if seen != len(mayImport) {
		t.Errorf("%d rules for %d packages", len(mayImport), seen)
	}
}
