package hub_test

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lathe/internal/checkpoint/hub"
)

var defaults hub.Options

func TestOnlyNeededFilesAreFetchedAndOnlyOnce(t *testing.T) {
	want := without(tinyModel(), weights)
	want[index] = `{"weight_map": {"a": "one.safetensors", "b": "sub dir/two#.safetensors", "c": "one.safetensors"}}`
	want["one.safetensors"], want["sub dir/two#.safetensors"] = noise(1, 1000), noise(2, 1000)
	want["tokenizer_config.json"], want["special_tokens_map.json"] = "{}", "{}" // one blob
	want["generation_config.json"] = ""
	published := files{"README.md": "r", "pytorch_model.bin": "p", "consolidated.safetensors": "c",
		"original/config.json": "o", "../up": "u"}
	maps.Copy(published, want)
	m := newHub(t, published)

	out := m.wantModel(defaults, want)
	if !strings.HasPrefix(out, "Downloading acme/tiny: 2.1 kB\n") || !strings.Contains(out, "Downloaded 2.1 kB in") ||
		strings.Contains(out, "\r") {
		t.Errorf("output: %q", out)
	}
	before := m.requestCount()
	if out := m.wantModel(defaults, want); out != "" || m.requestCount() != before+1 {
		t.Errorf("a second start made %d requests and printed %q", m.requestCount()-before, out)
	}
	t.Setenv("HF_HUB_OFFLINE", "yes")
	if out := m.wantModel(defaults, want); out != "" || m.requestCount() != before+1 {
		t.Errorf("an offline start used the network or printed %q", out)
	}
	must(t, os.Remove(m.path("blobs", etag("one.safetensors", want["one.safetensors"]))))
	m.wantFailure(defaults, "lacks one.safetensors", "unset HF_HUB_OFFLINE")
	t.Setenv("HF_HUB_OFFLINE", "0")
	m.wantModel(defaults, want)
}

func TestATiktokenVocabularyStandsInForTokenizerJSON(t *testing.T) {
	want := without(tinyModel(), "tokenizer.json")
	want["tiktoken.model"] = "AA== 0\n"
	published := files{"tokenization_kimi.py": "code"}
	maps.Copy(published, want)
	m := newHub(t, published)
	m.wantModel(defaults, want)

	// A cache that another program filled does not record which files the repository lacks.
	must(t, os.RemoveAll(m.path(".no_exist")))
	must(t, os.RemoveAll(m.path("trees")))
	t.Setenv("HF_HUB_OFFLINE", "1")
	m.wantModel(defaults, want)
}

func TestRevisions(t *testing.T) {
	m := newHub(t, tinyModel())
	m.prefetchText()
	m.wantModel(defaults, tinyModel())
	m.wantGets(weights)

	next := tinyModel()
	next["config.json"] = `{"fixed": true}`
	commit := m.push("refs/pr/1", next)
	m.wantModel(hub.Options{Revision: "refs/pr/1"}, next)
	m.wantGets("config.json")
	before := m.requestCount()
	m.wantModel(hub.Options{Revision: commit}, next)
	if m.requestCount() != before {
		t.Error("the Hub was asked about a cached commit")
	}
	m.wantFailure(hub.Options{Revision: "v9"}, "no such revision")
	m.wantFailure(hub.Options{Revision: "../../x"}, "not a revision")

	m.push("main", next)
	m.wantModel(hub.Options{SkipWeights: true}, without(next, weights))
	t.Setenv("HF_HUB_OFFLINE", "1")
	m.wantModel(defaults, tinyModel())
	t.Setenv("HF_HUB_OFFLINE", "")
	m.wantModel(defaults, next)
	t.Setenv("TRANSFORMERS_OFFLINE", "1")
	m.wantModel(defaults, next)
	m.wantModel(hub.Options{Revision: "refs/pr/1"}, next)
	m.wantFailure(hub.Options{Revision: "v9"}, "nor in the cache", "offline mode is on")
}

func TestARenamedRepositoryIsFollowedWithTheToken(t *testing.T) {
	m := newHub(t, tinyModel())
	t.Setenv("HF_TOKEN", token)
	m.setIntercept(requireToken)
	dir, err := hub.Resolve(t.Context(), "old-name", defaults)
	must(t, err)
	if !maps.Equal(readTree(t, dir), tinyModel()) {
		t.Errorf("%s is not the model", dir)
	}
}

