# Alert rules for Lathe. List this file under rule_files in prometheus.yml.
#
# The rules expect a scrape job whose name contains "lathe". The thresholds suit interactive traffic. Raise those of
# LatheLongWait and LatheSlowFirstToken for a server that is meant to have a queue, such as one for evaluations.
groups:
  - name: lathe
    rules:
      - alert: LatheDown
        expr: up{job=~".*lathe.*"} == 0
        for: 10m # /metrics also fails while the model is loading
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: The server is not running, cannot be reached, or is still loading its model.

      - alert: LatheEngineUnhealthy
        expr: lathe_engine_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The engine of {{ $labels.instance }} has hung."
          description: A step has run for longer than --step-timeout, so every request fails. Check the GPU, and restart.

      - alert: LatheServerErrors
        expr: >-
          sum without (status) (rate(lathe_http_responses_total{status=~"5.."}[5m]))
          / sum without (status) (rate(lathe_http_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail."
          description: The field "error" of each request's line in the log gives the cause.

      - alert: LatheRefusingRequests
        expr: >-
          sum without (status) (rate(lathe_http_responses_total{status="429"}[5m]))
          / sum without (status) (rate(lathe_http_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests with status 429."
          description: The queue (--max-num-queued-reqs) or the memory budget for requests is full. Add replicas.

      - alert: LatheLongWait
        # A server that has been paused keeps its queue on purpose.
        expr: lathe_longest_wait_seconds * ignoring (sleep_state) vllm:engine_sleep_state{sleep_state="awake"} > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A request has waited {{ $value | humanizeDuration }} on {{ $labels.instance }}."
          description: More work arrives than the server can do. Add replicas, or give the KV cache more memory.

      - alert: LatheSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket{job=~".*lathe.*"}[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 TTFT of {{ $labels.instance }} is {{ $value | humanizeDuration }}."
          description: Compare the time in the queue with the time in prefill, and check the prefix cache's hit rate.

      - alert: LathePreempting
        expr: >-
          rate(vllm:num_preemptions_total{job=~".*lathe.*"}[10m])
          / sum without (finished_reason) (rate(vllm:request_success_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} preempts more than once for every ten requests."
          description: The KV cache is too small for the replies that run at once. Give it more memory.

      - alert: LatheReplicasDiffer
        expr: count by (job, model_name) (group by (job, model_name, system_fingerprint) (lathe_model_info)) > 1
        for: 30m # a rolling update mixes fingerprints for a while
        labels: {severity: warning}
        annotations:
          summary: "The replicas of {{ $labels.model_name }} have {{ $value }} different fingerprints."
          description: The same request and seed may get different replies. Compare /v1/models on each replica.
