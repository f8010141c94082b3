# shellcheck shell=bash disable=SC2154
# The commands of ./dev that build with sanitizers. It sources this file.

# run_instrumented COMMAND ARGUMENT...: Bazel with Clang, in an output folder of its own.
run_instrumented() (
  install_packages clang-19 libclang-rt-19-dev llvm-19
  # shellcheck disable=SC2034
  bazel_startup=(--output_base="$cache/instrumented-$(sha256sum <<<"$root" | cut -c1-12)" --max_idle_secs=600)
  require_cuda
  run_bazel "$1" --repo_env=CC=/usr/bin/clang-19 --noenable_platform_specific_config "${@:2}"
)

sanitize() {
  local status=0 reports=$root/.dev/sanitizer-reports reporting options
  rm -rf "$reports"
  mkdir -p "$reports"
  # Reports go to files, or those of a daemon that a test has killed or ignored would be missed.
  reporting=log_path=$reports/report:print_stacktrace=1:external_symbolizer_path=/usr/bin/llvm-symbolizer-19
  options=(--test_env={A,UB}SAN_OPTIONS="$reporting"
    --test_env=TSAN_OPTIONS="$reporting:suppressions=$root/tests/tsan_suppressions.txt"
    --test_env=UCX_MEM_EVENTS=no # UCX would patch the sanitizers' own mmap, and crash in it.
    --test_env=FERRY_TEST_SANITIZED=1 --keep_going --nocache_test_results)

  run_instrumented test --config=asan "${options[@]}" --build_tests_only --test_tag_filters=-python \
    //... || status=1
  # An uninstrumented Python cannot load an instrumented module, so only its daemons are.
  install -D "$root/.dev/instrumented-bin/server/ferryd" "$root/.dev/sanitized/ferryd"
  prepare_build
  prepare_tests
  run_bazel test "${options[@]}" --test_env=FERRY_TEST_DAEMON="$root/.dev/sanitized/ferryd" \
    //tests/python:{failover,operating,ops,reliability,versions,weights}_test || status=1
  # Debian's gRPC and Gloo are not instrumented, so TSan would miss their locks.
  run_instrumented test --config=tsan "${options[@]}" --build_tests_only --test_tag_filters=tsan \
    --test_arg=--gtest_filter=-*Gloo*:LinksTest.* //server/... || status=1

  if compgen -G "$reports/*" >/dev/null; then
    cat "$reports"/*
    fail "the sanitizers have reported; see $reports"
  fi
  ((status == 0)) && echo "clean under ASan, UBSan and TSan"
}

# fuzz [SECONDS [TARGET...]]
fuzz() {
  local seconds=${1:-300} folder=$root/.dev/fuzz targets
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "fuzz takes a number of seconds first, and not $seconds"
  run_instrumented build --config=asan //tests/fuzz:fuzzer >&2
  install -D -t "$folder" "$root/.dev/instrumented-bin/tests/fuzz/fuzzer"
  targets=("${@:2}")
  ((${#targets[@]} > 0)) || mapfile -t targets < <("$folder/fuzzer")
  cd "$folder" || return
  # shellcheck disable=SC2016
  printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -n 1 bash -c '
    mkdir -p "corpus/$1"
    FERRY_FUZZ_TARGET=$1 ASAN_SYMBOLIZER_PATH=/usr/bin/llvm-symbolizer-19 ./fuzzer -timeout=30 \
      -max_len=4096 -close_fd_mask=2 -max_total_time="$0" -artifact_prefix="$1-" "corpus/$1" 2>"$1.log" &&
      echo "$1: $(tail -n 1 "$1.log")" ||
      { echo "$1: FAILED; see .dev/fuzz/$1.log, and keep its input in tests/fuzz/found"; exit 1; }' "$seconds"
}
