# Helm 4 takes a post-renderer only as a plugin. Helm 3 takes the path of the script.
apiVersion: v1
type: postrenderer/v1
name: triton-validator
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ${HELM_PLUGIN_DIR}/add-sidecar
