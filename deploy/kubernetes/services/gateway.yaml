apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels: {batchline/role: gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {batchline/role: gateway}
  template:
    metadata:
      labels: {batchline/role: gateway}
    spec:
      containers:
        - name: batchline
          image: batchline
          # It must go on taking the requests that wake a model.
          args: [gateway, --strict-readiness=false]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          lifecycle:
            # Connections keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
# What clients connect to.
apiVersion: v1
kind: Service
metadata: {name: batchline}
spec:
  selector: {batchline/role: gateway}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {batchline/role: gateway}
---
# Lists the pods for Prometheus.
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batchline/role: gateway}
  ports: [{name: metrics, port: 8002}]
