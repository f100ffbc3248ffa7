# The one source of the alerts. After an edit, run `python docker/generate_alerts.py` for Grafana and Kubernetes.
#
# - Joins say `ignoring`, never `on`, so they keep apart whatever labels tell your servers apart.
# - Grafana's templates cannot run queries, so each alert carries its facts: its value is the safe batch size, and
#   `count_values` turns the served size into a label. The safe size is no label because a change would end the alert.
# - `triton_validator_fault_info` has the other facts. An alert must fire without it, hence `or`, and while an older
#   series of it lingers, as after a restart of Prometheus, hence `topk`.
# - A command enters the container that the target's `pod` or `container` label names, where the settings are.
# - `reReplaceAll` quotes a model's name for the shell. Grafana also expands a template when there is no data, and a
#   missing label is then no string, hence `or`.
# - If a target has a label `model` or `version`, as from its pod, Prometheus renames ours to `exported_*`. The joins
#   allow for that, and `label_replace` gives the alert the model's own.
groups:
  - name: triton-validator
    rules:
      - alert: TritonValidatorBatchDivergence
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
        # Time for a cap to take effect.
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A model gives wrong answers in batches, and nothing contains it.
          description: >-
            {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is wrong in
            batches.{{ with $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles
            affected: {{ . }}.{{ end }}
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "none" }}.
            {{- if $value }}{{ if eq $labels.remedy "patch" }} The validator cannot cap it here, so deploy the patch
            that the command prints.{{ else if eq $labels.remedy "split" }} A cap refuses larger requests; with
            --action split they are served in parts.{{ else if eq $labels.remedy "rollback" }} A cap refuses larger
            requests; quarantine --action rollback serves an earlier, healthy version instead.
            {{- else if eq $labels.remedy "reference" }} The cap is unproven:
            single rows may be the wrong ones. Give it a reference, and run the command.{{ end }}{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            {{ if or (not $value) (eq $labels.remedy "reference") }}check
            --model='{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'
            {{- else if eq $labels.remedy "patch" }}status --patch
            {{- else }}quarantine --max-batch-size {{ $value }} --
            '{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'{{ end }}
          incident: &incident >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            incident -- '{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'
          runbook: docs/runbook.md#tritonvalidatorbatchdivergence
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

      - alert: TritonValidatorWrongEngine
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
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A model gives wrong answers that no cap cures, and nothing contains it.
          description: >-
            {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is
            wrong.{{ with $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles
            affected: {{ . }}.{{ end }}
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "none" }}.
            {{- if eq $labels.remedy "rollback" }} The command serves an earlier, healthy version instead.{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            {{ if eq $labels.remedy "rollback" }}quarantine --action rollback -- {{ else }}check --model={{ end -}}
            '{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'
          incident: *incident
          runbook: docs/runbook.md#tritonvalidatorwrongengine
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorwrongengine

      - alert: TritonValidatorFaultContained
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
        labels:
          severity: warning
        annotations:
          summary: A faulty engine is in quarantine and needs replacing.
          description: >-
            {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is faulty and
            contained.{{ with $labels.error }} Relative error: {{ . }}.{{ end }}{{ with $labels.ensembles }} Ensembles
            affected: {{ . }}.{{ end }}
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "none" }}.
            {{ if eq $labels.action "split" }}Larger requests are split and answered.
            {{- else if eq $labels.action "fallback" }}Its ONNX source answers in its place.
            {{- else if eq $labels.action "rollback" }}An earlier version answers in its place.
            {{- else }}Triton refuses requests above the served size.{{ end }}
            {{- if and (eq $labels.action "cap") (eq $labels.remedy "split") }} If clients send those, the command
            has them served in parts.{{ else if and (eq $labels.action "cap") (eq $labels.remedy "rollback") }} If
            clients send those, the command has an earlier, healthy version serve them.{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            {{ if and (eq $labels.action "cap") (eq $labels.remedy "split" "rollback") }}quarantine
            --action {{ $labels.remedy }} --
            '{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'{{ else }}status{{ end }}
          incident: *incident
          runbook: docs/runbook.md#tritonvalidatorfaultcontained
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

      # A quarantine belongs to a model, not to a version. One set by hand may have no check and so no sizes: the
      # `or` of this rule and the next keeps the alert for it.
      - alert: TritonValidatorQuarantinePending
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
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A quarantine is wanted and has not taken effect.
          description: >-
            The quarantine of {{ $labels.model }} on {{ $labels.instance }} waits for you.
            {{ with $labels.served_batch_size }}Served batch size {{ . }}, safe batch size
            {{ or $value "none" }}.{{ else }}Its batch sizes are not known.{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            status
          runbook: docs/runbook.md#tritonvalidatorquarantinepending
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinepending

      # Three reverts in an hour. `increase` extrapolates, hence 2.5.
      - alert: TritonValidatorQuarantineReverted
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
        labels:
          severity: warning
        annotations:
          summary: Something keeps undoing a quarantine.
          description: >-
            The quarantine of {{ $labels.model }} on {{ $labels.instance }} was undone three times or more in an hour.
            {{ with $labels.served_batch_size }}Served batch size {{ . }}, safe batch size
            {{ or $value "none" }}.{{ else }}Its batch sizes are not known.{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            status --patch
          runbook: docs/runbook.md#tritonvalidatorquarantinereverted
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinereverted

      # One rule for both verdicts, so that a model that alternates between them still alerts.
      - alert: TritonValidatorUndecided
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
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A model has been suspect or inconclusive for half an hour.
          description: >-
            {{ $labels.model }}{{ with $labels.version }} version {{ . }}{{ end }} on {{ $labels.instance }} is not
            known to be right.
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "unknown" }}.
          command: &check_model >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            check --model='{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'
          runbook: docs/runbook.md#tritonvalidatorundecided
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorundecided

      # Only for `healthy`, which claims more than was checked. Any other verdict has an alert of its own.
      - alert: TritonValidatorNoReference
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
        for: 30m
        labels:
          severity: info
        annotations:
          summary: A model is checked without a reference.
          description: >-
            {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is compared only with itself,
            so it would pass if it were wrong at every size.
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "unknown" }}.
          command: *check_model
          runbook: docs/runbook.md#tritonvalidatornoreference
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornoreference

      # For a day, since a retrained model differs for good.
      - alert: TritonValidatorAnswersChanged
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
        labels:
          severity: info
        annotations:
          summary: A new engine answers differently from the one before it.
          description: >-
            {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} gives other answers than the
            previous engine. Unless it was retrained, one of the two is wrong.
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "unknown" }}.
          command: *incident
          runbook: docs/runbook.md#tritonvalidatoranswerschanged
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatoranswerschanged

      # Left out are the models that may rightly go unchecked: skipped, failed to load, unloaded or served from ONNX.
      - alert: TritonValidatorChecksStale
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
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A model has missed two checks.
          description: >-
            The verdict on {{ $labels.model }} version {{ $labels.version }} on {{ $labels.instance }} is out of date.
            Served batch size {{ $labels.served_batch_size }}, safe batch size {{ or $value "unknown" }}.
          command: *check_model
          runbook: docs/runbook.md#tritonvalidatorchecksstale
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorchecksstale

      - alert: TritonValidatorNothingChecked
        expr: triton_validator_models == 0 and triton_validator_triton_up == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The validator reaches Triton and checks no model.
          description: The validator on {{ $labels.instance }} has no model to check, so its silence proves nothing.
          command: &check >-
            {{ with $labels.pod }}kubectl exec --namespace {{ $labels.namespace }} {{ . }} --container validator
            -- {{ else }}{{ with $labels.container }}docker exec {{ . }} {{ end }}{{ end }}triton-validator
            check
          runbook: docs/runbook.md#tritonvalidatornothingchecked
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornothingchecked

      - alert: TritonValidatorTritonUnreachable
        expr: triton_validator_triton_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The validator cannot reach Triton.
          description: The validator on {{ $labels.instance }} gets no answer from Triton, and checks nothing.
          command: *check
          runbook: docs/runbook.md#tritonvalidatortritonunreachable
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatortritonunreachable

      # The first line names a validator that is down. The rest notices that there is none at all.
      # The description has the runbook's steps, since the validator is what serves that page by default.
      - alert: TritonValidatorAbsent
        expr: |
          up{job=~".*triton-validator.*"} == 0
          or (absent(triton_validator_triton_up) unless on () up{job=~".*triton-validator.*"} == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Prometheus cannot scrape the validator.
          description: >-
            {{ with $labels.instance }}The validator on {{ . }} does not answer{{ else }}No validator is
            scraped{{ end }}, so a wrong engine would raise no alert.
            {{ if $labels.instance }}Its log says why; exit code 2 is a bad setting.{{ else }}Look at the scrape job, or
            at whether Prometheus selects the PodMonitor.{{ end }}
          command: >-
            {{ with $labels.pod }}kubectl logs --namespace {{ $labels.namespace }} {{ . }} --container
            validator{{ else }}docker logs {{ or $labels.container "triton-validator" }}{{ end }}
          runbook: docs/runbook.md#tritonvalidatorabsent
          runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorabsent
