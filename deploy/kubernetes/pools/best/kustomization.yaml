apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -best
configMapGenerator:
  - {name: worker, literals: [BATCHLINE_MODEL=best]}
components: [../../parts/pool]
