apiVersion: builtin
kind: PatchTransformer
metadata:
  name: idle-deployment
target: {kind: Deployment, name: triton}
patch: '[{"op": "add", "path": "/spec/replicas", "value": 0}]'
