# Adds the validator to a Deployment whose Triton reads a volume. See docs/kubernetes.md.
#   kubectl patch deployment NAME --patch-file volume.yaml
apiVersion: apps/v1
kind: Deployment
spec:
  progressDeadlineSeconds: 2700
  # No old pod goes before a new one is ready, so a pod that the gate holds back costs no capacity.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels:
        # For the PodMonitor.
        triton-validator: sidecar
    spec:
      containers:
        - name: validator
          # Build the `cpu` target, push it, and name it here.
          image: triton-validator:cpu
          args: [serve, --dry-run]
          env:
            - {name: TRITON_VALIDATOR_TRITON, value: "127.0.0.1:8001"}
            - {name: TRITON_VALIDATOR_REPOSITORY, value: /models}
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
            # The volume's name and any subPath must be those of Triton's own mount.
            - {name: models, mountPath: /models, readOnly: true}
            - {name: validator-state, mountPath: /var/lib/triton-validator}
            - {name: validator-tmp, mountPath: /tmp}
      volumes:
        - name: validator-state
          emptyDir: {}
        - name: validator-tmp
          emptyDir: {}
