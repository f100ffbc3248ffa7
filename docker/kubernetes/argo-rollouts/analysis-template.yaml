apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: triton-validator
spec:
  args:
    # A Service that selects only the new pods and has the validator's port.
    - name: service
    - name: namespace
  metrics:
    - name: engines-are-right
      # /gate always answers 200, since Argo takes any other status for an error and not a failure.
      provider:
        web:
          url: http://{{args.service}}.{{args.namespace}}.svc:8003/gate?require_reference=true
          jsonPath: "{$}"
      successCondition: result.passed == true
      failureCondition: result.decided == true && result.passed == false
      # One failure aborts. While checks still run, neither condition holds: after 15 minutes of that the rollout pauses.
      interval: 10s
      count: 90
      inconclusiveLimit: 89
      consecutiveSuccessLimit: 3
