# Tells Kustomize where a Rollout keeps its count, its selector and the names of other objects.
replicas:
  - {kind: Rollout, path: spec/replicas}
commonLabels:
  - {kind: Rollout, path: spec/selector/matchLabels}
nameReference:
  - kind: Deployment
    fieldSpecs:
      - {kind: Rollout, path: spec/workloadRef/name}
  - kind: Service
    fieldSpecs:
      - {kind: Rollout, path: spec/strategy/blueGreen/activeService}
      - {kind: Rollout, path: spec/strategy/blueGreen/previewService}
      - {kind: Rollout, path: spec/strategy/blueGreen/prePromotionAnalysis/args/value}
  - kind: AnalysisTemplate
    fieldSpecs:
      - {kind: Rollout, path: spec/strategy/blueGreen/prePromotionAnalysis/templates/templateName}
