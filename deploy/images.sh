# shellcheck shell=bash disable=SC2154
# The commands of ./dev that build container images. It sources this file.

# Needs no container runtime and no registry, but does need root.
run_buildah() { as_root buildah --root "$cache/containers" --storage-driver vfs "$@"; }

# build_images BUILD_COMMAND...
build_images() {
  local target name
  for target in daemon nccl trainer; do
    name=tensorferry-$target
    "$@" --target "$target" --tag "${name%-daemon}" --file "$root/deploy/Dockerfile" "$root"
  done
}

build_with_buildah() {
  install_packages buildah debootstrap
  local base=${FERRY_BASE_IMAGE:-localhost/tensorferry-base} container folder
  if [[ -z ${FERRY_BASE_IMAGE:-} ]] && ! run_buildah images "$base" >/dev/null 2>&1; then
    echo "dev: making a Debian 12 base image" >&2
    container=$(run_buildah from scratch)
    folder=$(run_buildah mount "$container")
    as_root debootstrap --variant=minbase bookworm "$folder" >/dev/null
    as_root chroot "$folder" apt-get clean
    run_buildah commit --quiet --rm "$container" "$base"
  fi
  # A volume, since Buildah 1.28 can empty the image while it cleans up after RUN --mount.
  local kept=$cache/containers/build-cache
  as_root mkdir -p "$kept"
  [[ -z ${PIP_CERT:-} ]] || as_root cp "$PIP_CERT" "$kept/ca.pem"
  # The OCI format has no health checks.
  build_images run_buildah build --layers --isolation chroot --format docker \
    --volume "$kept:/root/.cache/tensorferry" --build-arg "BASE=$base"
  # An interrupted build leaves a working container, whose image could then never be pruned.
  run_buildah rm --all >/dev/null
  run_buildah rmi --prune >/dev/null
}

demo_with_buildah() {
  local container status=0
  container=$(run_buildah from localhost/tensorferry)
  run_buildah run --isolation chroot "$container" ferry demo || status=$?
  run_buildah rm "$container" >/dev/null
  return "$status"
}

image() {
  [[ ${1:---demo} == --demo ]] || fail "image takes only --demo, and not $1"
  if docker info >/dev/null 2>&1; then
    build_images docker build ${FERRY_BASE_IMAGE:+--build-arg "BASE=$FERRY_BASE_IMAGE"}
    [[ -z ${1:-} ]] || docker run --rm tensorferry ferry demo
  else
    build_with_buildah
    [[ -z ${1:-} ]] || demo_with_buildah
  fi
}

# test_deployment PYTEST_ARGUMENT...
test_deployment() {
  local tools venv
  tools=$(conda_environment deploy-tools kubernetes-client=1.34 kubernetes-server=1.34 etcd docker-compose)
  install_packages bubblewrap systemd
  fetch_etcd
  venv=$(environment test)
  build_with_buildah
  as_root env PATH="$tools/bin:$PATH" PYTHONPATH="$root/tests/chaos" PYTHONDONTWRITEBYTECODE=1 \
    FERRY_TEST_IMAGES="$cache/containers" FERRY_TEST_ETCD="$FERRY_TEST_ETCD" \
    "$venv/bin/python" -m pytest -p no:cacheprovider --timeout=300 -v "$root/tests/deploy" "$@"
}
