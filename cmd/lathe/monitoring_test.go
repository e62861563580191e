package main

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"

	"lathe/internal/testenv"
)

var (
	dashboardFile = filepath.Join(testenv.Root(), "deploy", "grafana-dashboard.json")
	alertsFile    = filepath.Join(testenv.Root(), "deploy", "prometheus-alerts.yaml")
)

// vllmDashboardSeries are the series that the panels of vLLM's Grafana dashboards select, except for the rows about
// features that vLLM leaves off by default: LoRA, KV connectors, --kv-cache-metrics and --enable-mfu-metrics.
const vllmDashboardSeries = `
	vllm:cache_config_info vllm:kv_cache_usage_perc vllm:num_preemptions_total
	vllm:num_requests_running vllm:num_requests_waiting
	vllm:num_requests_waiting_by_reason{reason="capacity"} vllm:num_requests_waiting_by_reason{reason="deferred"}
	vllm:request_success_total{finished_reason="length"} vllm:iteration_tokens_total_bucket
	vllm:generation_tokens_total vllm:prompt_tokens_total vllm:prompt_tokens_cached_total
	vllm:prompt_tokens_by_source_total{source="local_compute"}
	vllm:prompt_tokens_by_source_total{source="local_cache_hit"}
	vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}
	vllm:prompt_tokens_cached_by_source_total{source="device"}
	vllm:prefix_cache_hits_total vllm:prefix_cache_queries_total vllm:mm_cache_hits_total vllm:mm_cache_queries_total
	vllm:external_prefix_cache_hits_total vllm:external_prefix_cache_queries_total
	vllm:time_to_first_token_seconds_bucket{le="1.0"} vllm:request_time_per_output_token_seconds_bucket{le="0.1"}
	vllm:inter_token_latency_seconds_bucket vllm:e2e_request_latency_seconds_bucket
	vllm:request_queue_time_seconds_bucket vllm:request_prefill_time_seconds_sum vllm:request_decode_time_seconds_sum
	vllm:request_prompt_tokens_bucket vllm:request_generation_tokens_bucket
	vllm:request_prefill_kv_computed_tokens_sum vllm:request_max_num_generation_tokens_sum
	vllm:spec_decode_num_drafts_total vllm:spec_decode_num_draft_tokens_total vllm:spec_decode_num_accepted_tokens_total
	vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}
	vllm:engine_sleep_state{sleep_state="awake"} vllm:engine_sleep_state{sleep_state="discard_all"}
	vllm:sleep_mode_operation_duration_seconds_count{operation="sleep"}
	vllm:sleep_mode_operation_duration_seconds_count{operation="wake"}
	vllm:rl_weight_update_operation_duration_seconds_count{operation="update"}
	http_requests_total{handler="/v1/completions",status="2xx"} http_request_duration_seconds_sum{handler!=""}
	process_start_time_seconds process_cpu_seconds_total process_resident_memory_bytes process_open_fds process_max_fds`

// alertRules returns each alert's expression.
func alertRules(t *testing.T) map[string]string {
	text, err := os.ReadFile(alertsFile)
	must(t, err)
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	must(t, yaml.Unmarshal(text, &file))
	rules := map[string]string{}
	for _, rule := range file.Groups[0].Rules {
		rules[rule.Alert] = rule.Expr
	}
	return rules
}

// dashboardQueries returns the PromQL of the dashboard's panels and variables, as Grafana would send it.
func dashboardQueries(t *testing.T) (queries []string) {
	text, err := os.ReadFile(dashboardFile)
	must(t, err)
	variables := strings.NewReplacer("$job", "lathe", "$instance", ".+", "$__rate_interval", "1m")
	labelValues := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`)
	for _, query := range gjson.GetBytes(text, `[panels.#.targets.#.expr,templating.list.#(type=="query")#.query]`+
		`|@flatten:{"deep":true}`).Array() {
		queries = append(queries, labelValues.ReplaceAllString(variables.Replace(query.Str), "count by ($2) ($1)"))
	}
	if !gjson.ValidBytes(text) || len(queries) != strings.Count(string(text), `"expr"`)+2 {
		t.Fatalf("only %d queries were found in the dashboard", len(queries))
	}
	return queries
}

// askPrometheus returns the reply of Prometheus's API, which is empty while Prometheus is starting.
func askPrometheus(prometheus, path string) gjson.Result {
	response, err := http.Get(prometheus + "/api/v1/" + path)
	if err != nil {
		return gjson.Result{}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return gjson.ParseBytes(body)
}

func TestEveryQueryHasDataInARealPrometheus(t *testing.T) {
	t.Parallel() // most of the time is spent waiting for Prometheus's first scrape
	p := serveControlled(t, tinyModel(t, "llama"), "--kv-disk-cache", t.TempDir())
	prometheus := testenv.Prometheus(t, strings.TrimPrefix(p.url, "http://"), alertsFile)
	query := func(expr string) gjson.Result { return askPrometheus(prometheus, "query?query="+url.QueryEscape(expr)) }
	holds := func(expr string) func() bool {
		return func() bool { return query(expr).Get("data.result.0").Exists() }
	}
	await(t, "Lathe is scraped", holds("up == 1"))
	p.expect(t, "POST /sleep", nil, http.StatusOK, "")
	p.expect(t, "POST /wake_up", nil, http.StatusOK, "")
	p.expect(t, "POST /collective_rpc", reloadCall(nil), http.StatusOK, "")
	for turn := range 3 {
		request := object{"prompt": strings.Repeat("ab", 20+turn), "max_tokens": 8, "ignore_eos": true}
		p.expect(t, "POST /v1/completions", request, http.StatusOK, "")
	}
	await(t, "the requests are scraped", holds(`lathe_http_responses_total{status="200"} == 6`))

	queries := append(dashboardQueries(t), strings.Fields(vllmDashboardSeries)...)
	// On a healthy server an alert's expression is empty, as it would be with a wrong name. Its left side is not.
	threshold := regexp.MustCompile(` (>|==) [\d.]+`)
	rules := alertRules(t)
	for _, expr := range rules {
		queries = append(queries, threshold.ReplaceAllString(expr, ""))
	}
	for _, expr := range queries {
		reply := query(expr)
		values := reply.Get("data.result.#.value.1")
		if len(values.Array()) == 0 || strings.Contains(values.Raw, "NaN") || strings.Contains(values.Raw, "Inf") {
			t.Errorf("%s gave %s", expr, reply)
		}
	}
	evaluated := askPrometheus(prometheus, "rules")
	if int(evaluated.Get(`data.groups.0.rules.#(health=="ok")#|#`).Int()) != len(rules) {
		t.Errorf("the rules are %s", evaluated)
	}
}

func TestEachAlertFiresInItsOwnCase(t *testing.T) {
	file := filepath.Join("testdata", "alerts_test.yaml")
	if out, err := testenv.Promtool(t, "test", "rules", file).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
	cases, err := os.ReadFile(file)
	must(t, err)
	for alert := range alertRules(t) {
		if !strings.Contains(string(cases), fmt.Sprintf("alertname=%q", alert)) {
			t.Errorf("no case fires %s", alert)
		}
	}
}
