apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: triton-validator
  annotations:
    serving.kserve.io/server-type: tritonserver
spec:
  labels:
    # For the PodMonitor.
    triton-validator: sidecar
  # With no `autoSelect`, only an InferenceService that names this runtime gets it.
  supportedModelFormats:
    - {name: triton, version: "2"}
    - {name: tensorrt}
  protocolVersions: [v2, grpc-v2]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: kserve-container
      image: nvcr.io/nvidia/tritonserver:26.07-py3
      # The ports of KServe's own Triton runtime, so that clients and Services stay as they are.
      args:
        - tritonserver
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 4Gi}
        limits: {nvidia.com/gpu: 1}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
    - name: validator
      # Build the `cpu` target, push it, and name it under `images:` in your kustomization.
      image: triton-validator:cpu
      args: [serve, --dry-run]
      env:
        - {name: TRITON_VALIDATOR_TRITON, value: "127.0.0.1:9000"}
        - {name: TRITON_VALIDATOR_REPOSITORY, value: /mnt/models}
        - {name: TRITON_VALIDATOR_REFERENCE_PROVIDER, value: cpu}
        - {name: TRITON_VALIDATOR_EDIT_FILES, value: "false"}
      ports:
        - {name: validator, containerPort: 8003}
      # The gate: a new pod takes no traffic if an engine is faulty or has no reference. Remove it to alert only.
      readinessProbe:
        httpGet: {path: "/readyz?require_reference=true", port: validator}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 12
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
        # KServe mounts the models only in containers that it knows by name.
        - {name: kserve-provision-location, mountPath: /mnt/models, readOnly: true}
        - {name: validator-state, mountPath: /var/lib/triton-validator}
        - {name: validator-tmp, mountPath: /tmp}
  volumes:
    # KServe downloads into this. It would add the volume only to the pod, too late for the Deployment to be valid.
    - name: kserve-provision-location
      emptyDir: {}
    # Python models pass every tensor through /dev/shm, which by default has 64 MB.
    - name: shared-memory
      emptyDir: {medium: Memory}
    - name: validator-state
      emptyDir: {}
    - name: validator-tmp
      emptyDir: {}
