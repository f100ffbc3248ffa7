serve only alerts:
  status:
    edited_files: []
    findings:
      m:
        against_baseline: null
        agreement: null
        agreement_on: null
        at_fault: []
        blames_export: false
        cap_impact: null
        capped_from: null
        checks: entries with error limit name result safe_batch_size why
        covered: entries with batch_sizes inputs shape
        detail: (words)
        engine_path: /models/m/1/model.plan
        engine_sha256: hash1
        errored: false
        failing_sample: null
        gross_errors: []
        is_pipeline: false
        max_batch_size: 8
        model: m
        name: m
        needs_merge: false
        next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
        pending: null
        previous: null
        provisional: false
        reference:
          onnx_path: /models/m/1/model.onnx
          provider: CPUExecutionProvider
          source: /models/m/1/model.onnx
        repository: /models
        safe_batch_size: null
        since: (a date)
        sizes_in_doubt: []
        triton: triton:8001
        unproven: false
        verdict: wrong
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    quarantines: {}
    released: {}
    schema: 1
  incident:
    agreement: null
    changes: []
    client_rows: 5
    contained_at: null
    detected_at: (a time)
    ended_at: null
    engine_sha256: hash1
    exposed_again: []
    exposed_again_at: null
    exposed_rows: 5
    first_seen_at: (a time)
    last_healthy_at: null
    loaded_at: null
    model: m
    next_step: triton-validator quarantine --action fallback --state-dir /state --triton triton:8001 --repository /models m
    next_steps:
    - triton-validator quarantine --action fallback --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    partial: false
    quarantine: none
    result:
      against_baseline: null
      agreement: null
      agreement_on: null
      at_fault: []
      blames_export: false
      cap_impact: null
      capped_from: null
      checks: entries with error limit name result safe_batch_size why
      covered: entries with batch_sizes inputs shape
      engine_path: /models/m/1/model.plan
      engine_sha256: hash1
      errored: false
      failing_sample: null
      gross_errors: []
      is_pipeline: false
      max_batch_size: 8
      name: m
      needs_merge: false
      next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
      previous: null
      provisional: false
      reference:
        onnx_path: /models/m/1/model.onnx
        provider: CPUExecutionProvider
        source: /models/m/1/model.onnx
      safe_batch_size: null
      sizes_in_doubt: []
      unproven: false
      verdict: wrong
      version: '1'
      (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    rows_by_batch_size:
      '1': 1
      '4': 4
    rows_per_request: 2.5
    safe_batch_size: null
    schema: 1
    state: exposed
    triton: triton:8001
    verdict: wrong
    version: '1'
    (also): cost counted_at exact reason uncertain_rows unknown
  /verdicts:
    left_out: []
    models:
      m:
        against_baseline: null
        agreement: null
        agreement_on: null
        at_fault: []
        blames_export: false
        cap_impact: null
        capped_from: null
        checks: entries with error limit name result safe_batch_size why
        contained: false
        covered: entries with batch_sizes inputs shape
        engine_path: /models/m/1/model.plan
        engine_sha256: hash1
        errored: false
        failing_sample: null
        gross_errors: []
        is_pipeline: false
        max_batch_size: 8
        name: m
        needs_merge: false
        next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
        previous: null
        provisional: false
        reference:
          onnx_path: /models/m/1/model.onnx
          provider: CPUExecutionProvider
          source: /models/m/1/model.onnx
        safe_batch_size: null
        sizes_in_doubt: []
        stale: false
        unproven: false
        verdict: wrong
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    quarantines: {}
    schema: 1
    triton: triton:8001
    waiting: []
    (also): error versions
  /gate:
    decided: true
    models:
      m:
        against_baseline: null
        agreement: null
        agreement_on: null
        at_fault: []
        blames_export: false
        cap_impact: null
        capped_from: null
        checks: entries with error limit name result safe_batch_size why
        covered: entries with batch_sizes inputs shape
        engine_path: /models/m/1/model.plan
        engine_sha256: hash1
        errored: false
        failing_sample: null
        gross_errors: []
        is_pipeline: false
        max_batch_size: 8
        name: m
        needs_merge: false
        next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
        previous: null
        provisional: false
        reference:
          onnx_path: /models/m/1/model.onnx
          provider: CPUExecutionProvider
          source: /models/m/1/model.onnx
        safe_batch_size: null
        sizes_in_doubt: []
        unproven: false
        verdict: wrong
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    passed: false
    (also): reason
  /gate/strict: 412
  /readyz: 503
  /metrics:
    batch_divergence_limit_ratio model=m version=1: (a number)
    batch_divergence_ratio model=m version=1: (a number)
    build_info version=*: 1.0
    check_duration_seconds model=m version=1: (a number)
    check_errors_total model=m version=1: 0.0
    check_interval_seconds model=m version=1: (a number)
    checks_total model=m version=1: (a number)
    contained model=m version=1: 0.0
    exposed_rows_total model=m version=1: 5.0
    fault_info action= ensembles=outer error=* model=m remedy=split version=1: 1.0
    last_check_timestamp_seconds model=m version=1: (a number)
    models: 1.0
    probe_rows_total model=m version=1: (a number)
    probe_seconds_total model=m version=1: (a number)
    quarantine_pending model=m: 0.0
    quarantine_reverts_total model=m: 0.0
    quarantined model=m: 0.0
    reference_divergence_limit_ratio model=m version=1: (a number)
    reference_divergence_ratio model=m version=1: (a number)
    reference_info model=m provider=CPUExecutionProvider version=1: 1.0
    safe_batch_size model=m version=1: 0.0
    served_batch_size model=m version=1: 8.0
    served_rows_total model=m version=1: (a number)
    triton_up: 1.0
    verdict model=m verdict=batch_divergent version=1: 0.0
    verdict model=m verdict=healthy version=1: 0.0
    verdict model=m verdict=inconclusive version=1: 0.0
    verdict model=m verdict=skipped version=1: 0.0
    verdict model=m verdict=suspect version=1: 0.0
    verdict model=m verdict=wrong version=1: 1.0

quarantine m --action fallback:
  exit_code: 0
  audit:
  - 'm: quarantine: fallback'
  - 'm: override m'
  - 'm: write /models/m/config.pbtxt'
  - 'm: load m'
  triton:
  - load m as onnxruntime_onnx at 8
  - load m from disk
  status:
    edited_files:
    - /models/m/config.pbtxt
    findings:
      m:
        detail: ''
    quarantines:
      m:
        action: fallback
        by_hand: true
        detail: ''
        engines_sha256:
        - hash1
        ensembles:
        - outer
        forced: false
        in_effect: true
        max_batch_size: null
        model: m
        original_max_batch_size: 8
        pending: false
        repository: /models
        reverts: 0
        since: (a date)
        triton: triton:8001
        (also): reason
  incident:
    changes: entries with diff what when why
    contained_at: (a time)
    next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    next_steps:
    - triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    - triton-validator status --patch --state-dir /state
    - triton-validator release --verified proof.json --triton triton:8001 --repository /models --state-dir /state m
    quarantine: fallback, in effect
    state: contained
  /verdicts:
    models:
      m:
        contained: true
    quarantines:
      m:
        action: fallback
        detail: ''
        ensembles:
        - outer
        in_effect: true
        model: m
        pending: false
        reverts: 0
  /readyz: 200
  /metrics:
    fault_info action= ensembles=outer error=* model=m remedy=split version=1: (gone)
    served_rows_total model=m version=1: (gone)
    contained model=m version=1: 1.0
    fault_info action=fallback ensembles=outer error=* model=m remedy=split version=1: 1.0
    quarantined model=m: 1.0
    served_batch_size model=m version=1: 0.0

release m:
  exit_code: 1

release m --force:
  exit_code: 0
  audit:
  - 'm: release by force'
  - 'm: override m'
  - 'm: write /models/m/config.pbtxt'
  - 'm: load m'
  triton:
  - load m as tensorrt_plan at 8
  - load m from disk
  status:
    edited_files: []
    findings:
      m:
        detail: (words)
    quarantines:
      m: (gone)
    released:
      m:
        action: fallback
        by_hand: true
        detail: ''
        engines_sha256:
        - hash1
        ensembles:
        - outer
        forced: true
        in_effect: false
        max_batch_size: null
        model: m
        original_max_batch_size: 8
        pending: false
        repository: /models
        reverts: 0
        since: (a date)
        triton: triton:8001
        (also): reason
  incident:
    exposed_again:
    - end: null
      start: (a time)
    exposed_again_at: (a time)
    next_step: triton-validator quarantine --action fallback --state-dir /state --triton triton:8001 --repository /models m
    next_steps:
    - triton-validator quarantine --action fallback --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    quarantine: released by force
    state: exposed
  /verdicts:
    models:
      m:
        contained: false
    quarantines:
      m:
        in_effect: false
  /metrics:
    fault_info action=fallback ensembles=outer error=* model=m remedy=split version=1: (gone)
    contained model=m version=1: 0.0
    fault_info action= ensembles=outer error=* model=m remedy=split version=1: 1.0
    quarantined model=m: 0.0
    served_batch_size model=m version=1: 8.0
    served_rows_total model=m version=1: (a number)

quarantine m --action unload:
  exit_code: 0
  audit:
  - 'm: quarantine: unload'
  - 'm: unload m'
  triton:
  - unload m
  /verdicts: (gone)
  /gate: (gone)
  /gate/strict: (gone)
  /readyz: (gone)
  /metrics: (gone)
  status:
    findings:
      m:
        detail: ''
    quarantines:
      m:
        action: unload
        by_hand: true
        detail: ''
        engines_sha256:
        - hash1
        ensembles:
        - outer
        forced: false
        in_effect: true
        max_batch_size: null
        model: m
        original_max_batch_size: 8
        pending: false
        repository: /models
        reverts: 0
        since: (a date)
        triton: triton:8001
        (also): reason
    released:
      m: (gone)
  incident:
    exposed_again:
    - end: (a time)
      start: (a time)
    exposed_again_at: null
    next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    next_steps:
    - triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
    - triton-validator release --verified proof.json --triton triton:8001 --repository /models --state-dir /state m
    quarantine: unload, in effect
    state: contained

serve starts with it unloaded:
  /verdicts:
    left_out: []
    models:
      m:
        against_baseline: null
        agreement: null
        agreement_on: null
        at_fault: []
        blames_export: false
        cap_impact: null
        capped_from: null
        checks: entries with error limit name result safe_batch_size why
        contained: true
        covered: entries with batch_sizes inputs shape
        engine_path: /models/m/1/model.plan
        engine_sha256: hash1
        errored: false
        failing_sample: null
        gross_errors: []
        is_pipeline: false
        max_batch_size: 8
        name: m
        needs_merge: false
        next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
        previous: null
        provisional: false
        reference:
          onnx_path: /models/m/1/model.onnx
          provider: CPUExecutionProvider
          source: /models/m/1/model.onnx
        safe_batch_size: null
        sizes_in_doubt: []
        stale: false
        unproven: false
        verdict: wrong
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    quarantines:
      m:
        action: unload
        detail: ''
        ensembles:
        - outer
        in_effect: true
        model: m
        pending: false
        reverts: 0
    schema: 1
    triton: triton:8001
    waiting: []
    (also): error versions
  /gate:
    decided: true
    models:
      m:
        against_baseline: null
        agreement: null
        agreement_on: null
        at_fault: []
        blames_export: false
        cap_impact: null
        capped_from: null
        checks: entries with error limit name result safe_batch_size why
        covered: entries with batch_sizes inputs shape
        engine_path: /models/m/1/model.plan
        engine_sha256: hash1
        errored: false
        failing_sample: null
        gross_errors: []
        is_pipeline: false
        max_batch_size: 8
        name: m
        needs_merge: false
        next_step: triton-validator repair /models/m/1/model.onnx --shape x:64 --max-batch-size 8 --name m --output repaired-m
        previous: null
        provisional: false
        reference:
          onnx_path: /models/m/1/model.onnx
          provider: CPUExecutionProvider
          source: /models/m/1/model.onnx
        safe_batch_size: null
        sizes_in_doubt: []
        unproven: false
        verdict: wrong
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    passed: false
    (also): reason
  /gate/strict: 412
  /readyz: 200
  /metrics:
    batch_divergence_limit_ratio model=m version=1: (a number)
    batch_divergence_ratio model=m version=1: (a number)
    build_info version=*: 1.0
    check_errors_total model=m version=1: 0.0
    check_interval_seconds model=m version=1: (a number)
    checks_total model=m version=1: (a number)
    contained model=m version=1: 1.0
    exposed_rows_total model=m version=1: 5.0
    fault_info action=unload ensembles=outer error=* model=m remedy=split version=1: 1.0
    last_check_timestamp_seconds model=m version=1: (a number)
    models: 1.0
    probe_rows_total model=m version=1: (a number)
    probe_seconds_total model=m version=1: (a number)
    quarantine_pending model=m: 0.0
    quarantine_reverts_total model=m: 0.0
    quarantined model=m: 1.0
    reference_divergence_limit_ratio model=m version=1: (a number)
    reference_divergence_ratio model=m version=1: (a number)
    reference_info model=m provider=CPUExecutionProvider version=1: 1.0
    safe_batch_size model=m version=1: 0.0
    served_batch_size model=m version=1: 0.0
    triton_up: 1.0
    verdict model=m verdict=batch_divergent version=1: 0.0
    verdict model=m verdict=healthy version=1: 0.0
    verdict model=m verdict=inconclusive version=1: 0.0
    verdict model=m verdict=skipped version=1: 0.0
    verdict model=m verdict=suspect version=1: 0.0
    verdict model=m verdict=wrong version=1: 1.0

release m --forget:
  exit_code: 0
  audit:
  - 'm: release'
  - 'm: load m'
  - 'm: forget its findings'
  triton:
  - load m from disk
  /verdicts: (gone)
  /gate: (gone)
  /gate/strict: (gone)
  /readyz: (gone)
  /metrics: (gone)
  status:
    findings:
      m: (gone)
    quarantines:
      m: (gone)
  incident:
    ended_at: (a time)
    exposed_again:
    - end: (a time)
      start: (a time)
    - end: (a time)
      start: (a time)
    next_step: null
    next_steps: []
    quarantine: null
    state: over
