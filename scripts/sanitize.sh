#!/usr/bin/env bash
# Runs every kernel path under compute-sanitizer's four tools, side by side, and fails if any of them reports.
set -euo pipefail

if ! command -v compute-sanitizer >/dev/null; then
  echo "compute-sanitizer is not on the PATH. It comes with the CUDA toolkit." >&2
  exit 1
fi
cd "$(dirname "$0")/.."
logs=$(mktemp -d)
python -m scripts.kernel_paths --compile
# Each tensor gets an allocation of its own, so that a stray access cannot land in a neighbour.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
declare -A running
for tool in memcheck racecheck initcheck synccheck; do
  # initcheck has to see torch's kernels write the inputs.
  only=$([[ $tool == initcheck ]] || echo "--kernel-name kns=cutenorm")
  # cuda-python probes the driver for functions that it lacks, which memcheck would count as failed calls.
  # shellcheck disable=SC2086
  compute-sanitizer --tool $tool $only --report-api-errors no --error-exitcode 1 python -m scripts.kernel_paths >"$logs/$tool" 2>&1 &
  running[$tool]=$!
done
status=0
for tool in "${!running[@]}"; do
  wait "${running[$tool]}" || { status=1; head -60 "$logs/$tool"; }
  echo "$tool: $(tail -2 "$logs/$tool" | tr '\n' ' ')"
done
exit $status
