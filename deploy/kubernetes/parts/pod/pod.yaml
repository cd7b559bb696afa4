# What every role's pod has.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      # Or a service named batchline-redis, say, would set variables that start as our flags' do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75  # Above the drain timeout and a gateway's preStop.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batchline
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: redis, key: password}
            - {name: BATCHLINE_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
            - {name: BATCHLINE_DRAIN_TIMEOUT, value: "60"}
            - {name: BATCHLINE_LOG_FORMAT, value: json}
          # A worker is live while its models load, and any role stays live while Redis is away.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
