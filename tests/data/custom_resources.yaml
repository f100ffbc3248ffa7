# The fields that we use of other projects' resources, from which cluster.py makes strict definitions.
# No package holds the real definitions. `object` is any object, used where a Pod made from it is validated instead.
argoproj.io/v1alpha1/Rollout:
  replicas: integer
  selector: {matchLabels: object}
  workloadRef: {apiVersion: string, kind: string, name: string, scaleDown: string}
  progressDeadlineSeconds: integer
  progressDeadlineAbort: boolean
  strategy:
    blueGreen:
      activeService: string
      previewService: string
      previewReplicaCount: integer
      prePromotionAnalysis:
        templates: [{templateName: string}]
        args: [{name: string, value: string, valueFrom: {fieldRef: {fieldPath: string}}}]
argoproj.io/v1alpha1/AnalysisTemplate:
  args: [{name: string}]
  metrics:
    - name: string
      provider: {web: {url: string, jsonPath: string}}
      successCondition: string
      failureCondition: string
      interval: string
      count: integer
      inconclusiveLimit: integer
      consecutiveSuccessLimit: integer
flagger.app/v1beta1/Canary:
  provider: string
  targetRef: {apiVersion: string, kind: string, name: string}
  progressDeadlineSeconds: integer
  service: {port: integer, portDiscovery: boolean}
  analysis:
    interval: string
    threshold: integer
    iterations: integer
    webhooks: [{name: string, type: string, url: string, timeout: string}]
monitoring.coreos.com/v1/PodMonitor:
  selector: {matchLabels: object}
  podMetricsEndpoints:
    - port: string
      interval: string
      honorLabels: boolean
      relabelings: &relabelings
        - {action: string, sourceLabels: [string], targetLabel: string, regex: string, replacement: string}
      metricRelabelings: *relabelings
monitoring.coreos.com/v1/PrometheusRule:
  groups:
    - name: string
      rules: [{alert: string, expr: string, for: string, labels: object, annotations: object}]
serving.kserve.io/v1alpha1/ServingRuntime:
  labels: object
  supportedModelFormats: [{name: string, version: string}]
  protocolVersions: [string]
  tolerations: [object]
  containers: [object]
  volumes: [object]
serving.kserve.io/v1beta1/InferenceService:
  predictor:
    deploymentStrategy: {type: string, rollingUpdate: {maxSurge: integer, maxUnavailable: integer}}
    securityContext: object
    model: {modelFormat: {name: string}, runtime: string, storageUri: string}
    volumes: [object]
