# For `promtool test rules`. In each case `bad` must fire, and its neighbours must not.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: ports go away
    interval: 1m
    input_series:
      - {series: 'batchline_serves_counters{instance="bad"}', values: 1x4 stale}
      - {series: 'up{job="batchline", role="worker", instance="bad"}', values: 1x4 0x15}
      - {series: 'up{job="batchline", role="worker", instance="new"}', values: _x12 0x6}
    alert_rule_test:
      - {alertname: BatchlineDown, eval_time: 6m}
      - alertname: BatchlineDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No metrics port answers. Redis is away, or every role is."}
      - alertname: BatchlinePortDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: batchline, role: worker, instance: bad}
            exp_annotations: {summary: The worker at bad cannot be scraped.}

  - name: work waits
    interval: 1m
    input_series:
      - {series: 'batchline_demand{model="bad", instance="a"}', values: 3x20}
      - {series: 'batchline_demand{model="bad", instance="b"}', values: 3x20}
      - {series: 'batchline_ready_instances{model="bad"}', values: 0x20}
      - {series: 'batchline_oldest_request_age_seconds{model="bad"}', values: 0+60x20}
      - {series: 'batchline_demand{model="asleep"}', values: 0x20}
      - {series: 'batchline_ready_instances{model="asleep"}', values: 0x20}
      - {series: 'batchline_demand{model="waking"}', values: 3x20}
      - {series: 'batchline_ready_instances{model="waking"}', values: 0x8 1x12}
      - {series: 'batchline_oldest_request_age_seconds{model="waking"}', values: 0+60x8 0x12}
    alert_rule_test:
      - {alertname: BatchlineModelUnserved, eval_time: 8m}
      - alertname: BatchlineModelUnserved
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: "bad has work, and nothing to run it."}
      - alertname: BatchlineBacklogOld
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: A request for bad is over ten minutes old.}

  - name: callers give up between two scrapes
    interval: 1m
    input_series:
      - {series: 'batchline_demand{model="bad"}', values: 0x20}
      - {series: 'batchline_ready_instances{model="bad"}', values: 0x20}
      - {series: 'nv_inference_request_failure{model="bad", reason="REJECTED"}', values: 0+1x20}
      - {series: 'batchline_ready_instances{model="once"}', values: 0x20}
      - {series: 'nv_inference_request_failure{model="once", reason="REJECTED"}', values: 0 1x19}
    alert_rule_test:
      - alertname: BatchlineModelUnserved
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: "bad has work, and nothing to run it."}

  - name: a count rises as the counters move to another port
    interval: 1m
    input_series:
      - {series: 'batchline_dead_letters_total{model="bad", instance="a"}', values: 0x10 stale}
      - {series: 'batchline_dead_letters_total{model="bad", instance="b"}', values: _x12 1x9}
      - {series: 'batchline_callbacks_given_up_total{model="bad", instance="a"}', values: 0x10 stale}
      - {series: 'batchline_callbacks_given_up_total{model="bad", instance="b"}', values: _x12 1x9}
    alert_rule_test:
      - alertname: BatchlineDeadLetters
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline dead-letters list bad`.}
      - alertname: BatchlineCallbacksGivenUp
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline jobs callbacks bad --status failed`.}

  - name: requests fail
    interval: 1m
    input_series:
      - {series: 'nv_inference_request_success{model="bad"}', values: 0+90x20}
      - {series: 'nv_inference_request_failure{model="bad", reason="BACKEND"}', values: 0+10x20}
      - {series: 'nv_inference_request_failure{model="bad", reason="REJECTED"}', values: 0+1x20}
      - {series: 'nv_inference_request_success{model="misused"}', values: 0+99x20}
      - {series: 'nv_inference_request_failure{model="misused", reason="BACKEND"}', values: 0+1x20}
      - {series: 'nv_inference_request_failure{model="misused", reason="OTHER"}', values: 0+99x20}
    alert_rule_test:
      - alertname: BatchlineModelFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: bad fails 10% of its requests.}
      - alertname: BatchlineRejecting
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: "bad turns requests away, since its queue is full or too slow."}

  - name: processes die, and the counters move to another port
    interval: 1m
    input_series:
      - {series: 'batchline_retries_total{model="bad"}', values: 0+1x20}
      - {series: 'batchline_dead_letters_total{model="bad"}', values: 0x10 1x10}
      - {series: 'batchline_retries_total{model="once"}', values: 0x10 1x10}
      - {series: 'batchline_dead_letters_total{model="moved", instance="a"}', values: 7x10 stale}
      - {series: 'batchline_dead_letters_total{model="moved", instance="b"}', values: _x11 7x10}
    alert_rule_test:
      - alertname: BatchlineRetrying
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: The processes that run bad keep dying or losing their lease.}
      - alertname: BatchlineDeadLetters
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline dead-letters list bad`.}

  - name: a model waits for something
    interval: 1m
    input_series:
      - {series: 'batchline_postponed_total{model="bad"}', values: 0+1x20}
      - {series: 'batchline_postponed_total{model="once"}', values: 0x10 9x10}
    alert_rule_test:
      - alertname: BatchlinePostponing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: "bad keeps raising Retry, so something that it needs is away."}

  - name: a receiver is away
    interval: 1m
    input_series:
      - {series: 'batchline_callback_attempts_total{model="bad", outcome="failed"}', values: 0+1x20}
      - {series: 'batchline_undelivered_callbacks{model="bad", status="waiting"}', values: 1x20}
      - {series: 'batchline_callbacks_given_up_total{model="bad"}', values: 0x10 1x10}
      - {series: 'batchline_callback_attempts_total{model="mended", outcome="failed"}', values: 0+1x5 5x15}
      - {series: 'batchline_undelivered_callbacks{model="mended", status="waiting"}', values: 1x5 0x15}
      - {series: 'batchline_callbacks_given_up_total{model="mended"}', values: 3x20}
    alert_rule_test:
      - alertname: BatchlineCallbacksFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline jobs callbacks bad`.}
      - alertname: BatchlineCallbacksGivenUp
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline jobs callbacks bad --status failed`.}

  - name: nobody delivers
    interval: 1m
    input_series:
      - {series: 'batchline_callback_attempts_total{model="bad", outcome="failed"}', values: 0x20}
      - {series: 'batchline_undelivered_callbacks{model="bad", status="waiting"}', values: 1x20}
      - {series: 'batchline_callback_attempts_total{model="patient", outcome="failed"}', values: 0 1x19}
      - {series: 'batchline_undelivered_callbacks{model="patient", status="waiting"}', values: 1x20}
    alert_rule_test:
      - alertname: BatchlineCallbacksUnsent
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: "Callbacks of bad wait, and no role delivers them."}
