#!/usr/bin/env bash
# Makes .venv and installs cutenorm in it, with any extras that are named: scripts/setup.sh test,lint
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet "${TORCH:-torch==2.13.0}" # set TORCH for another version
.venv/bin/pip install --quiet --editable ".${1:+[$1]}"
