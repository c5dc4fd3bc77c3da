rule_files: [alerts.yml]

tests:
  - name: a missed scrape, clients' mistakes, blocks and rare trouble wake nobody
    interval: 1m
    input_series:
      - {series: 'up{job="hone", instance="a"}', values: 1+0x38 0 0}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="200"}', values: 0+100x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="400"}', values: 0+50x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="500"}', values: 0+1x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="429"}', values: 0+2x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/health/ready", status="503"}', values: 0+50x40}
      - {series: 'vllm:request_success_total{job="hone", instance="a", model_name="m", finished_reason="abort"}', values: 0+100x40}
      - {series: 'vllm:request_success_total{job="hone", instance="a", model_name="m", finished_reason="error"}', values: 0+1x40}
      - {series: 'vllm:request_success_total{job="hone", model_name="m@shadow", finished_reason="error"}', values: 0+9x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="5"}', values: 0+96x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="10"}', values: 0+100x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="+Inf"}', values: 0+100x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="0.25"}', values: 0+96x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="0.5"}', values: 0+100x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="+Inf"}', values: 0+100x40}
      - {series: 'hone_rail_decisions_total{job="hone", instance="a", rail="r", action="block"}', values: 0+100x40}
      - {series: 'hone_rail_decisions_total{job="hone", instance="a", rail="r", action="fail"}', values: 0+1x40}
      - {series: 'hone_retrievals_total{job="hone", instance="a", outcome="error"}', values: 0+0x38 1 1}
      - {series: 'vllm:num_preemptions_total{job="hone", instance="a", model_name="m"}', values: 0+0x20 1+1x19}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []

  - name: a server is gone
    interval: 1m
    input_series:
      - {series: 'up{job="hone", instance="a"}', values: 1+0x30 0+0x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="HoneDown"}', value: 1}

  - name: polling does not hide failures
    interval: 1m
    input_series:
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="200"}', values: 0+10x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="502"}', values: 0+1x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/health", status="200"}', values: 0+1000x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/stats", status="200"}', values: 0+1000x40}
      - {series: 'vllm:request_success_total{job="hone", instance="a", model_name="m", finished_reason="stop"}', values: 0+10x40}
      - {series: 'vllm:request_success_total{job="hone", instance="a", model_name="m", finished_reason="error"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="HoneRequestsFailing"}', value: 1}
          - {labels: '{alertname="HoneRepliesBreaking"}', value: 1}

  - name: an overload
    interval: 1m
    input_series:
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="200"}', values: 0+10x40}
      - {series: 'hone_requests_total{job="hone", instance="a", route="/v1/chat/completions", status="429"}', values: 0+1x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="5"}', values: 0+90x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="10"}', values: 0+100x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="hone", instance="a", model_name="m", le="+Inf"}', values: 0+100x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="0.25"}', values: 0+90x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="0.5"}', values: 0+100x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{job="hone", instance="a", model_name="m", le="+Inf"}', values: 0+100x40}
      - {series: 'vllm:num_preemptions_total{job="hone", instance="a", model_name="m"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="HoneTurningClientsAway"}', value: 1}
          - {labels: '{alertname="HoneSlowFirstToken"}', value: 1}
          - {labels: '{alertname="HoneSlowTokens"}', value: 1}
          - {labels: '{alertname="HoneCacheFull"}', value: 1}

  - name: a rail and the store are broken
    interval: 1m
    input_series:
      - {series: 'hone_rail_decisions_total{job="hone", instance="a", rail="r", action="allow"}', values: 0+10x40}
      - {series: 'hone_rail_decisions_total{job="hone", instance="a", rail="r", action="fail"}', values: 0+1x40}
      - {series: 'hone_retrievals_total{job="hone", instance="a", outcome="error"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="HoneRailFailing"}', value: 1}
          - {labels: '{alertname="HoneIndexUnavailable"}', value: 1}

  - name: a canary went a little while ago, and traffic has drifted
    interval: 1m
    input_series:
      - {series: 'hone_canary_withdrawals_total{model_name="m", reason="golden"}', values: 0+0x30 1+0x9}
      - {series: 'hone_drift{model_name="m", kind="data"}', values: 0+0x20 1+0x19}
      - {series: 'hone_drift{model_name="m", kind="concept"}', values: 0+0x30 1+0x9}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="HoneCanaryWithdrawn"}', value: 1}
          - {labels: '{alertname="HoneDrift"}', value: 1}