func TestACachedModelStartsWhateverTheHubDoes(t *testing.T) {
	next := tinyModel()
	next[weights] = noise(9, 1000)
	for name, trouble := range map[string]interceptor{
		"hangs": hang,
		"hangs on files": func(w http.ResponseWriter,
			r *http.Request) bool {
			return r.Method == http.MethodHead && hang(w, r)
		},
		"fails": func(w http.ResponseWriter,
			_ *http.Request) bool {
			return refuse(w, 503, "Retry-After", "30")
		},
		"refuses":        func(w http.ResponseWriter, _ *http.Request) bool { return refuse(w, 401) },
		"store fails":    func(w http.ResponseWriter, r *http.Request) bool { return fromStore(r) && refuse(w, 500) },
		"is unreachable": nil,
		"limits downloads": func(w http.ResponseWriter, r *http.Request) bool {
			return fromStore(r) && refuse(w, 429, "RateLimit", `"resolvers";r=0;t=90`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newHub(t, tinyModel())
			m.wantModel(defaults, tinyModel())
			m.push("main", next)
			m.setIntercept(trouble)
			if trouble == nil {
				m.site.Close()
			}
			t.Setenv("HF_HUB_ETAG_TIMEOUT", "1e30")
			start := time.Now()
			out := m.wantModel(defaults, tinyModel())
			if took := time.Since(start); took > 3*time.Second ||
				!strings.Contains(out, "Using the cached acme/tiny; the update failed") {
				t.Errorf("took %v and printed %q", took, out)
			}
			t.Setenv("HF_HUB_OFFLINE", "1")
			m.wantModel(defaults, tinyModel())
		})
	}
}

func TestAListingShowsThatACachedCopyIsPartial(t *testing.T) {
	m := newHub(t, tinyModel())
	m.wantModel(defaults, tinyModel())
	commit := m.refs["main"]
	must(t, os.Remove(m.path("snapshots", commit, "chat_template.jinja")))
	t.Setenv("HF_HUB_OFFLINE", "1")
	if out := m.wantModel(defaults, without(tinyModel(), "chat_template.jinja")); !strings.Contains(out,
		"without chat_template.jinja,") {
		t.Errorf("output: %q", out)
	}
	write(t, m.path("trees", commit+".json"), `{"format_version": 1, "files": {"chat_template.jinja": {"size": 14}}}`)
	m.wantFailure(defaults, "lacks chat_template.jinja")
}

func TestPaths(t *testing.T) {
	m := newHub(t, tinyModel())
	t.Chdir(t.TempDir())
	write(t, "models/good/config.json", "{}")
	if dir, err := hub.Resolve(t.Context(), "models/good", defaults); dir != "models/good" || err != nil {
		t.Errorf("got %q, %v", dir, err)
	}
	for name, want := range map[string]string{
		"./typo": "does not exist", filepath.Join(t.TempDir(), "typo"): "does not exist", "a/b/c": "does not exist",
		"../typo": "does not exist", "~/typo": "does not exist", "typo/": "does not exist", "a--b": "does not exist",
		"models/good/config.json": "is a file", "": "not a model", m.site.URL + "/" + model: "not a model",
	} {
		_, err := hub.Resolve(t.Context(), name, defaults)
		wantError(t, err, want)
	}
	if n := m.requestCount(); n != 0 {
		t.Errorf("the Hub was asked %d times about a path", n)
	}

	_, err := hub.Resolve(t.Context(), "models/typo", defaults)
	wantError(t, err, "the folder models/typo does not exist: check the path")
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v does not match fs.ErrNotExist", err)
	}
	_, err = hub.Resolve(t.Context(), "acme/typo", defaults)
	wantError(t, err, "neither a folder nor a model", "check the spelling", "set HF_TOKEN")
	if _, err := os.Stat(m.cache); !errors.Is(err, fs.ErrNotExist) {
		t.Error("a mistyped name left something in the cache")
	}
	must(t, os.Mkdir("acme", 0o755))
	m.wantModel(defaults, tinyModel())
}

func TestCacheLocation(t *testing.T) {
	newHub(t, tinyModel())
	root := t.TempDir()
	t.Setenv("HF_HOME", "")
	t.Setenv("USERPROFILE", root)
	t.Setenv("SCRATCH", root)
	// Each setting outranks those before it.
	for _, c := range []struct{ name, value, want string }{
		{"HOME", root, ".cache/huggingface/hub"},
		{"XDG_CACHE_HOME", filepath.Join(root, "xdg"), "xdg/huggingface/hub"},
		{"HF_HOME", "~/home", "home/hub"},
		{"HUGGINGFACE_HUB_CACHE", "$SCRATCH/old", "old"},
		{"HF_HUB_CACHE", "${SCRATCH}/$NOT_SET", "$NOT_SET"},
	} {
		t.Setenv(c.name, c.value)
		dir, err := hub.Resolve(t.Context(), model, hub.Options{SkipWeights: true})
		must(t, err)
		if want := filepath.Join(root, c.want, "models--acme--tiny", "snapshots"); filepath.Dir(dir) != want {
			t.Errorf("with %s: got %s, want a folder in %s", c.name, dir, want)
		}
	}
}

func TestWithoutSymbolicLinks(t *testing.T) {
	m := newHub(t, tinyModel())
	t.Setenv("HF_HUB_DISABLE_SYMLINKS", "1")
	m.wantModel(defaults, tinyModel())
	if info, err := os.Lstat(m.path("snapshots", m.refs["main"], weights)); err != nil || !info.Mode().IsRegular() {
		t.Errorf("got %v, %v", info, err)
	}
}

