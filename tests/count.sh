#!/usr/bin/env bash
# count.sh FOLDER STATUS
#
# Prints "N passed, N failed, N skipped" from each test.log of GoogleTest or pytest under FOLDER. It
# fails if a test has, or if STATUS, which is Bazel's, is not 0.
set -euo pipefail

count() { find -L "$folder" -name test.log -exec cat {} + 2>/dev/null | grep -acE "$1" || true; }

folder=$1 status=$2
started=$(count '^\[ RUN      \]|^(PASSED|FAILED|ERROR|SKIPPED) tests/')
passed=$(count '^\[       OK \]|^PASSED tests/')
skipped=$(count '^\[  SKIPPED \] .* ms\)$|^SKIPPED tests/')
failed=$((started - passed - skipped))
# A build error starts no test.
((status == 0 || failed > 0)) || failed=1
echo "$passed passed, $failed failed, $skipped skipped"
((failed == 0))
