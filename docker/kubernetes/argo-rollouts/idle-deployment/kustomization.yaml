# List this folder under `transformers:` once the Rollout serves. Argo scales the Deployment down only once,
# so each later apply would start its pods again. Transformers run after `replicas:`, and components before it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - transformer.yaml
