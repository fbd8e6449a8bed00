#!/usr/bin/env bash
# Sets up .venv and runs the tests. Its arguments go to pytest; --long adds the long checks.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test,lint
. .venv/bin/activate
OMP_NUM_THREADS=1 pytest --quiet --numprocesses auto --dist worksteal --disable-warnings "$@"
