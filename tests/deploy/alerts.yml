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

  - name: callers come every half hour
    interval: 1m
    input_series:
      - {series: 'batchline_ready_instances{model="bad"}', values: 0x100}
      - {series: 'nv_inference_request_failure{model="bad", reason="REJECTED"}', values: 0x9 1x29 2x29 3x30}
      - {series: 'batchline_ready_instances{model="once"}', values: 0x100}
      - {series: 'nv_inference_request_failure{model="once", reason="REJECTED"}', values: 0x9 9x90}
      - {series: 'batchline_ready_instances{model="wakes"}', values: 0x11 1x4 0x24 1x4 0x24 1x4 0x23}
      - {series: 'nv_inference_request_failure{model="wakes", reason="REJECTED"}', values: 0x9 1x29 2x29 3x30}
    alert_rule_test:
      - alertname: BatchlineModelUnserved
        eval_time: 60m
        exp_alerts: &rare
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: "bad has work, and nothing to run it."}
      - {alertname: BatchlineModelUnserved, eval_time: 95m, exp_alerts: *rare}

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

  - name: attempts are an hour apart, and the counters move to another port
    interval: 1m
    input_series:
      - {series: 'batchline_callback_attempts_total{model="bad", outcome="failed", instance="a"}', values: 0 1x59 2x9 stale}
      - {series: 'batchline_callback_attempts_total{model="bad", outcome="failed", instance="b"}', values: _x72 2x48}
      - {series: 'batchline_undelivered_callbacks{model="bad", status="waiting", instance="a"}', values: 1x70 stale}
      - {series: 'batchline_undelivered_callbacks{model="bad", status="waiting", instance="b"}', values: _x72 1x48}
      - {series: 'batchline_callback_attempts_total{model="mended", outcome="failed"}', values: 0+1x50 50x70}
      - {series: 'batchline_undelivered_callbacks{model="mended", status="waiting"}', values: 1x54 0x65}
    alert_rule_test:
      - alertname: BatchlineCallbacksFailing
        eval_time: 55m
        exp_alerts: &failing
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: See `batchline jobs callbacks bad`.}
      - {alertname: BatchlineCallbacksFailing, eval_time: 73m, exp_alerts: *failing}
      - {alertname: BatchlineCallbacksFailing, eval_time: 120m, exp_alerts: *failing}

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

  - name: a fleet goes away beside another
    interval: 1m
    input_series:
      - {series: 'up{job="batchline", namespace="bad"}', values: 1x4 0x95}
      - {series: 'batchline_serves_counters{namespace="bad"}', values: 1x4 stale}
      - {series: 'up{job="batchline", namespace="gone"}', values: 1x4 stale}
      - {series: 'batchline_serves_counters{namespace="gone"}', values: 1x4 stale}
      - {series: 'up{job="batchline", namespace="well"}', values: 1x100}
      - {series: 'batchline_serves_counters{namespace="well"}', values: 1x100}
      - {series: 'up{job="batchline", instance="well, before it had the label"}', values: 1 stale}
    alert_rule_test:
      - alertname: BatchlineDown
        eval_time: 8m
        exp_alerts:
          - &down
            exp_labels: {severity: critical, namespace: bad}
            exp_annotations: {summary: "No metrics port answers. Redis is away, or every role is."}
          - exp_labels: {severity: critical, namespace: gone}
            exp_annotations: {summary: "No metrics port answers. Redis is away, or every role is."}
      - {alertname: BatchlineDown, eval_time: 90m, exp_alerts: [*down]}

  - name: two fleets have a model of one name
    interval: 1m
    input_series:
      - {series: 'batchline_demand{namespace="bad", model="m"}', values: 3x20}
      - {series: 'batchline_ready_instances{namespace="bad", model="m"}', values: 0x20}
      - {series: 'batchline_ready_instances{namespace="well", model="m"}', values: 1x20}
      - {series: 'nv_inference_request_failure{namespace="bad", model="m", reason="BACKEND"}', values: 0+1x20}
      - {series: 'nv_inference_request_success{namespace="bad", model="m"}', values: 0+9x20}
      - {series: 'nv_inference_request_success{namespace="well", model="m"}', values: 0+999x20}
      - {series: 'batchline_dead_letters_total{namespace="bad", model="m"}', values: 0x10 1x10}
      - {series: 'batchline_dead_letters_total{namespace="well", model="m"}', values: 7x20}
    alert_rule_test:
      - alertname: BatchlineModelUnserved
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad, model: m}
            exp_annotations: {summary: "m has work, and nothing to run it."}
      - alertname: BatchlineModelFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad, model: m}
            exp_annotations: {summary: m fails 10% of its requests.}
      - alertname: BatchlineDeadLetters
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad, model: m}
            exp_annotations: {summary: See `batchline dead-letters list m`.}
