# A rollout that goes on only if the new pods' engines pass. Needs Argo Rollouts 1.8 or later.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - analysis-template.yaml
  - rollout.yaml
configurations:
  - fields.yaml
