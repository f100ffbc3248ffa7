- {op: replace, path: /metadata/name, value: triton-validator-pvc}
- {op: test, path: /spec/volumes/0/name, value: kserve-provision-location}
- {op: remove, path: /spec/volumes/0}
- op: add
  path: /spec/containers/0/env
  value:
    - name: MODEL_REVISION
      valueFrom:
        fieldRef: {fieldPath: "metadata.annotations['triton-validator/model-revision']"}
- {op: copy, from: /spec/containers/0/env/0, path: /spec/containers/1/env/-}
- op: replace
  path: /spec/containers/1/volumeMounts/0
  value: {name: kserve-pvc-source, mountPath: /mnt/models, subPathExpr: $(MODEL_REVISION), readOnly: true}
- {op: copy, from: /spec/containers/1/volumeMounts/0, path: /spec/containers/0/volumeMounts/-}
