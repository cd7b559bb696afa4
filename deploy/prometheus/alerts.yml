# Where one Prometheus scrapes several fleets, their targets' label `namespace` tells them apart.
groups:
  - name: batchline
    rules:
      # A fleet whose targets have all gone is remembered for an hour.
      - alert: BatchlineDown
        expr: |
          absent(batchline_serves_counters)
            or (group by (namespace) (last_over_time(up{job="batchline", namespace!=""}[1h]))
                unless on (namespace) batchline_serves_counters)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No metrics port answers. Redis is away, or every role is.

      - alert: BatchlinePortDown
        expr: up{job="batchline"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} cannot be scraped."

      # A model that sleeps is fine, and one that wakes has ten minutes to get a node and load.
      # A request that times out drops out of the demand, and is counted as rejected.
      # One rejection shows in the rate for five minutes, so rare callers add up to more.
      - alert: BatchlineModelUnserved
        expr: |
          (max by (namespace, model) (batchline_demand) > 0
            or sum by (namespace, model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m])) > 0
            or (count_over_time((
                  sum by (namespace, model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m])) > 0
                )[3h:1m]) > 6
                and max by (namespace, model) (max_over_time(batchline_ready_instances[3h])) == 0))
            and max by (namespace, model) (batchline_ready_instances) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has work, and nothing to run it."

      - alert: BatchlineBacklogOld
        expr: max by (namespace, model) (batchline_oldest_request_age_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A request for {{ $labels.model }} is over ten minutes old."

      # Bad requests and cancellations are the caller's doing, so they do not count.
      - alert: BatchlineModelFailing
        expr: |
          sum by (namespace, model) (rate(nv_inference_request_failure{reason="BACKEND"}[5m]))
            / (sum by (namespace, model) (rate(nv_inference_request_failure{reason="BACKEND"}[5m]))
               + sum by (namespace, model) (rate(nv_inference_request_success[5m])))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: BatchlineRejecting
        expr: sum by (namespace, model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} turns requests away, since its queue is full or too slow."

      - alert: BatchlineRetrying
        expr: sum by (namespace, model) (rate(batchline_retries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The processes that run {{ $labels.model }} keep dying or losing their lease."

      # The ports' series are joined first, or a count that rises as they change over is missed.
      - alert: BatchlineDeadLetters
        expr: increase((max by (namespace, model) (batchline_dead_letters_total))[15m:5s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "See `batchline dead-letters list {{ $labels.model }}`."

      - alert: BatchlinePostponing
        expr: sum by (namespace, model) (rate(batchline_postponed_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps raising Retry, so something that it needs is away."

      # Two attempts at a callback are at most an hour apart.
      # The count of those that wait is absent while the counters move to another port.
      - alert: BatchlineCallbacksFailing
        expr: |
          sum by (namespace, model) (rate(batchline_callback_attempts_total{outcome="failed"}[65m])) > 0
            and max by (namespace, model) (last_over_time(batchline_undelivered_callbacks{status="waiting"}[3m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "See `batchline jobs callbacks {{ $labels.model }}`."

      # The 65 minutes are those of BatchlineCallbacksFailing.
      - alert: BatchlineCallbacksUnsent
        expr: |
          max by (namespace, model) (batchline_undelivered_callbacks{status="waiting"}) > 0
            and sum by (namespace, model) (increase(batchline_callback_attempts_total[65m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Callbacks of {{ $labels.model }} wait, and no role delivers them."

      - alert: BatchlineCallbacksGivenUp
        expr: increase((max by (namespace, model) (batchline_callbacks_given_up_total))[15m:5s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "See `batchline jobs callbacks {{ $labels.model }} --status failed`."
