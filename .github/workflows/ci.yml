name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  # With no GPU: the CPU tests, every architecture compiled, lint, and the perf gate's table of what the kernels use.
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
