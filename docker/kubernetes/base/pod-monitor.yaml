apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  # The job is named after this, and TritonValidatorAbsent looks for it.
  name: triton-validator
spec:
  selector:
    matchLabels:
      triton-validator: sidecar
  podMetricsEndpoints:
    - port: validator
      interval: 15s
      relabelings:
        # Alerts then name the pod, and the node tells its GPU type.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # Pod labels that are copied to the target would take the place of the validator's own. Keep them as `pod_*`.
        - {action: labelmap, regex: (model|version|verdict|provider|error|ensembles|action|remedy), replacement: pod_$1}
        - {action: labeldrop, regex: model|version|verdict|provider|error|ensembles|action|remedy}
