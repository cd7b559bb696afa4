apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  # An update must not need a spare GPU. Requests wait in Redis meanwhile.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {device: gpu}
  template:
    metadata:
      labels: {device: gpu}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: batchline
          image: batchline-cuda
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
