apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  template:
    metadata:
      labels:
        # For the NetworkPolicy. Flagger keeps this label on the pods that it promotes.
        triton-validator/acting: "true"
    spec:
      containers:
        - name: triton
          args:
            - tritonserver
            - --model-repository=/models
            # This opens loading and unloading to every client that reaches Triton. See network-policy.yaml.
            - --model-control-mode=explicit
            - --load-model=*
            # Otherwise unloading one model takes the whole pod out of service for a moment.
            - --strict-readiness=false
        - name: validator
          args: [serve]
          # Holds a new pod back until its engines are checked against a reference and any fault is contained.
          # Then it stays true.
          readinessProbe:
            httpGet: {path: "/readyz?require_reference=true", port: validator}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
