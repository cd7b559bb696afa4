# Serves the starter repository. docs/deploying.md says how to make it your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: batchline
resources:
  - ../prometheus
  - services/redis.yaml
  - services/prometheus.yaml
  - services/gateway.yaml
  - services/coordinator.yaml
  - services/worker.yaml
  - pools/softmax
  - pools/best
  # - pools/gpu
components:
  - parts/pod
images:
  - {name: batchline, newName: registry.example.com/batchline, newTag: 0.2.0}
  - {name: batchline-cuda, newName: registry.example.com/batchline-cuda, newTag: 0.2.0}
