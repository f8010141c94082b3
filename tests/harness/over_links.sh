#!/usr/bin/env bash
# Runs a test program whose daemons use other links than plain Gloo: "ucx", or "encrypted".
set -euo pipefail

if [[ $1 == ucx ]]; then
  export TEST_LINK_VARIABLES=FERRY_TRANSPORT=ucx
else
  # Loopback is encrypted only with certificates of one's own.
  openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test \
    -addext subjectAltName=IP:127.0.0.1 -keyout "$TEST_TMPDIR/key" -out "$TEST_TMPDIR/cert" 2>/dev/null
  export FERRY_TLS_CA=$TEST_TMPDIR/cert FERRY_TLS_CERT=$TEST_TMPDIR/cert FERRY_TLS_KEY=$TEST_TMPDIR/key
  export TEST_LINK_VARIABLES="FERRY_TLS_CA=$FERRY_TLS_CA FERRY_TLS_CERT=$FERRY_TLS_CERT FERRY_TLS_KEY=$FERRY_TLS_KEY"
fi
exec "${@:2}"
