# shellcheck shell=bash disable=SC2154
# The commands of ./dev that run vLLM's own wheel on a CPU. It sources this file.

vllm_newest=0.36.0
vllm_oldest=0.22.0  # Earlier releases refuse any weight transfer backend but their own.

# install_vllm VENV RELEASE: the wheel, and those of its dependencies that need no GPU.
install_vllm() {
  local pip=("$1/bin/pip" install --quiet --no-cache-dir)
  local gpu_only='^(apache-tvm|fastsafetensors|flashinfer|humming|instanttensor|nvidia-|nvtx|pynvvideo|quack|ray|tilelang|tokenspeed|torchcodec)'
  "${pip[@]}" --no-deps "vllm==$2"
  sed -n '/extra ==/!s/^Requires-Dist: //p' "$1"/lib/python3*/site-packages/vllm-*.dist-info/METADATA |
    grep -viE "$gpu_only" >"$1/vllm-requirements.txt"
  local lists=(-r "$1/vllm-requirements.txt" -r "$root/tests/engines/requirements.txt")
  [[ $2 != "$vllm_newest" ]] || lists+=(-r "$root/tests/engines/trainer-requirements.txt")
  "${pip[@]}" --no-warn-conflicts "${lists[@]}"
  # verl pins another transformers, which its checkpoint engines do not use.
  [[ $2 != "$vllm_newest" ]] || "${pip[@]}" --no-deps verl==0.9.1
}

# build_vllm_kernels VENV RELEASE: leaves VENV/kernels.so.
build_vllm_kernels() {
  local work=$1/kernels torch
  torch=$(echo "$1"/lib/python3*/site-packages/torch)
  /usr/bin/python3 -m venv --clear "$work"
  # pip cannot only download a source release. Without the build's tools it fails once it has
  # unpacked one, which is all that is needed.
  TMPDIR=$work "$work/bin/pip" download --no-deps --no-binary vllm --no-build-isolation --no-clean \
    --no-cache-dir "vllm==$2" >"$work/pip.log" 2>&1 || true
  mv "$work"/pip-download-*/vllm*/csrc "$work" || fail "cannot get vLLM's source; see $work/pip.log"
  (
    cd "$work/csrc/cpu" || exit
    # The first condition that AVX2 meets with a line's continuation is oneDNN's.
    sed -i -E '0,/^(#if defined\(__AVX512F__\) \|\|) defined\(__AVX2__\) \|\| +\\$/s//\1 \\/' torch_bindings.cpp
    sed -i -E 's/^(HEAD_DIMS_32 =).*/\1 [32, 64, 128]/; s/^(HEAD_DIMS_16 =).*/\1 []/' generate_cpu_attn_dispatch.py
    /usr/bin/python3 generate_cpu_attn_dispatch.py
  )
  make -s -j "$(nproc)" -C "$work" -f "$root/tests/engines/cpu_platform/kernels.mk" TORCH="$torch"
  mv "$work/kernels.so" "$1"
  rm -rf "$work"
}

# Prints the folder of an environment with vLLM's release `$1`. All clones share it.
vllm_environment() {
  install_packages python3-dev python3-venv g++ make
  local venv
  venv=$cache/vllm-$1-$(cat "$root"/tests/engines/*requirements.txt | sha256sum | cut -c1-12)
  mkdir -p "$cache"
  (
    set -e
    flock 9
    if [[ ! -e $venv/installed ]]; then
      echo "dev: installing vLLM $1, which takes about 7 GB" >&2
      /usr/bin/python3 -m venv --clear "$venv"
      install_vllm "$venv" "$1"
      touch "$venv/installed"
    fi
    if [[ ! -e $venv/kernels.so ]]; then
      echo "dev: building vLLM's kernels for the CPU" >&2
      build_vllm_kernels "$venv" "$1"
    fi
  ) 9>"$venv.lock" >&2
  echo "$venv"
}

# vllm_venv RELEASE FOLDER: an environment of this clone's that borrows the shared one's packages.
vllm_venv() {
  local shared packages program
  shared=$(vllm_environment "$1")
  [[ -e $2/bin/pip ]] || /usr/bin/python3 -m venv "$2"
  packages=$(echo "$2"/lib/python3*/site-packages)
  echo "$shared/${packages#"$2"/}" >"$packages/shared.pth"
  ln -sf "$shared/kernels.so" "$2"
  for program in vllm torchrun; do
    sed "1s|.*|#!$2/bin/python|" "$shared/bin/$program" >"$2/bin/$program"
    chmod +x "$2/bin/$program"
  done
  "$2/bin/pip" install --quiet --no-deps --force-reinstall "$root"/.dev/wheel/*.whl \
    "$root/tests/engines/cpu_platform"
}

engines_venv() {
  build_wheel
  vllm_venv "$vllm_newest" "$root/.dev/engines"
}

test_engines() {
  engines_venv
  vllm_venv "$vllm_oldest" "$root/.dev/engines-oldest"
  cd "$root" || exit
  PYTHONPATH=$root/tests/python/support .dev/engines/bin/python -m pytest -p no:cacheprovider -ra \
    "${@:-tests/engines}"
}

bench_engines() {
  engines_venv
  PYTHONPATH=$root/tests/engines exec "$root/.dev/engines/bin/python" "$root/tests/bench/engines_bench.py"
}
