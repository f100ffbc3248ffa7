# Tells Kustomize where a Canary keeps the names of other objects.
nameReference:
  - kind: Deployment
    fieldSpecs:
      - {kind: Canary, path: spec/targetRef/name}
varReference:
  - {kind: Canary, path: spec/analysis/webhooks/url}
