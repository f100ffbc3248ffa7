# Generated from docker/prometheus/alerts.yaml by docker/generate_alerts.py. Do not edit.
apiVersion: 1
groups:
- name: triton-validator
  folder: Triton validator
  interval: 10s
  rules:
  - uid: triton-validator-batch-divergence
    title: TritonValidatorBatchDivergence
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and ignoring (verdict) triton_validator_verdict{verdict="batch_divergent"} == 1
              unless triton_validator_contained == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size)
            * ignoring (served_batch_size, error, ensembles, action, remedy)
              group_left (error, ensembles, remedy) (
                topk without (error, ensembles, action, remedy) (1, triton_validator_fault_info)
                or ignoring (error, ensembles, action, remedy) triton_validator_safe_batch_size >= bool 0
              ),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 1m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: critical
    annotations:
      summary: A model gives wrong answers in batches, and nothing contains it.
      description: '{{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is wrong in batches.{{
        with $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles affected:
        {{ . }}.{{ end }} Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $values.A.Value
        "none" }}. {{- if $values.A.Value }}{{ if eq $labels.remedy "patch" }} The validator cannot cap it here,
        so deploy the patch that the command prints.{{ else if eq $labels.remedy "split" }} A cap refuses larger
        requests; with --action split they are served in parts.{{ else if eq $labels.remedy "rollback" }} A cap
        refuses larger requests; quarantine --action rollback serves an earlier, healthy version instead. {{- else
        if eq $labels.remedy "reference" }} The cap is unproven: single rows may be the wrong ones. Give it a reference,
        and run the command.{{ end }}{{ end }}'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator {{ if or
        (not $values.A.Value) (eq $labels.remedy "reference") }}check --model=''{{ or $labels.model "" | reReplaceAll
        "''" "''\\''''" }}'' {{- else if eq $labels.remedy "patch" }}status --patch {{- else }}quarantine --max-batch-size
        {{ $values.A.Value }} -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}''{{ end }}'
      incident: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator incident
        -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatorbatchdivergence
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence
  - uid: triton-validator-wrong-engine
    title: TritonValidatorWrongEngine
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and ignoring (verdict) triton_validator_verdict{verdict="wrong"} == 1
              unless triton_validator_contained == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size)
            * ignoring (served_batch_size, error, ensembles, action, remedy)
              group_left (error, ensembles, remedy) (
                topk without (error, ensembles, action, remedy) (1, triton_validator_fault_info)
                or ignoring (error, ensembles, action, remedy) triton_validator_safe_batch_size >= bool 0
              ),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 1m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: critical
    annotations:
      summary: A model gives wrong answers that no cap cures, and nothing contains it.
      description: '{{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is wrong.{{ with
        $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles affected: {{ .
        }}.{{ end }} Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $values.A.Value "none"
        }}. {{- if eq $labels.remedy "rollback" }} The command serves an earlier, healthy version instead.{{ end
        }}'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator {{ if eq
        $labels.remedy "rollback" }}quarantine --action rollback -- {{ else }}check --model={{ end -}} ''{{ or $labels.model
        "" | reReplaceAll "''" "''\\''''" }}'''
      incident: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator incident
        -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatorwrongengine
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorwrongengine
  - uid: triton-validator-fault-contained
    title: TritonValidatorFaultContained
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and triton_validator_contained == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size)
            * ignoring (served_batch_size, error, ensembles, action, remedy)
              group_left (error, ensembles, action, remedy) (
                topk without (error, ensembles, action, remedy) (1, triton_validator_fault_info)
                or ignoring (error, ensembles, action, remedy) triton_validator_safe_batch_size >= bool 0
              ),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 0s
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: A faulty engine is in quarantine and needs replacing.
      description: '{{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is faulty and contained.{{
        with $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles affected:
        {{ . }}.{{ end }} Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $values.A.Value
        "none" }}. {{ if eq $labels.action "split" }}Larger requests are split and answered. {{- else if eq $labels.action
        "fallback" }}Its ONNX source answers in its place. {{- else if eq $labels.action "rollback" }}An earlier
        version answers in its place. {{- else }}Triton refuses requests above the served size.{{ end }} {{- if
        and (eq $labels.action "cap") (eq $labels.remedy "split") }} If clients send those, the command has them
        served in parts.{{ else if and (eq $labels.action "cap") (eq $labels.remedy "rollback") }} If clients send
        those, the command has an earlier, healthy version serve them.{{ end }}'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator {{ if and
        (eq $labels.action "cap") (eq $labels.remedy "split" "rollback") }}quarantine --action {{ $labels.remedy
        }} -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}''{{ else }}status{{ end }}'
      incident: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator incident
        -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatorfaultcontained
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained
  - uid: triton-validator-quarantine-pending
    title: TritonValidatorQuarantinePending
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(
            (
              min without (version, exported_version) (triton_validator_safe_batch_size)
              and ignoring (version) triton_validator_quarantine_pending == 1
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () (
                "served_batch_size", max without (version, exported_version) (triton_validator_served_batch_size)
              )
            or ignoring (served_batch_size) 0 * max without (version) (triton_validator_quarantine_pending == 1),
          "model", "$1", "exported_model", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 10m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: A quarantine is wanted and has not taken effect.
      description: The quarantine of {{ $labels.model }} on {{ $labels.instance }} waits for you. {{ with $labels.served_batch_size
        }}Served batch size {{ . }}, safe batch size {{ or $values.A.Value "none" }}.{{ else }}Its batch sizes are
        not known.{{ end }}
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator status'
      runbook: docs/runbook.md#tritonvalidatorquarantinepending
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinepending
  - uid: triton-validator-quarantine-reverted
    title: TritonValidatorQuarantineReverted
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(
            (
              min without (version, exported_version) (triton_validator_safe_batch_size)
              and ignoring (version) increase(triton_validator_quarantine_reverts_total[1h]) > 2.5
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () (
                "served_batch_size", max without (version, exported_version) (triton_validator_served_batch_size)
              )
            or ignoring (served_batch_size)
              0 * max without (version) (increase(triton_validator_quarantine_reverts_total[1h]) > 2.5),
          "model", "$1", "exported_model", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 0s
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: Something keeps undoing a quarantine.
      description: The quarantine of {{ $labels.model }} on {{ $labels.instance }} was undone three times or more
        in an hour. {{ with $labels.served_batch_size }}Served batch size {{ . }}, safe batch size {{ or $values.A.Value
        "none" }}.{{ else }}Its batch sizes are not known.{{ end }}
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator status --patch'
      runbook: docs/runbook.md#tritonvalidatorquarantinereverted
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinereverted
  - uid: triton-validator-undecided
    title: TritonValidatorUndecided
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and ignoring (verdict) triton_validator_verdict{verdict=~"suspect|inconclusive"} == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 30m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: A model has been suspect or inconclusive for half an hour.
      description: '{{ $labels.model }}{{ with $labels.version }} version {{ . }}{{ end }} on {{ $labels.instance
        }} is not known to be right. Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $values.A.Value
        "unknown" }}.'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator check --model=''{{
        or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatorundecided
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorundecided
  - uid: triton-validator-no-reference
    title: TritonValidatorNoReference
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and ignoring (provider) triton_validator_reference_info{provider="none"}
              and ignoring (verdict) triton_validator_verdict{verdict="healthy"} == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 30m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: info
    annotations:
      summary: A model is checked without a reference.
      description: '{{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is compared only
        with itself, so it would pass if it were wrong at every size. Served batch size {{ $labels.served_batch_size
        }}, safe batch size {{ or $values.A.Value "unknown" }}.'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator check --model=''{{
        or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatornoreference
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornoreference
  - uid: triton-validator-answers-changed
    title: TritonValidatorAnswersChanged
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and time() - triton_validator_answers_changed_timestamp_seconds < 86400
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 0s
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: info
    annotations:
      summary: A new engine answers differently from the one before it.
      description: '{{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} gives other answers
        than the previous engine. Unless it was retrained, one of the two is wrong. Served batch size {{ $labels.served_batch_size
        }}, safe batch size {{ or $values.A.Value "unknown" }}.'
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator incident
        -- ''{{ or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatoranswerschanged
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatoranswerschanged
  - uid: triton-validator-checks-stale
    title: TritonValidatorChecksStale
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          label_replace(label_replace(
            (
              triton_validator_safe_batch_size
              and time() - triton_validator_last_check_timestamp_seconds > 2 * triton_validator_check_interval_seconds
              unless ignoring (verdict) triton_validator_verdict{verdict=~"skipped|inconclusive"} == 1
              unless triton_validator_contained == 1
              unless ignoring (model, version, exported_model, exported_version) triton_validator_triton_up == 0
            )
            * ignoring (served_batch_size) group_left (served_batch_size)
              count_values without () ("served_batch_size", triton_validator_served_batch_size),
          "model", "$1", "exported_model", "(.+)"), "version", "$1", "exported_version", "(.+)")
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 15m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: A model has missed two checks.
      description: The verdict on {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is
        out of date. Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $values.A.Value "unknown"
        }}.
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator check --model=''{{
        or $labels.model "" | reReplaceAll "''" "''\\''''" }}'''
      runbook: docs/runbook.md#tritonvalidatorchecksstale
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorchecksstale
  - uid: triton-validator-nothing-checked
    title: TritonValidatorNothingChecked
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: triton_validator_models == 0 and triton_validator_triton_up == 1
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 30m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: The validator reaches Triton and checks no model.
      description: The validator on {{ $labels.instance }} has no model to check, so its silence proves nothing.
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator check'
      runbook: docs/runbook.md#tritonvalidatornothingchecked
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornothingchecked
  - uid: triton-validator-triton-unreachable
    title: TritonValidatorTritonUnreachable
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: triton_validator_triton_up == 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 5m
    noDataState: OK
    execErrState: KeepLast
    labels:
      severity: warning
    annotations:
      summary: The validator cannot reach Triton.
      description: The validator on {{ $labels.instance }} gets no answer from Triton, and checks nothing.
      command: '{{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
        -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator check'
      runbook: docs/runbook.md#tritonvalidatortritonunreachable
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatortritonunreachable
  - uid: triton-validator-absent
    title: TritonValidatorAbsent
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: |
          up{job=~".*triton-validator.*"} == 0
          or (absent(triton_validator_triton_up) unless on () up{job=~".*triton-validator.*"} == 0)
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A) || is_nan($A) || is_inf($A)
    for: 5m
    noDataState: OK
    execErrState: Alerting
    labels:
      severity: warning
    annotations:
      summary: Prometheus cannot scrape the validator.
      description: '{{ with $labels.instance }}The validator on {{ . }} does not answer{{ else }}No validator is
        scraped{{ end }}, so a wrong engine would raise no alert. {{ if $labels.instance }}Its log says why; exit
        code 2 is a bad setting.{{ else }}Look at the scrape job, or at whether Prometheus selects the PodMonitor.{{
        end }}'
      command: '{{ with $labels.pod }}kubectl logs --namespace {{ $labels.namespace }} {{ . }} --container validator{{
        else }}docker logs {{ or $labels.container "triton-validator" }}{{ end }}'
      runbook: docs/runbook.md#tritonvalidatorabsent
      runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorabsent
