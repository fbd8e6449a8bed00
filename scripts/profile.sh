#!/usr/bin/env bash
# Profiles one cutenorm kernel with Nsight Compute, saves the report, and prints its bandwidth, occupancy and top stall.
set -euo pipefail

if (($# < 3 || $# > 4)); then
  echo "usage: scripts/profile.sh OP ROWS WIDTH [DTYPE]    for example: scripts/profile.sh ln_bwd 16384 4096" >&2
  exit 2
fi
if ! command -v ncu >/dev/null; then
  echo "ncu is not on the PATH. Install Nsight Compute, which comes with the CUDA toolkit." >&2
  exit 1
fi

report=$PWD/$(IFS=-; echo "$*").ncu-rep
kernel=$([[ $1 == *_bwd ]] && echo backward || echo '(forward|transpose)')
cd "$(dirname "$0")/.."
python -m scripts.profiled run "$@" # checks the arguments and the GPU, and compiles outside the profiler
ncu --clock-control none --set full --kernel-name "regex:cutenorm_$kernel" --launch-count 1 \
  --force-overwrite --export "$report" python -m scripts.profiled run "$@"
ncu --import "$report" --page raw --csv --print-units base | python -m scripts.profiled summarise
echo "Saved $report"
