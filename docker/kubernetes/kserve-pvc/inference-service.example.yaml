apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
  annotations:
    serving.kserve.io/deploymentMode: Standard
    # The folder of the claim that both containers mount; `.` is all of it.
    triton-validator/model-revision: r1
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
      runtime: triton-validator-pvc
      # Only the claim: the runtime has made the mount already, so KServe would ignore a path here.
      storageUri: pvc://triton-models
    volumes:
      - name: kserve-pvc-source
        persistentVolumeClaim: {claimName: triton-models, readOnly: true}
