#!/usr/bin/env bash
# Runs pytest on the given files, against the package that Bazel has built.
set -euo pipefail

export PYTHONPATH=$PWD/client/python:$PWD/tests/python/support:$PWD/tests/chaos
export PYTHONDONTWRITEBYTECODE=1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
if [[ ! -e $(dirname "${FERRY_TEST_PYTHON:-}")/../complete ]]; then
  echo "the tests' Python environment is not installed; run ./dev setup" >&2
  exit 1
fi
# -r prints the line for each test that ./dev counts.
exec "$FERRY_TEST_PYTHON" -m pytest -p no:cacheprovider \
  --rootdir=. --timeout=240 -q -rfEps --no-fold-skipped \
  --durations=5 ${TESTBRIDGE_TEST_ONLY:+-k "$TESTBRIDGE_TEST_ONLY"} "$@"
