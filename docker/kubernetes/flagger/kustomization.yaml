# A rollout that goes on only if the new pods' engines pass.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - canary.yaml
configurations:
  - fields.yaml
# The webhook's URL needs the final name and namespace. `replacements` would run before your kustomization sets them.
# If the build stops at TRITON_NAMESPACE, set `namespace:` there.
vars:
  - name: TRITON_NAME
    objref: {apiVersion: apps/v1, kind: Deployment, name: triton}
  - name: TRITON_NAMESPACE
    objref: {apiVersion: apps/v1, kind: Deployment, name: triton}
    fieldref: {fieldPath: metadata.namespace}
# Flagger makes the Services, and points `triton` at the pods that passed.
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: triton
