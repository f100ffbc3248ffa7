# A KServe runtime with the validator beside Triton, for models that KServe downloads. ../kserve-pvc is for a claim.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving-runtime.yaml
configurations:
  - fields.yaml
