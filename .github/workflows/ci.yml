name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  host:
    name: Python ${{ matrix.python }}, Triton ${{ matrix.triton }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        triton: ["3.5.1", "3.6.0", "3.9.0"]
    env:
      PYTHON_VERSION: ${{ matrix.python }}
      TRITON: ${{ matrix.triton }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: make --jobs=4 --output-sync lint test-cpp
      - run: make test-python
      - if: matrix.triton == '3.5.1'
        run: make test-python TRANSFORMERS=5.27.1 PYTEST_ARGS="--numprocesses=2 test/integrations test/libraries/test_training_libraries.py"
      - if: matrix.triton == '3.5.1'
        run: make check-packages
      - if: matrix.triton == '3.5.1'
        uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.python }}
          path: dist

  bazel:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: make bazel

  gpu:
    # GPU_RUNNERS is a JSON list of runner labels. Without it, the job would wait for ever.
    if: vars.GPU_RUNNERS != ''
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.GPU_RUNNERS) }}
    uses: ./.github/workflows/gpu.yml
    with:
      runner: ${{ matrix.runner }}
