#!/usr/bin/env bash
# Profiles a case's kernels with Nsight Compute, saves the report, and prints their bandwidth, occupancy and top stall.
set -euo pipefail

if (($# < 3)); then
  echo "usage: scripts/profile.sh OP SIZE... [DTYPE]" >&2
  echo "for example: scripts/profile.sh ln_bwd 16384 4096, or scripts/profile.sh group_norm_last 1 128 1024 1024" >&2
  exit 2
fi
if ! command -v ncu >/dev/null; then
  echo "ncu is not on the PATH. Install Nsight Compute, which comes with the CUDA toolkit." >&2
  exit 1
fi

report=$PWD/$(IFS=-; echo "$*").ncu-rep
cd "$(dirname "$0")/.."
python -m scripts.profiled run "$@" # checks the arguments and the GPU, and compiles outside the profiler
ncu --clock-control none --set full --profile-from-start off --kernel-name regex:cutenorm \
  --force-overwrite --export "$report" python -m scripts.profiled run "$@"
ncu --import "$report" --page raw --csv --print-units base | python -m scripts.profiled summarise
echo "Saved $report"
