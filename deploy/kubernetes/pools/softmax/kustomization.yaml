apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -softmax
configMapGenerator:
  - {name: worker, literals: [BATCHLINE_MODEL=softmax]}
components: [../../parts/pool]