// requireToken gates the files. As on the Hub, anyone may list them.
func requireToken(w http.ResponseWriter, r *http.Request) bool {
	switch given := r.Header.Get("Authorization"); {
	case fromStore(r) || given == "Bearer "+token:
		return false
	case given != "":
		return refuse(w, 401, "X-Error-Message", "Invalid credentials in Authorization header")
	default:
		return !strings.HasPrefix(r.URL.Path, "/api/models/") && refuse(w, 401, "X-Error-Code", "GatedRepo")
	}
}

func TestTokens(t *testing.T) {
	m := newHub(t, tinyModel())
	m.setIntercept(requireToken)
	m.wantFailure(defaults, "acme/tiny is gated", "https://huggingface.co/acme/tiny", "set HF_TOKEN")
	file := filepath.Join(os.Getenv("HF_HOME"), "token")
	write(t, file, "two\n"+token)
	m.wantFailure(defaults, "is gated", "none was sent", file)
	write(t, file, "\uFEFF"+token+"\r\n")
	t.Setenv("HF_TOKEN", "hf_expired")
	m.wantFailure(defaults, "rejected the token in HF_TOKEN", "settings/tokens")
	t.Setenv("HF_TOKEN", "")
	t.Setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
	m.wantFailure(defaults, "is gated")
	t.Setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "")
	m.wantModel(defaults, tinyModel())
}

func TestRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		status        int
		headers       []string
		requests      int
		cause, remedy string
	}{
		"not yet granted": {403, []string{"X-Error-Code", "GatedRepo"}, 1, "is gated",
			"the token in HF_TOKEN may read it"},
		"private": {404, []string{"X-Error-Code", "RepoNotFound"}, 1, "neither a folder nor a model",
			"if it is private"},
		"token echoed": {403, []string{"X-Error-Message", "no access for " + token}, 1, "no access for [token]",
			"may read it"},
		"rate limit": {429, []string{"RateLimit", `"api";r=0;t=3600`}, 1, "limiting the rate",
			"try again in 1h0m0s"},
		"told to wait": {429, []string{"Retry-After", "600"}, 1, "limiting the rate", "try again in 10m0s"},
		"down":         {502, nil, 5, "502 Bad Gateway", "try again later"},
		"not a Hub":    {200, nil, 1, "no commit and file list", "HF_ENDPOINT"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newHub(t, tinyModel())
			t.Setenv("HF_TOKEN", token)
			m.setIntercept(func(w http.ResponseWriter,
				_ *http.Request) bool {
				return refuse(w, c.status, c.headers...)
			})
			m.wantFailure(defaults, c.cause, c.remedy)
			if n := m.requestCount(); n != c.requests {
				t.Errorf("made %d requests, want %d", n, c.requests)
			}
		})
	}
}

func TestNetworkFailures(t *testing.T) {
	m := newHub(t, tinyModel())
	m.store.Close()
	m.wantFailure(defaults, "the connection to "+m.store.Listener.Addr().String(), "check the network")
	t.Setenv("HF_HUB_ETAG_TIMEOUT", "0.02")
	m.setIntercept(hang)
	m.wantFailure(defaults, "no answer within 20ms", "check the network")
	t.Setenv("HF_ENDPOINT", "no scheme")
	m.wantFailure(defaults, "HF_ENDPOINT is not a web address")
}

func TestUnusableRepositoriesFailBeforeTheWeights(t *testing.T) {
	for want, contents := range map[string]files{
		"only GGUF weights":     {"q4.gguf": "g"},
		"only PyTorch weights":  {"config.json": "{}", "pytorch_model.bin": "p"},
		"has no config.json":    {weights: "w"},
		`lacks the shard "two"`: {"config.json": "{}", index: `{"weight_map": {"a": "two"}}`},
		"not a file inside":     {"config.json": "{}", index: `{"weight_map": {"a": "../../two"}}`, "../../two": "t"},
	} {
		t.Run(want, func(t *testing.T) {
			m := newHub(t, contents)
			m.wantFailure(defaults, want)
			if _, ok := contents[index]; ok {
				m.wantGets(index)
			} else {
				m.wantGets()
			}
		})
	}
}

func TestNamesFromTheServerStayInsideTheCache(t *testing.T) {
	for want, trouble := range map[string]interceptor{
		"no commit": func(w http.ResponseWriter, _ *http.Request) bool {
			fmt.Fprint(w, `{"sha": "../../../out", "siblings": [{"rfilename": "config.json"}]}`)
			return true
		},
		"no usable size and ETag": func(w http.ResponseWriter, r *http.Request) bool {
			return r.Method == http.MethodHead && refuse(w, 200, "ETag", `"../../../out"`, "Content-Length", "2")
		},
	} {
		t.Run(want, func(t *testing.T) {
			m := newHub(t, tinyModel())
			m.setIntercept(trouble)
			m.wantFailure(hub.Options{SkipWeights: true}, want)
			m.wantGets()
		})
	}
}
