# Run by `promtool test rules`. Samples are a minute apart. The servers that no check names must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one server is down, then both
    interval: 1m
    input_series:
      - series: up{job="headrace", instance="first"}
        values: 0x30
      - series: up{job="headrace", instance="second"}
        values: 1x19 0x10
      - series: up{instance="stranger", job="other"}
        values: 1x30
    alert_rule_test:
      - {alertname: HeadraceServerDown, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceServerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: headrace, instance: first}
            exp_annotations:
              summary: first is down, or still loading its model.
      - {alertname: HeadraceUnreachable, eval_time: 21m, exp_alerts: []}
      - alertname: HeadraceUnreachable
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No server answers Prometheus.

  - name: no server was ever found
    interval: 1m
    input_series:
      - series: up{instance="stranger", job="other"}
        values: 1x10
    alert_rule_test:
      - alertname: HeadraceUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No server answers Prometheus.

  - name: a stall is neither idleness nor a pause
    interval: 1m
    input_series:
      - series: sglang:num_running_reqs{job="headrace", instance="stuck"}
        values: 2x20
      - series: sglang:realtime_tokens_total{job="headrace", instance="stuck", mode="decode"}
        values: 50x20
      - series: sglang:num_paused_reqs{job="headrace", instance="stuck"}
        values: 0x20
      - series: sglang:num_running_reqs{job="headrace", instance="busy"}
        values: 2x20
      - series: sglang:realtime_tokens_total{job="headrace", instance="busy", mode="decode"}
        values: 0+50x20
      - series: sglang:num_paused_reqs{job="headrace", instance="busy"}
        values: 0x20
      - series: sglang:num_running_reqs{job="headrace", instance="idle"}
        values: 0x20
      - series: sglang:realtime_tokens_total{job="headrace", instance="idle", mode="decode"}
        values: 50x20
      - series: sglang:num_paused_reqs{job="headrace", instance="idle"}
        values: 0x20
      - series: sglang:num_running_reqs{job="headrace", instance="paused"}
        values: 2x20
      - series: sglang:realtime_tokens_total{job="headrace", instance="paused", mode="decode"}
        values: 50x20
      - series: sglang:num_paused_reqs{job="headrace", instance="paused"}
        values: 2x20
      - series: sglang:num_running_reqs{job="headrace", instance="trained"}
        values: 2x20
      - series: sglang:realtime_tokens_total{job="headrace", instance="trained", mode="decode"}
        values: 0+50x3 150x4 200+50x12
      - series: sglang:num_paused_reqs{job="headrace", instance="trained"}
        values: 0x2 2x5 0x12
    alert_rule_test:
      - {alertname: HeadraceStalled, eval_time: 2m, exp_alerts: []}
      - alertname: HeadraceStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stuck}
            exp_annotations:
              summary: stuck has running requests but computes no token. See its /health.
      - {alertname: HeadraceLeftPaused, eval_time: 8m, exp_alerts: []}
      - alertname: HeadraceLeftPaused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: paused}
            exp_annotations:
              summary: Requests on paused wait for /continue_generation.

  - name: probes neither raise nor hide errors
    interval: 1m
    input_series:
      - series: sglang:http_responses_total{job="headrace", instance="failing", endpoint="/generate", status_code="200"}
        values: 0+9x20
      - series: sglang:http_responses_total{job="headrace", instance="failing", endpoint="/generate", status_code="503"}
        values: 0+1x20
      - series: sglang:http_responses_total{job="headrace", instance="failing", endpoint="/health", status_code="200"}
        values: 0+100x20
      - series: sglang:http_responses_total{job="headrace", instance="paused", endpoint="/generate", status_code="200"}
        values: 0+9x20
      - series: sglang:http_responses_total{job="headrace", instance="paused", endpoint="/ready", status_code="503"}
        values: 0+12x20
      - series: sglang:http_responses_total{job="headrace", instance="misused", endpoint="/generate", status_code="400"}
        values: 0+9x20
      - series: sglang:http_responses_total{job="headrace", instance="sound", endpoint="/generate", status_code="200"}
        values: 0+99x20
      - series: sglang:http_responses_total{job="headrace", instance="sound", endpoint="/generate", status_code="500"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: HeadraceErrors, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: failing}
            exp_annotations:
              summary: failing answers over 5% of calls with a 5xx. A 503 is a full queue, a timeout or a drain.

  - name: each reason has its own alert, and a burst has none
    interval: 1m
    input_series:
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="full", reason="capacity"}
        values: 2.5x20
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="full", reason="deferred"}
        values: 0x20
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="lonely", reason="capacity"}
        values: 0x20
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="lonely", reason="deferred"}
        values: 2x20
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="burst", reason="capacity"}
        values: 0x9 9x6 0x4
      - series: sglang:scheduler_queue_pressure{job="headrace", instance="brisk", reason="capacity"}
        values: 0.5x20
    alert_rule_test:
      - {alertname: HeadraceQueueLong, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceQueueLong
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: More requests wait on full than it has slots. Add servers.
      - {alertname: HeadraceRequestsDeferred, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceRequestsDeferred
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: lonely}
            exp_annotations:
              summary: Requests on lonely wait for a grammar, a peer or stored KV, and not for a slot.

  - name: a tenth of first tokens are late, or a hundredth
    interval: 1m
    input_series:
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="slow", model_name="slow", le="10.0"}
        values: 0+90x20
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="slow", model_name="slow", le="20.0"}
        values: 0+100x20
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="slow", model_name="slow", le="+Inf"}
        values: 0+100x20
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="quick", model_name="quick", le="10.0"}
        values: 0+99x20
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="quick", model_name="quick", le="20.0"}
        values: 0+100x20
      - series: sglang:time_to_first_token_seconds_bucket{job="headrace", instance="quick", model_name="quick", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: HeadraceSlowFirstToken, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations:
              summary: Over 5% of the requests for slow wait 10 s for their first token.

  - name: retractions count against the requests served
    interval: 1m
    input_series:
      - series: sglang:num_retracted_requests_total{job="headrace", instance="tight"}
        values: 0+5x20
      - series: sglang:num_requests_total{job="headrace", instance="tight"}
        values: 0+10x20
      - series: sglang:num_retracted_requests_total{job="headrace", instance="large"}
        values: 0+5x20
      - series: sglang:num_requests_total{job="headrace", instance="large"}
        values: 0+1000x20
      - series: sglang:num_retracted_requests_total{job="headrace", instance="idle"}
        values: 7x20
      - series: sglang:num_requests_total{job="headrace", instance="idle"}
        values: 9x20
    alert_rule_test:
      - {alertname: HeadraceRetracting, eval_time: 14m, exp_alerts: []}
      - alertname: HeadraceRetracting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: tight}
            exp_annotations:
              summary: tight keeps computing requests again. Give it more KV memory or fewer slots.

  - name: transfers fail for long, or once as a peer restarts
    interval: 1m
    input_series:
      - series: sglang:num_bootstrap_failed_reqs_total{job="headrace", instance="cut"}
        values: 0x20
      - series: sglang:num_transfer_failed_reqs_total{job="headrace", instance="cut"}
        values: 0+1x20
      - series: sglang:num_bootstrap_failed_reqs_total{job="headrace", instance="restarted"}
        values: 0x10 8x9
      - series: sglang:num_transfer_failed_reqs_total{job="headrace", instance="restarted"}
        values: 0x10 3x9
    alert_rule_test:
      - {alertname: HeadraceTransfersFailing, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceTransfersFailing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, instance: cut}
            exp_annotations:
              summary: cut keeps losing requests between prefill and decode.
