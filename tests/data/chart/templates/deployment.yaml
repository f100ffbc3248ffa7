apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  strategy: {{ toJson .Values.strategy }}
  selector:
    matchLabels: {app: {{ .Release.Name }} }
  template:
    metadata:
      labels: {{ merge (dict "app" .Release.Name) .Values.podLabels | toJson }}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: nvcr.io/nvidia/tritonserver:26.07-py3
          args: [tritonserver, --model-repository={{ if .Values.claim }}/models{{ else }}s3://bucket/models{{ end }}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          {{- if .Values.claim }}
          volumeMounts: [{name: models, mountPath: /models}]
          {{- end }}
        {{- range .Values.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      {{- if or .Values.claim .Values.extraVolumes }}
      volumes:
        {{- with .Values.claim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ . }} }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
