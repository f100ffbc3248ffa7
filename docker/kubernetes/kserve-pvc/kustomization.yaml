# The KServe runtime for `pvc://`. KServe would give the URI's path to Triton alone, and the validator could then read
# other files than Triton serves. So both containers mount the claim here, and take the folder from one annotation.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kserve
patches:
  - target: {kind: ServingRuntime}
    path: mounts.yaml
