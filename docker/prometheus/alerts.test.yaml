# promtool test rules docker/prometheus/alerts.test.yaml
# `1x4` is five samples of 1, a minute apart. `firing` lists every alert that fires, so a test also proves the rest silent.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy model and a skipped one fire nothing
    interval: 1m
    input_series:
      - &scraped {series: 'up{job="triton-validator", instance="a"}', values: 1x120}
      - &triton_up {series: 'triton_validator_triton_up{instance="a"}', values: 1x120}
      - {series: 'up{job="another", instance="z"}', values: 0x120}
      - {series: 'triton_validator_models{instance="a"}', values: 1x120}
      - &healthy {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="healthy"}', values: 1x120}
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="batch_divergent"}', values: 0x120}
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="wrong"}', values: 0x120}
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="suspect"}', values: 0x120}
      - {series: 'triton_validator_reference_info{instance="a", model="m", version="1", provider="triton"}', values: 1x120}
      - &safe_8 {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 8x120}
      - &served_8 {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 8x120}
      - &not_contained {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0x120}
      - &interval {series: 'triton_validator_check_interval_seconds{instance="a", model="m", version="1"}', values: 300x120}
      - {series: 'triton_validator_last_check_timestamp_seconds{instance="a", model="m", version="1"}', values: 0+60x120}
      - {series: 'triton_validator_quarantine_pending{instance="a", model="m"}', values: 0x120}
      - {series: 'triton_validator_quarantine_reverts_total{instance="a", model="m"}', values: 0x120}
      - {series: 'triton_validator_verdict{instance="a", model="s", version="1", verdict="skipped"}', values: 1x120}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="s", version="1"}', values: 0x120}
      - {series: 'triton_validator_served_batch_size{instance="a", model="s", version="1"}', values: 0x120}
      - {series: 'triton_validator_check_interval_seconds{instance="a", model="s", version="1"}', values: 300x120}
      - {series: 'triton_validator_last_check_timestamp_seconds{instance="a", model="s", version="1"}', values: 0x120}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[2h])", eval_time: 2h, exp_samples: []}

  - name: under --dry-run a batch fault pages, and the quarantine is pending
    interval: 1m
    input_series:
      - *scraped
      - *triton_up
      - &divergent {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="batch_divergent"}', values: 1x120}
      - &safe_2 {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 2x120}
      - *served_8
      - *not_contained
      - &pending {series: 'triton_validator_quarantine_pending{instance="a", model="m"}', values: 1x120}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "8"}
            exp_annotations: &divergence_text
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: m version 1 on a is wrong in batches. Served batch size 8, safe batch size 2.
              command: triton-validator quarantine --max-batch-size 2 -- 'm'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence
      - {alertname: TritonValidatorQuarantinePending, eval_time: 9m, exp_alerts: []}
      - alertname: TritonValidatorQuarantinePending
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, served_batch_size: "8"}
            exp_annotations:
              summary: A quarantine is wanted and has not taken effect.
              description: The quarantine of m on a waits for you. Served batch size 8, safe batch size 2.
              command: triton-validator status
              runbook: docs/runbook.md#tritonvalidatorquarantinepending
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinepending

  - name: a fault that is capped at once warns and never pages, not even while Triton restarts
    interval: 1m
    input_series:
      - *scraped
      - *divergent
      - *safe_2
      - {series: 'triton_validator_triton_up{instance="a"}', values: 1x10 0x3 1x100}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0 1x9 0x3 1x100}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 8 2x119}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2"}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Served batch size 2, safe batch size 2.
                Triton refuses requests above the served size.
              command: triton-validator status
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained
    promql_expr_test:
      - expr: group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples: [{labels: '{alertname="TritonValidatorFaultContained"}', value: 1}]

  - name: a safe size that moves between checks does not restart the alert
    interval: 1m
    input_series:
      - *divergent
      - *served_8
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 3 1 3 2}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "8"}
            exp_annotations: *divergence_text

  - name: where no cap helps, none is suggested
    interval: 1m
    input_series:
      - *divergent
      - &safe_none {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 0x120}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 0x120}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "0"}
            exp_annotations:
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: m version 1 on a is wrong in batches. Served batch size 0, safe batch size none.
              command: triton-validator check --model='m'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

  - name: a name stays one word of the command
    interval: 1m
    input_series:
      - {series: "triton_validator_verdict{instance=\"a\", model=\"-it's $HOME\", version=\"1\", verdict=\"batch_divergent\"}", values: 1x2}
      - {series: "triton_validator_safe_batch_size{instance=\"a\", model=\"-it's $HOME\", version=\"1\"}", values: 1x2}
      - {series: "triton_validator_served_batch_size{instance=\"a\", model=\"-it's $HOME\", version=\"1\"}", values: 8x2}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: -it's $HOME, version: "1", served_batch_size: "8"}
            exp_annotations:
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: -it's $HOME version 1 on a is wrong in batches. Served batch size 8, safe batch size 1.
              command: triton-validator quarantine --max-batch-size 1 -- '-it'\''s $HOME'
              incident: triton-validator incident -- '-it'\''s $HOME'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

  - name: a cap does not contain a wrong engine
    interval: 1m
    input_series:
      - *scraped
      - *triton_up
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="wrong"}', values: 1x120}
      - {series: 'triton_validator_quarantined{instance="a", model="m"}', values: 1x120}
      - &served_2 {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 2x120}
      - *safe_none
      # An unload does.
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0x9 1x100}
    alert_rule_test:
      - alertname: TritonValidatorWrongEngine
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "2"}
            exp_annotations:
              summary: A model gives wrong answers that no cap cures, and nothing contains it.
              description: m version 1 on a is wrong. Served batch size 2, safe batch size none.
              command: triton-validator check --model='m'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorwrongengine
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorwrongengine
      - {alertname: TritonValidatorWrongEngine, eval_time: 10m, exp_alerts: []}

  - name: a page gives the error and the ensembles, and its commands enter the container
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", container="c", model="m", version="1", verdict="batch_divergent"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", container="c", model="m", version="1"}', values: 2x2}
      - {series: 'triton_validator_served_batch_size{instance="a", container="c", model="m", version="1"}', values: 8x2}
      - {series: 'triton_validator_contained{instance="a", container="c", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_fault_info{instance="a", container="c", model="m", version="1", error="93%", ensembles="e, f", remedy="split"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, container: c, model: m, version: "1", served_batch_size: "8", error: 93%, ensembles: "e, f", remedy: split}
            exp_annotations:
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: >-
                m version 1 on a is wrong in batches. Relative error: 93%. Ensembles affected: e, f.
                Served batch size 8, safe batch size 2.
                A cap refuses larger requests; with --action split they are served in parts.
              command: docker exec c triton-validator quarantine --max-batch-size 2 -- 'm'
              incident: docker exec c triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

  - name: a pod that cannot be capped gets the patch
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="p", namespace="ml", pod="p", container="validator", model="m", version="1", verdict="batch_divergent"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="p", namespace="ml", pod="p", container="validator", model="m", version="1"}', values: 2x2}
      - {series: 'triton_validator_served_batch_size{instance="p", namespace="ml", pod="p", container="validator", model="m", version="1"}', values: 8x2}
      - {series: 'triton_validator_contained{instance="p", namespace="ml", pod="p", container="validator", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_fault_info{instance="p", namespace="ml", pod="p", container="validator", model="m", version="1", error="93%", remedy="patch"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: p, namespace: ml, pod: p, container: validator, model: m, version: "1", served_batch_size: "8", error: 93%, remedy: patch}
            exp_annotations:
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: >-
                m version 1 on p is wrong in batches. Relative error: 93%. Served batch size 8, safe batch size 2.
                The validator cannot cap it here, so deploy the patch that the command prints.
              command: kubectl exec --namespace ml p --container validator -- triton-validator status --patch
              incident: kubectl exec --namespace ml p --container validator -- triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

  - name: a wrong engine has its error and ensembles too
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="wrong"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 8x2}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="25%", ensembles="outer", remedy="split"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorWrongEngine
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "8", error: 25%, ensembles: outer, remedy: split}
            exp_annotations:
              summary: A model gives wrong answers that no cap cures, and nothing contains it.
              description: >-
                m version 1 on a is wrong. Relative error: 25%. Ensembles affected: outer.
                Served batch size 8, safe batch size none.
              command: triton-validator check --model='m'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorwrongengine
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorwrongengine

  - name: a cap points to a split
    interval: 1m
    input_series:
      - *safe_2
      - *served_2
      - &contained {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 1x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="93%", ensembles="e", action="cap", remedy="split"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2", error: 93%, ensembles: e, action: cap, remedy: split}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Relative error: 93%. Ensembles affected: e.
                Served batch size 2, safe batch size 2.
                Triton refuses requests above the served size. If clients send those, the command has them served in parts.
              command: triton-validator quarantine --action split -- 'm'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: no split is offered where the repository cannot be written
    interval: 1m
    input_series:
      - *safe_2
      - *served_2
      - *contained
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="93%", ensembles="e", action="cap", remedy="cap"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2", error: 93%, ensembles: e, action: cap, remedy: cap}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Relative error: 93%. Ensembles affected: e.
                Served batch size 2, safe batch size 2.
                Triton refuses requests above the served size.
              command: triton-validator status
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: a split refuses nobody
    interval: 1m
    input_series:
      - *safe_2
      - *served_2
      - *contained
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="93%", ensembles="e", action="split", remedy="split"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2", error: 93%, ensembles: e, action: split, remedy: split}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Relative error: 93%. Ensembles affected: e.
                Served batch size 2, safe batch size 2.
                Larger requests are split and answered.
              command: triton-validator status
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: nor does a fallback
    interval: 1m
    input_series:
      - *safe_2
      - *served_2
      - *contained
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="93%", ensembles="e", action="fallback", remedy="split"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2", error: 93%, ensembles: e, action: fallback, remedy: split}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Relative error: 93%. Ensembles affected: e.
                Served batch size 2, safe batch size 2.
                Its ONNX source answers in its place.
              command: triton-validator status
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: a wrong engine is offered a rollback where one would work
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="wrong"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 8x2}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", remedy="rollback"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorWrongEngine
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "8", remedy: rollback}
            exp_annotations:
              summary: A model gives wrong answers that no cap cures, and nothing contains it.
              description: >-
                m version 1 on a is wrong. Served batch size 8, safe batch size none.
                The command serves an earlier, healthy version instead.
              command: triton-validator quarantine --action rollback -- 'm'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorwrongengine
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorwrongengine

  - name: so is a fault in batches
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="batch_divergent"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 2x2}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 8x2}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", remedy="rollback"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorBatchDivergence
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "1", served_batch_size: "8", remedy: rollback}
            exp_annotations:
              summary: A model gives wrong answers in batches, and nothing contains it.
              description: >-
                m version 1 on a is wrong in batches. Served batch size 8, safe batch size 2.
                A cap refuses larger requests; quarantine --action rollback serves an earlier, healthy version instead.
              command: triton-validator quarantine --max-batch-size 2 -- 'm'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorbatchdivergence
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorbatchdivergence

  - name: and a cap
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="batch_divergent"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 2x2}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 2x2}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 1x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", action="cap", remedy="rollback"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "2", action: cap, remedy: rollback}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Served batch size 2, safe batch size 2. Triton refuses requests
                above the served size. If clients send those, the command has an earlier, healthy version serve them.
              command: triton-validator quarantine --action rollback -- 'm'
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: a rollback refuses nobody
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="wrong"}', values: 1x2}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="1"}', values: 0x2}
      - {series: 'triton_validator_contained{instance="a", model="m", version="1"}', values: 1x2}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", action="rollback"}', values: 1x2}
    alert_rule_test:
      - alertname: TritonValidatorFaultContained
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "0", action: rollback}
            exp_annotations:
              summary: A faulty engine is in quarantine and needs replacing.
              description: >-
                m version 1 on a is faulty and contained. Served batch size 0, safe batch size none.
                An earlier version answers in its place.
              command: triton-validator status
              incident: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatorfaultcontained
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorfaultcontained

  - name: facts that linger from before a reload do not break the rule
    interval: 1m
    input_series:
      - *divergent
      - *safe_2
      - *served_8
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="93%"}', values: 1}
      - {series: 'triton_validator_fault_info{instance="a", model="m", version="1", error="88%"}', values: _ 1x3}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="TritonValidatorBatchDivergence"})', eval_time: 3m, exp_samples: [{labels: "{}", value: 1}]}

  - name: servers and versions are kept apart, also where two clusters use one address
    interval: 1m
    input_series:
      - {series: 'triton_validator_triton_up{cluster="x", instance="a"}', values: 1x20}
      - {series: 'triton_validator_triton_up{cluster="y", instance="a"}', values: 1x20}
      - {series: 'triton_validator_triton_up{cluster="y", instance="b"}', values: 0x20}
      - {series: 'triton_validator_verdict{cluster="x", instance="a", model="m", version="1", verdict="batch_divergent"}', values: 1x20}
      - {series: 'triton_validator_verdict{cluster="y", instance="a", model="m", version="1", verdict="batch_divergent"}', values: 1x20}
      - {series: 'triton_validator_verdict{cluster="y", instance="a", model="m", version="2", verdict="healthy"}', values: 1x20}
      - {series: 'triton_validator_contained{cluster="x", instance="a", model="m", version="1"}', values: 1x20}
      - {series: 'triton_validator_contained{cluster="y", instance="a", model="m", version="1"}', values: 0x20}
      - {series: 'triton_validator_safe_batch_size{cluster="x", instance="a", model="m", version="1"}', values: 1x20}
      - {series: 'triton_validator_safe_batch_size{cluster="y", instance="a", model="m", version="1"}', values: 1x20}
      - {series: 'triton_validator_safe_batch_size{cluster="y", instance="a", model="m", version="2"}', values: 8x20}
      - {series: 'triton_validator_served_batch_size{cluster="x", instance="a", model="m", version="1"}', values: 1x20}
      - {series: 'triton_validator_served_batch_size{cluster="y", instance="a", model="m", version="1"}', values: 8x20}
      - {series: 'triton_validator_served_batch_size{cluster="y", instance="a", model="m", version="2"}', values: 8x20}
      - {series: 'triton_validator_quarantine_pending{cluster="x", instance="a", model="m"}', values: 0x20}
      - {series: 'triton_validator_quarantine_pending{cluster="y", instance="a", model="m"}', values: 1x20}
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {value: 1, labels: '{alertname="TritonValidatorFaultContained", cluster="x", instance="a", model="m", version="1", served_batch_size="1"}'}
          - {value: 1, labels: '{alertname="TritonValidatorBatchDivergence", cluster="y", instance="a", model="m", version="1", served_batch_size="8"}'}
          - {value: 1, labels: '{alertname="TritonValidatorQuarantinePending", cluster="y", instance="a", model="m", served_batch_size="8"}'}
          - {value: 1, labels: '{alertname="TritonValidatorTritonUnreachable", cluster="y", instance="b"}'}

  - name: a pending quarantine alerts for a model that has no check
    interval: 1m
    input_series: [*pending]
    alert_rule_test:
      - alertname: TritonValidatorQuarantinePending
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations:
              summary: A quarantine is wanted and has not taken effect.
              description: The quarantine of m on a waits for you. Its batch sizes are not known.
              command: triton-validator status
              runbook: docs/runbook.md#tritonvalidatorquarantinepending
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinepending

  - name: two reverts in an hour are silent, and the third warns
    interval: 1m
    input_series:
      - *safe_2
      - *served_2
      - {series: 'triton_validator_quarantine_reverts_total{instance="a", model="m"}', values: 0x9 1x9 2x9 3x90}
    alert_rule_test:
      - {alertname: TritonValidatorQuarantineReverted, eval_time: 29m, exp_alerts: []}
      - alertname: TritonValidatorQuarantineReverted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, served_batch_size: "2"}
            exp_annotations:
              summary: Something keeps undoing a quarantine.
              description: >-
                The quarantine of m on a was undone three times or more in an hour.
                Served batch size 2, safe batch size 2.
              command: triton-validator status --patch
              runbook: docs/runbook.md#tritonvalidatorquarantinereverted
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorquarantinereverted
      - {alertname: TritonValidatorQuarantineReverted, eval_time: 100m, exp_alerts: []}

  - name: a model that alternates between suspect and inconclusive warns after half an hour
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="suspect"}', values: 1x14 0x30}
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="inconclusive"}', values: 0x14 1x30}
      - *safe_none
      - *served_8
    alert_rule_test:
      - {alertname: TritonValidatorUndecided, eval_time: 29m, exp_alerts: []}
      - alertname: TritonValidatorUndecided
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "8"}
            exp_annotations:
              summary: A model has been suspect or inconclusive for half an hour.
              description: m version 1 on a is not known to be right. Served batch size 8, safe batch size unknown.
              command: triton-validator check --model='m'
              runbook: docs/runbook.md#tritonvalidatorundecided
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorundecided

  - name: a model that never loaded has no version to name
    interval: 1m
    input_series:
      - {series: 'triton_validator_verdict{instance="a", model="m", verdict="inconclusive"}', values: 1x40}
      - {series: 'triton_validator_reference_info{instance="a", model="m", provider="none"}', values: 1x40}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m"}', values: 0x40}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m"}', values: 0x40}
    alert_rule_test:
      - {alertname: TritonValidatorNoReference, eval_time: 30m, exp_alerts: []}
      - alertname: TritonValidatorUndecided
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, served_batch_size: "0"}
            exp_annotations:
              summary: A model has been suspect or inconclusive for half an hour.
              description: m on a is not known to be right. Served batch size 0, safe batch size unknown.
              command: triton-validator check --model='m'
              runbook: docs/runbook.md#tritonvalidatorundecided
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorundecided

  - name: a healthy model with no reference is named, while Triton answers and until it gets one
    interval: 1m
    input_series:
      - *healthy
      - *safe_8
      - *served_8
      - {series: 'triton_validator_triton_up{instance="a"}', values: 1x34 0 1x84}
      - {series: 'triton_validator_reference_info{instance="a", model="m", version="1", provider="none"}', values: 1x69 stale}
      - {series: 'triton_validator_reference_info{instance="a", model="m", version="1", provider="triton"}', values: _x70 1x50}
    alert_rule_test:
      - {alertname: TritonValidatorNoReference, eval_time: 29m, exp_alerts: []}
      - alertname: TritonValidatorNoReference
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, model: m, version: "1", served_batch_size: "8"}
            exp_annotations:
              summary: A model is checked without a reference.
              description: >-
                m version 1 on a is compared only with itself, so it would pass if it were wrong at every size.
                Served batch size 8, safe batch size 8.
              command: triton-validator check --model='m'
              runbook: docs/runbook.md#tritonvalidatornoreference
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornoreference
      - {alertname: TritonValidatorNoReference, eval_time: 35m, exp_alerts: []}
      - {alertname: TritonValidatorNoReference, eval_time: 70m, exp_alerts: []}

  - name: a new engine with other answers is news for a day
    interval: 5m
    input_series:
      - {series: 'triton_validator_safe_batch_size{instance="a", model="m", version="2"}', values: 8x300}
      - {series: 'triton_validator_served_batch_size{instance="a", model="m", version="2"}', values: 8x300}
      - {series: 'triton_validator_answers_changed_timestamp_seconds{instance="a", model="m", version="2"}', values: _ _ 600x298}
    alert_rule_test:
      - {alertname: TritonValidatorAnswersChanged, eval_time: 5m, exp_alerts: []}
      - alertname: TritonValidatorAnswersChanged
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, model: m, version: "2", served_batch_size: "8"}
            exp_annotations:
              summary: A new engine answers differently from the one before it.
              description: >-
                m version 2 on a gives other answers than the previous engine. Unless it was retrained, one of the two
                is wrong. Served batch size 8, safe batch size 8.
              command: triton-validator incident -- 'm'
              runbook: docs/runbook.md#tritonvalidatoranswerschanged
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatoranswerschanged
      - {alertname: TritonValidatorAnswersChanged, eval_time: 24h15m, exp_alerts: []}

  - name: staleness is judged by each model's own interval
    interval: 1m
    input_series:
      - *healthy
      - *safe_8
      - *served_8
      - *interval
      - &checked_once {series: 'triton_validator_last_check_timestamp_seconds{instance="a", model="m", version="1"}', values: 0x120}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="slow", version="1"}', values: 8x120}
      - {series: 'triton_validator_served_batch_size{instance="a", model="slow", version="1"}', values: 8x120}
      - {series: 'triton_validator_check_interval_seconds{instance="a", model="slow", version="1"}', values: 7200x120}
      - {series: 'triton_validator_last_check_timestamp_seconds{instance="a", model="slow", version="1"}', values: 0x120}
    alert_rule_test:
      - {alertname: TritonValidatorChecksStale, eval_time: 25m, exp_alerts: []}
      - alertname: TritonValidatorChecksStale
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "1", served_batch_size: "8"}
            exp_annotations:
              summary: A model has missed two checks.
              description: The verdict on m version 1 on a is out of date. Served batch size 8, safe batch size 8.
              command: triton-validator check --model='m'
              runbook: docs/runbook.md#tritonvalidatorchecksstale
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorchecksstale

  - name: an unreachable Triton gives one alert, not one for each model
    interval: 1m
    input_series:
      - *scraped
      - {series: 'triton_validator_triton_up{instance="a"}', values: 0x120}
      - {series: 'triton_validator_verdict{instance="a", model="m", version="1", verdict="suspect"}', values: 1x120}
      - {series: 'triton_validator_contained{instance="a", model="capped", version="1"}', values: 1x120}
      - {series: 'triton_validator_safe_batch_size{instance="a", model="capped", version="1"}', values: 1x120}
      - {series: 'triton_validator_served_batch_size{instance="a", model="capped", version="1"}', values: 0x120}
      - &no_models {series: 'triton_validator_models{instance="a"}', values: 0x120}
      - *safe_8
      - *served_8
      - *interval
      - *checked_once
    alert_rule_test:
      - {alertname: TritonValidatorTritonUnreachable, eval_time: 4m, exp_alerts: []}
      - alertname: TritonValidatorTritonUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The validator cannot reach Triton.
              description: The validator on a gets no answer from Triton, and checks nothing.
              command: triton-validator check
              runbook: docs/runbook.md#tritonvalidatortritonunreachable
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatortritonunreachable
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: [{value: 1, labels: '{alertname="TritonValidatorTritonUnreachable", instance="a"}'}]

  - name: a validator that checks nothing warns
    interval: 1m
    input_series: [*triton_up, *no_models]
    alert_rule_test:
      - alertname: TritonValidatorNothingChecked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The validator reaches Triton and checks no model.
              description: The validator on a has no model to check, so its silence proves nothing.
              command: triton-validator check
              runbook: docs/runbook.md#tritonvalidatornothingchecked
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatornothingchecked

  - name: one validator of several is down
    interval: 1m
    input_series:
      - *scraped
      - *triton_up
      - {series: 'up{job="ml/triton-validator", instance="triton-1", namespace="ml", pod="triton-1"}', values: 0x10}
    alert_rule_test:
      - alertname: TritonValidatorAbsent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: ml/triton-validator, instance: triton-1, namespace: ml, pod: triton-1}
            exp_annotations:
              summary: Prometheus cannot scrape the validator.
              description: >-
                The validator on triton-1 does not answer, so a wrong engine would raise no alert.
                Its log says why; exit code 2 is a bad setting.
              command: kubectl logs --namespace ml triton-1 --container validator
              runbook: docs/runbook.md#tritonvalidatorabsent
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorabsent

  - name: the only validator is down, which is one alert and not two
    interval: 1m
    input_series:
      - {series: 'up{job="triton-validator", instance="a"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{value: 1, labels: '{alertname="TritonValidatorAbsent", job="triton-validator", instance="a"}'}]

  - name: no validator is scraped at all
    interval: 1m
    input_series:
      - {series: 'up{job="another", instance="z"}', values: 1x10}
    alert_rule_test:
      - alertname: TritonValidatorAbsent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus cannot scrape the validator.
              description: >-
                No validator is scraped, so a wrong engine would raise no alert.
                Look at the scrape job, or at whether Prometheus selects the PodMonitor.
              command: docker logs triton-validator
              runbook: docs/runbook.md#tritonvalidatorabsent
              runbook_url: http://127.0.0.1:8003/runbook#tritonvalidatorabsent
