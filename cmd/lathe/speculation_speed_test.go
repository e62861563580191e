package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lathe/internal/testenv"
)

// A benchedServer is a server, with its totals for one case of the benchmark.
type benchedServer struct {
	*process
	name    string
	tokens  int
	seconds float64
	replies []string
}

// BenchmarkSpeculation has a plain server and one that drafts take turns at each prompt. Any servers
// that LATHE_BENCH_PEERS lists, as NAME=URL, take turns too, and so does one with the draft model in
// LATHE_BENCH_DRAFT_MODEL. docs/performance.md gives the method.
func BenchmarkSpeculation(b *testing.B) {
	dir := testenv.Model(b, cmp.Or(os.Getenv("LATHE_BENCH_MODEL"), testenv.ChatModelName))
	var prompts struct{ Fresh, Rewrite []string }
	data, err := os.ReadFile("testdata/prompts.json")
	must(b, cmp.Or(err, json.Unmarshal(data, &prompts)))

	type workload struct {
		name, method        string
		prompts             []string
		settings            object
		together, maxTokens int
	}
	greedy, copies := object{"temperature": 0}, []string{"--unrounded-drafts"}
	cases := []workload{{"greedy", "self", prompts.Fresh, greedy, 1, 64},
		{"brief", "self", prompts.Fresh[:10], greedy, 1, 64},
		{"sampled", "self", prompts.Fresh, nil, 1, 64},
		{"rewrite", "auto", prompts.Rewrite, greedy, 1, 160}, {"unrounded", "self", prompts.Fresh[:10], greedy, 1, 64}}
	for _, n := range []int{1, 2, 4, 8, 16, 32, 64} {
		cases = append(cases, workload{fmt.Sprint("together-", n), "auto",
			slices.Repeat(prompts.Fresh, 3)[:max(16, 2*n)], nil, n, 64})
	}
	for _, c := range cases {
		b.Run(c.name, func(b *testing.B) {
			start := func(name, config string, flags ...string) *benchedServer {
				// Without prefix caching, the timed rounds reuse the pages that the warm-up touched. Page faults took a
				// tenth of the time at 64 requests, and one server's may cost more than another's.
				flags = append(flags, "--served-model-name", "model", "--kv-cache-memory-bytes", "2G",
					"--no-enable-prefix-caching")
				p := serve(b, dir, append(flags, "--speculative-config", config)...)
				return &benchedServer{process: p, name: name}
			}
			all := []*benchedServer{start("plain", `{"method": "none"}`)}
			if c.name == "unrounded" {
				all = append(all, start("drafts", `{"method": "self", "num_speculative_tokens": 3}`),
					start("unrounded", `{"method": "self", "num_speculative_tokens": 3}`, copies...))
			} else {
				all = append(all, start("drafts", fmt.Sprintf(`{"method": %q}`, c.method)))
			}
			if small := os.Getenv("LATHE_BENCH_DRAFT_MODEL"); small != "" {
				all = append(all, start("cascade", fmt.Sprintf(`{"model": %q}`, small)))
			}
			ours := len(all)
			for peer := range strings.FieldsSeq(os.Getenv("LATHE_BENCH_PEERS")) {
				name, url, _ := strings.Cut(peer, "=")
				all = append(all, &benchedServer{process: &process{url: url}, name: name})
			}

			for _, each := range all {
				warmUp := *each
				stories := slices.Repeat([]string{"Tell a long story about a lighthouse."}, c.together)
				warmUp.timePrompts(b, stories, c.settings, c.maxTokens, 0)
			}
			time.Sleep(3 * time.Second) // the servers finish what they do when idle
			for round := 0; b.Loop(); {
				for group := range slices.Chunk(c.prompts, c.together) {
					round++
					for i := range all {
						all[(i+round)%len(all)].timePrompts(b, group, c.settings, c.maxTokens, round)
					}
				}
			}
			for i, each := range all {
				if i < ours && !slices.Equal(each.replies, all[0].replies) {
					b.Errorf("the replies of %s differ", each.name)
				}
				b.ReportMetric(float64(each.tokens)/each.seconds, each.name+"-tok/s")
				if i > 0 && i < ours {
					drafted, accepted, steps := each.draftCounters(b)
					b.ReportMetric(100*accepted/max(drafted, 1), each.name+"-%accepted")
					b.ReportMetric(drafted/max(steps, 1), each.name+"-depth")
				}
			}
			b.ReportMetric(all[0].seconds/all[1].seconds, "speedup")
			b.ReportMetric(100*repetition(all[0].replies), "%repeated")
		})
	}
}

// timePrompts sends prompts concurrently, each with its own cache salt, and adds to the server's totals. A single
// prompt is timed from its first token.
func (c *benchedServer) timePrompts(b *testing.B, prompts []string, settings object, maxTokens, round int) {
	var clients sync.WaitGroup
	replies := make([]string, len(prompts))
	tokens := make([]int, len(prompts))
	began := time.Now()
	for i, prompt := range prompts {
		request := object{"model": "model", "messages": []object{{"role": "user", "content": prompt}},
			"max_tokens": maxTokens, "seed": 100*round + i,
			"cache_salt": fmt.Sprint(round, " ", i), "stream": true, "stream_options": object{"include_usage": true}}
		maps.Copy(request, settings)
		body, err := json.Marshal(request)
		must(b, err)
		clients.Go(func() {
			response, err := http.Post(c.url+"/v1/chat/completions", "application/json", bytes.NewReader(body))
			if err != nil {
				b.Error(err)
				return
			}
			defer response.Body.Close()
			for lines := bufio.NewScanner(response.Body); lines.Scan(); {
				chunk := gjson.Parse(strings.TrimPrefix(lines.Text(), "data: "))
				if replies[i] == "" && len(prompts) == 1 {
					began = time.Now()
				}
				replies[i] += chunk.Get("choices.0.delta.content").Str
				tokens[i] = max(tokens[i], int(chunk.Get("usage.completion_tokens").Int()))
			}
		})
	}
	clients.Wait()
	c.seconds += time.Since(began).Seconds()
	c.replies = append(c.replies, replies...)
	for _, n := range tokens {
		c.tokens += n
	}
	if len(prompts) == 1 {
		c.tokens--
	}
}

// repetition returns the share of runs of four words that came earlier in the same reply.
func repetition(replies []string) float64 {
	runs, repeated := 0, 0
	for _, reply := range replies {
		words, seen := strings.Fields(reply), map[[4]string]bool{}
		for ; len(words) >= 4; words, runs = words[1:], runs+1 {
			if seen[[4]string(words)] {
				repeated++
			}
			seen[[4]string(words)] = true
		}
	}
	return float64(repeated) / float64(max(runs, 1))
}
