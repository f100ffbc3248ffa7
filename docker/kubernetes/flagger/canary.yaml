apiVersion: flagger.app/v1beta1
kind: Canary
metadata:
  name: triton
spec:
  provider: kubernetes
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: triton}
  progressDeadlineSeconds: 2700
  service:
    port: 8000
    # Adds the pod's other ports, the validator's among them.
    portDiscovery: true
  analysis:
    # The hook fails while checks still run, so this allows them 15 minutes before the rollback.
    interval: 30s
    threshold: 30
    iterations: 1
    webhooks:
      - name: engines-are-right
        type: pre-rollout
        # Flagger reads only the status: 200 if passed, else 412.
        url: http://$(TRITON_NAME)-canary.$(TRITON_NAMESPACE):8003/gate/strict?require_reference=true
        timeout: 10s
        # To judge only some models:
        # metadata: {model: "detector,classifier"}
