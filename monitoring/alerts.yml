# `page` is for what clients feel now, and `ticket` for what they soon will. docs/runbook.md has a section for each.
groups:
  - name: hone
    rules:
      # Polling would dilute every share.
      - record: status:hone_client_requests:rate5m
        expr: >
          sum by (job, instance, status) (rate(hone_requests_total{
            route!~"/|/page/.*|.*/(health.*|metrics|stats|ping|version)|.*(Live|Ready)"}[5m]))

      - alert: HoneDown
        expr: up{job="hone"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: HoneRequestsFailing
        expr: >
          sum without (status) (status:hone_client_requests:rate5m{status=~"5.."})
          / sum without (status) (status:hone_client_requests:rate5m) > 0.02
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"

      # A stream that breaks has already had its 200.
      - alert: HoneRepliesBreaking
        expr: >
          sum without (finished_reason) (rate(
            vllm:request_success_total{job="hone", model_name!~".+@shadow", finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(
            vllm:request_success_total{job="hone", model_name!~".+@shadow"}[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the replies of {{ $labels.model_name }} end in an error"

      - alert: HoneTurningClientsAway
        expr: >
          sum without (status) (status:hone_client_requests:rate5m{status="429"})
          / sum without (status) (status:hone_client_requests:rate5m) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429"

      - alert: HoneSlowFirstToken
        expr: >
          histogram_quantile(0.95, rate(
            vllm:time_to_first_token_seconds_bucket{job="hone", model_name!~".+@shadow"}[5m])) > 5
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "A twentieth of the requests to {{ $labels.model_name }} wait over 5 s for a first token"

      - alert: HoneSlowTokens
        expr: >
          histogram_quantile(0.95, rate(
            vllm:request_time_per_output_token_seconds_bucket{job="hone", model_name!~".+@shadow"}[5m])) > 0.25
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "A twentieth of the replies of {{ $labels.model_name }} come at under 4 tokens a second"

      # Such a request gets a refusal with a 200, so no status shows it.
      - alert: HoneRailFailing
        expr: >
          sum without (action) (rate(hone_rail_decisions_total{action="fail"}[5m]))
          / sum without (action) (rate(hone_rail_decisions_total[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The rail {{ $labels.rail }} fails, and so blocks, {{ $value | humanizePercentage }} of the time"

      - alert: HoneIndexUnavailable
        expr: rate(hone_retrievals_total{outcome="error"}[2m]) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Searches of the index fail

      - alert: HoneCacheFull
        expr: rate(vllm:num_preemptions_total{job="hone", model_name!~".+@shadow"}[5m]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model_name }} keeps pausing replies for want of KV cache"

      - alert: HoneCanaryWithdrawn
        expr: increase(hone_canary_withdrawals_total[30m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A canary of {{ $labels.model_name }} was withdrawn for {{ $labels.reason }}"

      - alert: HoneDrift
        expr: hone_drift == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model_name }} has {{ $labels.kind }} drift"
