# For the repository that holds your models: copy it to .github/workflows/. A wrong engine fails the pull request, and
# so does one with no reference.
#
# The runner needs Docker, the NVIDIA Container Toolkit, and the GPU type that serves the engines in production.
# Set the repository variable TRITON_VALIDATOR_SOURCE to what pip should install: git+URL@COMMIT of triton-validator.
#
# WARNING: loading a model runs its code (model.py, plugins, the plan itself) on your runner. The first step refuses
# forks, but a fork can edit this file. So use a private repository, and under Settings > Actions turn workflows from
# forks off, or require approval for every one.
name: engines

on:
  pull_request:
    paths: ["model_repository/**"]

permissions:
  contents: read

env:
  # For 24.10, change both.
  TRITON_IMAGE: nvcr.io/nvidia/tritonserver:26.07-py3
  EXTRA: triton-26-07

jobs:
  canary:
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      # A step and not a condition on the job, since a skipped job counts as a passed check.
      - name: Refuse models from a fork
        if: github.event.pull_request.head.repo.full_name != github.repository
        run: |
          echo "::error::A fork's models would run their code on this runner. Review them, and push them to a branch here."
          exit 1
      - uses: actions/checkout@v4
        with:
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The runner's own Python outlives the job, and pip may keep what it finds there under the same version.
      - name: Install triton-validator
        env:
          SOURCE: ${{ vars.TRITON_VALIDATOR_SOURCE }}
        run: |
          : "${SOURCE:?set the repository variable TRITON_VALIDATOR_SOURCE}"
          python -m venv --clear "$RUNNER_TEMP/validator"
          "$RUNNER_TEMP/validator/bin/pip" install "triton-validator[$EXTRA] @ $SOURCE"
          echo "$RUNNER_TEMP/validator/bin" >> "$GITHUB_PATH"
      - name: Check every engine at its full batch size
        run: |
          reports=$RUNNER_TEMP/reports
          triton-validator canary model_repository --image "$TRITON_IMAGE" --require-reference \
            --json "$reports/canary.json" --junit "$reports/canary.xml" --html "$reports/canary.html" \
            --evidence "$reports/evidence"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: canary
          path: ${{ runner.temp }}/reports
