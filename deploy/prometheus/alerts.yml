# `priority=""` picks a gauge's total, with or without priority scheduling. alerts_test.yml tests these rules.
groups:
  - name: headrace
    rules:
      - alert: HeadraceUnreachable
        expr: (sum(up{job="headrace"}) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server answers Prometheus.

      - alert: HeadraceServerDown
        expr: up{job="headrace"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or still loading its model."

      - alert: HeadraceStalled
        expr: |
          sum by (instance) (sglang:num_running_reqs{job="headrace", priority=""}) > 0
          and sum by (instance) (rate(sglang:realtime_tokens_total{job="headrace"}[2m])) == 0
          and sum by (instance) (sglang:num_paused_reqs{job="headrace"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has running requests but computes no token. See its /health."

      - alert: HeadraceLeftPaused
        expr: sum by (instance) (sglang:num_paused_reqs{job="headrace"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} wait for /continue_generation."

      - alert: HeadraceErrors
        expr: |
          sum by (instance) (rate(sglang:http_responses_total{job="headrace", endpoint!~"/health.*|/ready", status_code=~"5.."}[5m]))
          / sum by (instance) (rate(sglang:http_responses_total{job="headrace", endpoint!~"/health.*|/ready|/metrics/?|/v1/loads|/get_load|/requests"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers over 5% of calls with a 5xx. A 503 is a full queue, a timeout or a drain."

      - alert: HeadraceQueueLong
        expr: avg by (instance) (sglang:scheduler_queue_pressure{job="headrace", reason="capacity"}) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More requests wait on {{ $labels.instance }} than it has slots. Add servers."

      - alert: HeadraceRequestsDeferred
        expr: avg by (instance) (sglang:scheduler_queue_pressure{job="headrace", reason="deferred"}) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} wait for a grammar, a peer or stored KV, and not for a slot."

      - alert: HeadraceSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (rate(sglang:time_to_first_token_seconds_bucket{job="headrace"}[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model_name }} wait 10 s for their first token."

      - alert: HeadraceRetracting
        expr: |
          sum by (instance) (rate(sglang:num_retracted_requests_total{job="headrace"}[5m]))
          / sum by (instance) (rate(sglang:num_requests_total{job="headrace"}[5m]))
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps computing requests again. Give it more KV memory or fewer slots."

      - alert: HeadraceTransfersFailing
        expr: |
          sum by (instance) (
            rate(sglang:num_bootstrap_failed_reqs_total{job="headrace"}[5m])
            + rate(sglang:num_transfer_failed_reqs_total{job="headrace"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing requests between prefill and decode."
