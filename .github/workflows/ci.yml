name: CI

on:
  push:
    branches: [main]
    tags: ["*"]
  pull_request:

jobs:
  # With no GPU: the CPU tests, the kernels in the interpreter, lint and the perf gate. A tag adds the long checks.
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run ${{ startsWith(github.ref, 'refs/tags/') && '--long' || '' }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # CI has no GPU, so a release needs the record of a GPU run on exactly this source.
      - if: startsWith(github.ref, 'refs/tags/')
        run: .venv/bin/python -m scripts.gpu_record status --require-fresh
