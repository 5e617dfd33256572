name: GPU

on:
  workflow_call:
    inputs:
      runner:
        description: The label of a Linux runner with an NVIDIA GPU
        required: true
        type: string

permissions:
  contents: read

env:
  PYTHON_VERSION: "3.12"

jobs:
  gate:
    # Every other job needs this one, so a fork's code never reaches the runner.
    if: >-
      !github.event.pull_request ||
      github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 5
    outputs:
      eligible: ${{ steps.gate.outputs.eligible }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: gate
        run: scripts/gpu-gate >> "$GITHUB_OUTPUT"
      - if: steps.gate.outputs.eligible != 'true'
        env:
          REASON: ${{ steps.gate.outputs.reason }}
        run: echo "::notice title=GPU tests and benchmarks skipped::$REASON"

  test:
    name: torch ${{ matrix.torch }}, ${{ matrix.extra }}
    needs: gate
    if: needs.gate.outputs.eligible == 'true'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        include:
          - { torch: cpu, extra: cuda13 }
          - { torch: cu128, extra: cuda12 }
    env:
      UV_TORCH_BACKEND: ${{ matrix.torch }}
      CUDA_EXTRA: ${{ matrix.extra }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make test-python PYTEST_ARGS='--numprocesses=4 --require-gpu'
      - if: matrix.torch == 'cpu'
        run: scripts/sanitize-gpu

  benchmark:
    needs: test
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - shell: bash
        run: |
          make --silent benchmark BENCHMARK_ARGS='--json build/benchmarks.json' |
            tee --append "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: benchmarks-${{ inputs.runner }}
          path: build/benchmarks.json
