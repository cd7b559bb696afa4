apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 300
  # While Prometheus is away, no model may be left asleep. Waking one from zero needs KEDA 2.19.
  fallback: {failureThreshold: 3, replicas: 2}
  triggers:
    # A pod for each 64 requests. A model with no figure is not registered, so that nobody can
    # send it work: `vector(1)` starts the worker that registers it.
    - name: demand
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.batchline.svc:9090
        query: max(batchline_demand{model="MODEL"}) or vector(1)
        threshold: "64"
    # Light traffic is finished between two scrapes and shows no demand. This keeps one pod for it.
    - name: traffic
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.batchline.svc:9090
        query: sum(rate(nv_inference_request_success{model="MODEL"}[1m])) > bool 0 or vector(0)
        threshold: "1"
