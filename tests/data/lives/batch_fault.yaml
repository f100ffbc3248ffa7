a dry run finds it:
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
        next_step: null
        pending: cap
        previous: null
        provisional: false
        reference: null
        repository: /models
        safe_batch_size: 2
        since: (a date)
        sizes_in_doubt: []
        triton: triton:8001
        unproven: false
        verdict: batch_divergent
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    quarantines: {}
    released: {}
    schema: 1
  incident:
    agreement: null
    changes: []
    client_rows: 15
    contained_at: null
    detected_at: (a time)
    ended_at: null
    engine_sha256: hash1
    exposed_again: []
    exposed_again_at: null
    exposed_rows: 12
    first_seen_at: (a time)
    last_healthy_at: null
    loaded_at: null
    model: m
    next_step: triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    next_steps:
    - triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator quarantine --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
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
      next_step: null
      previous: null
      provisional: false
      reference: null
      safe_batch_size: 2
      sizes_in_doubt: []
      unproven: false
      verdict: batch_divergent
      version: '1'
      (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    rows_by_batch_size:
      '1': 1
      '2': 2
      '4': 4
      '8': 8
    rows_per_request: 3.75
    safe_batch_size: 2
    schema: 1
    state: exposed
    triton: triton:8001
    verdict: batch_divergent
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
        next_step: null
        previous: null
        provisional: false
        reference: null
        safe_batch_size: 2
        sizes_in_doubt: []
        stale: false
        unproven: false
        verdict: batch_divergent
        version: '1'
        (also): baseline_divergence batch_divergence batch_limit busy_seconds details finished_at gaps reason reference_divergence reference_limit rows_sent seed sizes_confirmed sizes_wrong started_at summary unchecked
    quarantines:
      m:
        action: cap
        detail: (words)
        ensembles: []
        in_effect: false
        model: m
        pending: true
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
        next_step: null
        previous: null
        provisional: false
        reference: null
        safe_batch_size: 2
        sizes_in_doubt: []
        unproven: false
        verdict: batch_divergent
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
    exposed_rows_total model=m version=1: 12.0
    fault_info action= ensembles=outer error=* model=m remedy=cap version=1: 1.0
    last_check_timestamp_seconds model=m version=1: (a number)
    models: 1.0
    probe_rows_total model=m version=1: (a number)
    probe_seconds_total model=m version=1: (a number)
    quarantine_pending model=m: 1.0
    quarantine_reverts_total model=m: 0.0
    quarantined model=m: 0.0
    reference_info model=m provider=none version=1: 1.0
    safe_batch_size model=m version=1: 2.0
    served_batch_size model=m version=1: 8.0
    served_rows_total model=m version=1: (a number)
    triton_up: 1.0
    verdict model=m verdict=batch_divergent version=1: 1.0
    verdict model=m verdict=healthy version=1: 0.0
    verdict model=m verdict=inconclusive version=1: 0.0
    verdict model=m verdict=skipped version=1: 0.0
    verdict model=m verdict=suspect version=1: 0.0
    verdict model=m verdict=wrong version=1: 0.0

serve caps it:
  audit:
  - 'm: quarantine: cap at 2'
  - 'm: override outer'
  - 'm: override m'
  - 'm: write /models/outer/config.pbtxt'
  - 'm: write /models/m/config.pbtxt'
  - 'm: load m'
  - 'm: load outer'
  triton:
  - load outer as ensemble at 2
  - load m as tensorrt_plan at 2
  - load m from disk
  - load outer from disk
  status:
    edited_files:
    - /models/m/config.pbtxt
    - /models/outer/config.pbtxt
    findings:
      m:
        detail: ''
        pending: null
    quarantines:
      m:
        action: cap
        by_hand: false
        detail: ''
        engines_sha256:
        - hash1
        ensembles:
        - outer
        forced: false
        in_effect: true
        max_batch_size: 2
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
    next_steps:
    - triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator status --patch --state-dir /state
    - triton-validator release --verified proof.json --triton triton:8001 --repository /models --state-dir /state m
    quarantine: cap at 2, in effect
    state: contained
  /verdicts:
    models:
      m:
        capped_from: 8
        contained: true
    quarantines:
      m:
        detail: ''
        ensembles:
        - outer
        in_effect: true
        pending: false
  /gate:
    models:
      m:
        capped_from: 8
  /readyz: 200
  /metrics:
    fault_info action= ensembles=outer error=* model=m remedy=cap version=1: (gone)
    contained model=m version=1: 1.0
    fault_info action=cap ensembles=outer error=* model=m remedy=split version=1: 1.0
    quarantine_pending model=m: 0.0
    quarantined model=m: 1.0
    served_batch_size model=m version=1: 2.0

a deploy tool reverts its file:
  audit:
  - 'm: notice a revert'
  - 'm: write /models/m/config.pbtxt'
  status:
    quarantines:
      m:
        reverts: 1
  /verdicts:
    quarantines:
      m:
        reverts: 1
  /metrics:
    quarantine_reverts_total model=m: 1.0

both files were reverted and loaded while serve was down:
  audit:
  - 'm: notice a revert'
  - 'm: override outer'
  - 'm: override m'
  - 'm: write /models/outer/config.pbtxt'
  - 'm: write /models/m/config.pbtxt'
  - 'm: load m'
  - 'm: load outer'
  triton:
  - load outer as ensemble at 2
  - load m as tensorrt_plan at 2
  - load m from disk
  - load outer from disk
  status:
    quarantines:
      m:
        reverts: 2
  incident:
    exposed_again:
    - end: (a time)
      start: (a time)
  /verdicts:
    quarantines:
      m:
        reverts: 2
  /metrics:
    quarantine_reverts_total model=m: 2.0

a fixed plan arrives:
  /gate:
    decided: false

its config follows:
  status:
    quarantines:
      m:
        detail: (words)
  /verdicts:
    quarantines:
      m:
        detail: (words)

it is loaded:
  audit:
  - 'm: release'
  - 'm: override outer'
  - 'm: write /models/outer/config.pbtxt'
  - 'm: load outer'
  triton:
  - load outer as ensemble at 8
  - load outer from disk
  status:
    edited_files: []
    findings:
      m: (gone)
    quarantines:
      m: (gone)
  incident:
    ended_at: (a time)
    next_step: null
    next_steps: []
    quarantine: null
    state: over
  /verdicts:
    models:
      m:
        capped_from: null
        contained: false
        engine_sha256: hash2
        previous:
          answers: changed
          compared_at: (a time)
          version: '1'
          (also): divergence
        safe_batch_size: 8
        verdict: healthy
    quarantines:
      m: (gone)
  /gate:
    decided: true
    models:
      m:
        capped_from: null
        engine_sha256: hash2
        previous:
          answers: changed
          compared_at: (a time)
          version: '1'
          (also): divergence
        safe_batch_size: 8
        verdict: healthy
    passed: true
  /gate/strict: 200
  /metrics:
    exposed_rows_total model=m version=1: (gone)
    fault_info action=cap ensembles=outer error=* model=m remedy=split version=1: (gone)
    answers_changed_timestamp_seconds model=m version=1: (a number)
    baseline_divergence_ratio model=m version=1: (a number)
    contained model=m version=1: 0.0
    quarantine_reverts_total model=m: 0.0
    quarantined model=m: 0.0
    safe_batch_size model=m version=1: 8.0
    served_batch_size model=m version=1: 8.0
    verdict model=m verdict=batch_divergent version=1: 0.0
    verdict model=m verdict=healthy version=1: 1.0

serve stops:
  /verdicts: (gone)
  /gate: (gone)
  /gate/strict: (gone)
  /readyz: (gone)
  /metrics: (gone)
