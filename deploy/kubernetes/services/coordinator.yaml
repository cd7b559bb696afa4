apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
  labels: {batchline/role: coordinator}
spec:
  replicas: 2
  selector:
    matchLabels: {batchline/role: coordinator}
  template:
    metadata:
      labels: {batchline/role: coordinator}
    spec:
      containers:
        - name: batchline
          image: batchline
          args: [coordinator, --step-port=7000]
          env:
            # Workers connect to each coordinator, and a pod's host name is not in DNS.
            - name: BATCHLINE_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: steps, containerPort: 7000}
            - {name: http, containerPort: 8002}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: coordinator}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {batchline/role: coordinator}
---
# Lists the pods for Prometheus.
apiVersion: v1
kind: Service
metadata: {name: coordinator}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batchline/role: coordinator}
  ports: [{name: metrics, port: 8002}]
