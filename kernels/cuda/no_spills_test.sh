#!/usr/bin/env bash
# Reads what ptxas has said of each kernel: every one is built for every architecture, and keeps all
# its variables in registers.
set -euo pipefail

clean='0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads'
status=0
for report in "$@"; do
  echo "[ RUN      ] $report"
  kernels=$(grep -oP "Compiling entry function '\K[^']+" "$report" | sort -u | wc -l)
  for architecture in sm_80 sm_89 sm_90 sm_100; do
    passed=$(grep -A2 "Compiling entry function .* for '$architecture'" "$report" | grep -c " $clean" || true)
    ((kernels > 0 && passed == kernels)) && continue
    echo "$passed of $kernels kernels are free of spills on $architecture"
    grep -B2 'bytes stack frame' "$report" | grep -B2 -P "^ +(?!$clean)\d" || true
    status=1
    continue 2
  done
  echo "[       OK ] $report: $kernels kernels"
done
exit "$status"
