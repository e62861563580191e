# Cases for `promtool test rules`. Each check lists all the alerts that are firing at some time.
rule_files: [../../../deploy/prometheus-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a busy server just within every threshold
    interval: 1m
    input_series:
      - series: up{job="lathe", instance="a"}
        values: 1+0x40
      - series: up{job="other", instance="b"}
        values: 0+0x40
      - series: lathe_engine_healthy{job="lathe", instance="a"}
        values: 1+0x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="200"}
        values: 0+500x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="400"}
        values: 0+451x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="429"}
        values: 0+9x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="503"}
        values: 0+40x40
      - series: lathe_longest_wait_seconds{job="lathe", instance="a"}
        values: 59+0x40
      - series: vllm:engine_sleep_state{job="lathe", instance="a", sleep_state="awake"}
        values: 1+0x40
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="20.0"}
        values: 0+96x40
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="40.0"}
        values: 0+100x40
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="+Inf"}
        values: 0+100x40
      - series: vllm:num_preemptions_total{job="lathe", instance="a"}
        values: 0+9x40
      - series: vllm:request_success_total{job="lathe", instance="a", finished_reason="stop"}
        values: 0+50x40
      - series: vllm:request_success_total{job="lathe", instance="a", finished_reason="length"}
        values: 0+50x40
      - series: lathe_model_info{job="lathe", instance="a", model_name="m", system_fingerprint="x"}
        values: 1+0x40
      - series: lathe_model_info{job="lathe", instance="b", model_name="m", system_fingerprint="x"}
        values: 1+0x40
      - series: lathe_model_info{job="lathe", instance="c", model_name="n", system_fingerprint="y"}
        values: 1+0x40
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 40m, exp_samples: []}

  - name: an idle server
    interval: 1m
    input_series:
      - series: lathe_http_responses_total{job="lathe", instance="a", status="200"}
        values: 7+0x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="429"}
        values: 7+0x40
      - series: lathe_http_responses_total{job="lathe", instance="a", status="503"}
        values: 7+0x40
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="20.0"}
        values: 0+0x40
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="+Inf"}
        values: 7+0x40
      - series: vllm:num_preemptions_total{job="lathe", instance="a"}
        values: 7+0x40
      - series: vllm:request_success_total{job="lathe", instance="a", finished_reason="stop"}
        values: 7+0x40
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: a server that never finishes loading
    interval: 1m
    input_series:
      - series: up{job="lathe", instance="a"}
        values: 0+0x15
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="LatheDown"}', value: 1}]}

  - name: an engine that hangs and recovers
    interval: 1m
    input_series:
      - series: lathe_engine_healthy{job="lathe", instance="a"}
        values: 1 1 0 0 0 1
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - {expr: *firing, eval_time: 4m, exp_samples: [{labels: '{alertname="LatheEngineUnhealthy"}', value: 1}]}
      - {expr: *firing, eval_time: 5m, exp_samples: []}

  - name: errors
    interval: 1m
    input_series:
      - series: lathe_http_responses_total{job="lathe", instance="a", status="200"}
        values: 0+94x15
      - series: lathe_http_responses_total{job="lathe", instance="a", status="500"}
        values: 0+3x15
      - series: lathe_http_responses_total{job="lathe", instance="a", status="503"}
        values: 0+3x15
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="LatheServerErrors"}', value: 1}]}

  - name: refusals
    interval: 1m
    input_series:
      - series: lathe_http_responses_total{job="lathe", instance="a", status="200"}
        values: 0+98x15
      - series: lathe_http_responses_total{job="lathe", instance="a", status="429"}
        values: 0+2x15
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="LatheRefusingRequests"}', value: 1}]}

  - name: a growing queue, and then a pause
    interval: 1m
    input_series:
      - series: lathe_longest_wait_seconds{job="lathe", instance="a"}
        values: 0+30x15
      - series: vllm:engine_sleep_state{job="lathe", instance="a", sleep_state="awake"}
        values: 1+0x11 0+0x3
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="LatheLongWait"}', value: 1}]}
      - {expr: *firing, eval_time: 14m, exp_samples: []}

  - name: slow first tokens
    interval: 1m
    input_series:
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="20.0"}
        values: 0+90x15
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="40.0"}
        values: 0+100x15
      - series: vllm:time_to_first_token_seconds_bucket{job="lathe", instance="a", le="+Inf"}
        values: 0+100x15
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="LatheSlowFirstToken"}', value: 1}]}

  - name: preemptions
    interval: 1m
    input_series:
      - series: vllm:num_preemptions_total{job="lathe", instance="a"}
        values: 0+11x15
      - series: vllm:request_success_total{job="lathe", instance="a", finished_reason="stop"}
        values: 0+100x15
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="LathePreempting"}', value: 1}]}

  - name: replicas with different weights
    interval: 1m
    input_series:
      - series: lathe_model_info{job="lathe", instance="a", model_name="m", system_fingerprint="x"}
        values: 1+0x40
      - series: lathe_model_info{job="lathe", instance="b", model_name="m", system_fingerprint="y"}
        values: 1+0x40
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="LatheReplicasDiffer"}', value: 1}]}
