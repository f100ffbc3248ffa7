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
            - --model-control-mode=explicit
            - --load-model=*
            # A load can run code, so it needs the key. Triton refuses to start with an empty one.
            - --grpc-restricted-protocol=$(RESTRICTED_APIS):admin=$(ADMIN_KEY)
            - --http-restricted-api=$(RESTRICTED_APIS):admin=$(ADMIN_KEY)
            # Otherwise unloading one model takes the whole pod out of service for a moment.
            - --strict-readiness=false
          env:
            # A variable, so that Triton stops if a patch drops this list. It would take `$(ADMIN_KEY)` for the key.
            - {name: RESTRICTED_APIS, value: model-repository}
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: triton-admin, key: key}
          # A restarted Triton has lost its caps. This outlasts two timeouts of the probe below, so that one fails first.
          readinessProbe:
            initialDelaySeconds: 30
        - name: validator
          args: [serve]
          env:
            # A variable, so that your own settings.yaml needs no change and a command run by `exec` has it too.
            - name: TRITON_VALIDATOR_HEADERS_ADMIN
              valueFrom:
                secretKeyRef: {name: triton-admin, key: key}
          # Holds a new pod back until its engines are checked against a reference and any fault is contained.
          # Later it fails only while a cap is lost. The long timeout keeps a slow answer from draining the pod.
          readinessProbe:
            httpGet: {path: "/readyz?require_reference=true", port: validator}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 1
