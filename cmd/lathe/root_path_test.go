package main

import (
	"net/http"
	"testing"
)

func TestTheRootPathFlag(t *testing.T) {
	dir := tinyModel(t, "llama")
	p := serve(t, dir, "--root-path", "/llm/")
	p.url += "/llm"
	if status, reply := p.complete(t, object{"prompt": "a"}); status != http.StatusOK {
		t.Errorf("got %s", reply)
	}
	expectStartRefused(t, []string{dir, "--root-path", "https://example.com/llm?a"}, "--root-path")
}
