#!/usr/bin/env bash
# Makes .venv and installs cutenorm in it, with any extras that are named: scripts/setup.sh test,lint
set -euo pipefail
cd "$(dirname "$0")/.."
torch=${TORCH:-torch==2.13.0} # set TORCH for another version
echo "1/3 Making .venv"
python3 -m venv .venv
# pip's own lines show the progress. Those about what is installed already would bury them.
install() { .venv/bin/pip install --disable-pip-version-check "$@" | sed -u '/^Requirement already satisfied/d'; }
echo "2/3 Installing $torch; with CUDA, that downloads about 3 GB"
install "$torch"
echo "3/3 Installing cutenorm and the CuTe DSL"
install --editable ".${1:+[$1]}"
