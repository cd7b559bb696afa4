# Gives each of a pool's workers a GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: workers.yaml
