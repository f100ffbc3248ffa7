# A second guard for Triton's load API, beside its key. The sidecar uses loopback, which no policy limits.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec:
  podSelector:
    # Kustomize would add the user's labels to `matchLabels`, and Flagger's pods do not have them all.
    matchExpressions:
      - {key: triton-validator/acting, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    # Triton: this namespace, and those that are labelled as its clients.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {triton-validator/client: "true"}
      ports:
        - port: http
        - port: grpc
    # Metrics and gates change nothing. Prometheus, Argo and Flagger ask from their own namespaces.
    - ports:
        - port: metrics
        - port: validator
