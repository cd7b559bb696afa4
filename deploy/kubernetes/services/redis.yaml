# One server, which keeps its queues across a restart. docs/redis.md has Sentinel and Cluster.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4
          args: [redis-server, --requirepass, $(REDISCLI_AUTH), --appendonly, "yes", --maxmemory, 2gb]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: redis, key: password}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # Responses are written past maxmemory, and rewriting the log takes a fork.
            requests: {cpu: 500m, memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 16Gi}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379}]
