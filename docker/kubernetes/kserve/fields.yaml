# Tells Kustomize where an InferenceService names its runtime.
nameReference:
  - kind: ServingRuntime
    fieldSpecs:
      - {kind: InferenceService, path: spec/predictor/model/runtime}
