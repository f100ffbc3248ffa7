# Lets the validator act. The repository stays read-only: each sidecar caps its own Triton with a config override,
# so an engine is capped only where it is wrong. Its pods start only once you have made their Secret:
#   kubectl create secret generic triton-admin --from-literal=key="$(openssl rand -hex 32)"
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
patches:
  - path: deployment.yaml
