#!/usr/bin/env bash
# Installs a wheel, and then the committed tree from its git URL, and runs the main job from each, away from the checkout.
# The dependencies come from the active environment.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python -m pip wheel --quiet --no-deps --wheel-dir wheels "$root"
for source in wheels/*.whl "git+file://$root"; do
  rm -rf site
  python -m pip install --quiet --no-deps --target site "$source"
  PYTHONPATH=$work/site python -c "import cutenorm; assert cutenorm.__file__.startswith('$work'), cutenorm.__file__"
  test -f site/cutenorm/py.typed
  PYTHONPATH=$work/site python -m cutenorm | sed -n 1,3p
done
