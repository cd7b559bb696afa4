# Workers for one model, and their autoscaler. The model is the pool's BATCHLINE_MODEL.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [workers.yaml, scaler.yaml]
configurations: [names.yaml]
replacements:
  - source: {kind: ConfigMap, name: worker, fieldPath: data.BATCHLINE_MODEL}
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.selector.matchLabels.model
          - spec.template.metadata.labels.model
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.query]
        options: {delimiter: '"', index: 1}
