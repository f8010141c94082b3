# From the repository's root: ./dev image, or docker build -f deploy/Dockerfile .
# BASE is any Debian 12 image.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY bazel/build-packages.txt bazel/
# Java's installer needs the manual's folder, which slim images lack.
RUN mkdir -p /usr/share/man/man1 \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive xargs -a bazel/build-packages.txt \
       apt-get install -y -qq --no-install-recommends >/dev/null
COPY . .
RUN bazel --batch --output_user_root=/tmp/bazel build --noshow_progress \
       //server:ferryd //client/cli:ferry \
    && install -D --strip -t /out .dev/bazel-bin/server/ferryd .dev/bazel-bin/client/cli/ferry \
    && rm -rf /tmp/bazel

FROM ${BASE}
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
       libgloo0 libgrpc++1.51 libhwy1 libspdlog1.10 libssl3 libxxhash0 >/dev/null \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin ferry \
    && install -d -o ferry -g ferry -m 0700 /run/ferry
COPY --from=build /out/ /usr/local/bin/

USER 10001:10001
ENV FERRY_SOCKET=/run/ferry/ferryd.sock
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
    CMD ferry --address "unix:$FERRY_SOCKET" status >/dev/null || exit 1
CMD ["ferryd"]
