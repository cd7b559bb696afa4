apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  labels: {batchline/role: worker}
spec:
  selector:
    matchLabels: {batchline/role: worker, model: MODEL}
  template:
    metadata:
      labels: {batchline/role: worker, model: MODEL}
    spec:
      containers:
        - name: batchline
          image: batchline
          args: [worker, /models]
          envFrom: [{configMapRef: {name: worker}}]
          ports: [{name: http, containerPort: 8002}]
          resources:
            requests: {cpu: "1", memory: 1Gi}
