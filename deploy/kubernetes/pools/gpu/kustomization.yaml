# An ensemble's name stands for its steps, so here they all share each pod's GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -gpu
configMapGenerator:
  - {name: worker, literals: [BATCHLINE_MODEL=classify]}
components: [../../parts/pool, ../../parts/gpu]
