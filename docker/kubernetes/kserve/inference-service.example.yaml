apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    # No old pod goes before a new one is ready.
    deploymentStrategy:
      type: RollingUpdate
      rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    # A runtime cannot set this, and the containers that KServe adds need it under the `restricted` level.
    securityContext:
      runAsNonRoot: true
      seccompProfile: {type: RuntimeDefault}
    model:
      modelFormat: {name: triton}
      runtime: triton-validator
      # A new folder for each revision, so that a new engine starts a rollout.
      storageUri: s3://YOUR_BUCKET/revisions/r1
