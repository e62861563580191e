package server

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"lathe/internal/frontend"
	"lathe/internal/testenv"
)

func withRootPath(root string) serverOption {
	return func(s *Server, m *frontend.Model) {
		s.options.RootPath = root
		s.keys = newKeyring([]string{"key"})
		m.Names = append(m.Names, "/models/mine")
	}
}

// expectRoutesUnder checks the routes of a server with a key, as a client sees them at a base URL.
func expectRoutesUnder(t *testing.T, base string) {
	t.Helper()
	for _, c := range []struct {
		method, path, key, words string
		status                   int
	}{
		{"GET", "/health", "", "", 200},
		{"GET", "/metrics", "", "vllm:", 200},
		{"GET", "/v1/models", "", "invalid_api_key", 401},
		{"GET", "/health/../v1/models", "", "invalid_api_key", 401},
		{"GET", "/v1/models", "key", "alias", 200},
		{"GET", "/v1/models/alias", "key", "alias", 200},
		{"POST", "/v1/completions", "", "invalid_api_key", 401},
		{"POST", "/v1/completions", "key", `"text":"ab"`, 200},
		{"POST", "//v1/completions", "key", `"text":"ab"`, 200},
		{"GET", "/nothing", "key", "there is no route", 404},
	} {
		request, err := http.NewRequest(c.method, base+c.path, strings.NewReader(`{"prompt":"x","max_tokens":2}`))
		if err != nil {
			t.Fatal(err)
		}
		request.Header.Set("Authorization", "Bearer "+c.key)
		response, err := http.DefaultTransport.RoundTrip(request) // follows no redirect
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if response.StatusCode != c.status || !strings.Contains(string(body), c.words) {
			t.Errorf("%s %s%s got status %d and %.200s", c.method, base, c.path, response.StatusCode, body)
		}
	}
}

func TestRoutesAnswerWithAndWithoutTheRootPath(t *testing.T) {
	for root, prefix := range map[string]string{"/team/llm": "/team/llm", "llm/": "/llm", "/v1": "/v1"} {
		r := start(t, engineSaying("ab"), withRootPath(root))
		expectRoutesUnder(t, r.url(""))
		expectRoutesUnder(t, r.url(prefix))
		if status, _ := r.get(prefix + "health"); status == http.StatusOK {
			t.Errorf("%s was stripped from the middle of a segment", prefix)
		}
	}
}

func TestAnEscapedModelNameSurvivesTheRootPath(t *testing.T) {
	r := start(t, engineSaying("ab"), withRootPath("/llm"), func(s *Server, _ *frontend.Model) { s.keys = nil })
	_, body := r.get("/llm/v1/models/%2Fmodels%2Fmine")
	expect(t, body, "id", `"/models/mine"`)
}

func TestTheRootPathWorksBehindNginx(t *testing.T) {
	r := start(t, engineSaying("ab"), withRootPath("/llm"))
	for _, location := range []string{
		"/llm/ { proxy_pass %s; }",  // keeps the prefix
		"/llm/ { proxy_pass %s/; }", // strips it
		"/llm { proxy_pass %s/; }",  // strips it, and doubles the slash
	} {
		expectRoutesUnder(t, testenv.Nginx(t, fmt.Sprintf("location "+location, r.url("")))+"/llm")
	}
}
