# Makes the autoscaler follow its Deployment when a pool renames that.
nameReference:
  - kind: Deployment
    fieldSpecs: [{kind: ScaledObject, path: spec/scaleTargetRef/name}]
