# Lists the pods for Prometheus.
apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batchline/role: worker}
  ports: [{name: metrics, port: 8002}]
