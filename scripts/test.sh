#!/usr/bin/env bash
# Sets up .venv and runs the tests. Its arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test,lint
. .venv/bin/activate
OMP_NUM_THREADS=1 pytest --quiet --numprocesses auto "$@"
