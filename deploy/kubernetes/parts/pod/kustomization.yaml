apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pod.yaml
    target: {kind: Deployment, labelSelector: batchline/role}
