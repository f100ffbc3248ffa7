apiVersion: argoproj.io/v1alpha1
kind: Rollout
metadata:
  name: triton
spec:
  # Argo would take a missing count for 1, and move all of a fleet's traffic to that pod.
  # So the API server refuses this Rollout until `replicas:` in your kustomization gives the count.
  replicas: set-replicas-in-your-kustomization
  selector:
    matchLabels:
      app.kubernetes.io/name: triton
  workloadRef: {apiVersion: apps/v1, kind: Deployment, name: triton, scaleDown: onsuccess}
  # A pod that the readiness probe holds back never reaches the analysis.
  progressDeadlineSeconds: 2700
  progressDeadlineAbort: true
  strategy:
    # Blue-green, so that no client reaches the new pods before they pass.
    blueGreen:
      activeService: triton
      previewService: triton-preview
      previewReplicaCount: 1
      prePromotionAnalysis:
        templates:
          - templateName: triton-validator
        args:
          - name: service
            value: triton-preview
          - name: namespace
            valueFrom:
              fieldRef: {fieldPath: metadata.namespace}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-preview
spec:
  selector:
    app.kubernetes.io/name: triton
  ports:
    - {name: validator, port: 8003, targetPort: validator}
