nothing is known:
  status:
    edited_files: []
    findings: {}
    quarantines: {}
    released: {}
    schema: 1
  incident: exit 1

check:
  exit_code: 1
  incident:
    agreement: null
    changes: []
    client_rows: 10
    contained_at: null
    detected_at: (a time)
    ended_at: null
    engine_sha256: hash1
    exposed_again: []
    exposed_again_at: null
    exposed_rows: 8
    first_seen_at: (a time)
    last_healthy_at: null
    loaded_at: null
    model: m
    next_step: triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    next_steps:
    - triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator quarantine --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    partial: false
    quarantine: null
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
      '2': 2
      '8': 8
    rows_per_request: 5.0
    safe_batch_size: 2
    schema: 1
    state: exposed
    triton: triton:8001
    verdict: batch_divergent
    version: '1'
    (also): cost counted_at exact reason uncertain_rows unknown

quarantine m --max-batch-size 16:
  exit_code: 1

quarantine m --max-batch-size 2:
  exit_code: 0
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
    quarantines:
      m:
        action: cap
        by_hand: true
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

quarantine m --dry-run:
  exit_code: 0

quarantine m --max-batch-size 2 --action split:
  exit_code: 0
  audit:
  - 'm: quarantine: split at 2'
  - 'm: copy the engine to /models/m__capped_hash2'
  - 'm: load m__capped_hash2'
  - 'm: override m'
  - 'm: override outer'
  - 'm: write /models/m/config.pbtxt'
  - 'm: write /models/outer/config.pbtxt'
  - 'm: load m'
  - 'm: load outer'
  triton:
  - load m__capped_hash2 as ensemble at 1, with files
  - load m__capped_hash2 from disk
  - load m as python at 8
  - load outer as ensemble at 8
  - load m from disk
  - load outer from disk
  status:
    edited_files:
    - /models/m/config.pbtxt
    quarantines:
      m:
        action: split
  incident:
    next_step: triton-validator release --verified proof.json --triton triton:8001 --repository /models --state-dir /state m
    next_steps:
    - triton-validator release --verified proof.json --triton triton:8001 --repository /models --state-dir /state m
    quarantine: split at 2, in effect

release m:
  exit_code: 1

release m --force:
  exit_code: 0
  audit:
  - 'm: release by force'
  - 'm: override m'
  - 'm: write /models/m/config.pbtxt'
  - 'm: remove m__capped_hash2'
  - 'm: load m'
  triton:
  - load m as tensorrt_plan at 8
  - load m__capped_hash2 as ensemble at 1, with files
  - unload m__capped_hash2
  - load m from disk
  status:
    edited_files: []
    quarantines:
      m: (gone)
    released:
      m:
        action: split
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
    next_step: triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    next_steps:
    - triton-validator quarantine --action split --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    - triton-validator quarantine --max-batch-size 2 --state-dir /state --triton triton:8001 --repository /models m
    quarantine: released by force
    state: exposed
