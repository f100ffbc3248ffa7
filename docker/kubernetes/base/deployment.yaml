apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  # Half an hour for Triton to load, and a quarter for the first check.
  progressDeadlineSeconds: 2700
  strategy:
    # No old pod goes before a new one is ready, so a rollout that is held back costs no capacity.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: triton
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton
        # For the PodMonitor. Flagger rewrites the label above, and keeps this one.
        triton-validator: sidecar
      annotations:
        # The folder of the claim that this pod serves; `.` is all of it. Set it with `commonAnnotations`.
        triton-validator/model-revision: "."
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # The user that both images provide.
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:26.07-py3
          # `args` and not `command`, which would skip NVIDIA's entry point.
          args:
            - tritonserver
            - --model-repository=/models
          env:
            - name: MODEL_REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['triton-validator/model-revision']"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # Triton listens only once its models are loaded. This allows it half an hour.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, subPathExpr: $(MODEL_REVISION), readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
        - name: validator
          # Build the `cpu` target, push it, and name it under `images:` in your kustomization.
          image: triton-validator:cpu
          args: [serve, --dry-run]
          env:
            - {name: TRITON_VALIDATOR_CONFIG, value: /etc/triton-validator/settings.yaml}
            - name: MODEL_REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['triton-validator/model-revision']"}
          ports:
            - {name: validator, containerPort: 8003}
          # Lenient, because the pod takes no traffic while any of its containers restarts.
          livenessProbe:
            httpGet: {path: /healthz, port: validator}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models, subPathExpr: $(MODEL_REVISION), readOnly: true}
            - {name: validator-settings, mountPath: /etc/triton-validator, readOnly: true}
            - {name: validator-state, mountPath: /var/lib/triton-validator}
            - {name: validator-tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: triton-models, readOnly: true}
        # Python models pass every tensor through /dev/shm, which by default has 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: validator-settings
          configMap: {name: triton-validator}
        # No pod writes the repository, so each can keep its own state.
        - name: validator-state
          emptyDir: {}
        - name: validator-tmp
          emptyDir: {}
