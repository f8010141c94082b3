# From the repository's root: ./dev image, or docker build -f deploy/Dockerfile .
# The targets are daemon, which is the default, nccl and trainer. BASE is any Debian 12 image.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
# Java's installer needs the manual's folder, which slim images lack.
RUN mkdir -p /usr/share/man/man1
COPY . .
RUN deploy/build_in_image.sh /out

FROM ${BASE} AS trainer
COPY --from=build /out/wheels /wheels
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
       python3-numpy python3-pip >/dev/null \
    && pip install --quiet --break-system-packages --no-index /wheels/*.whl \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*
COPY examples/cluster_check.py /
ENV FERRY_ADDRESS=unix:/run/ferry/ferryd.sock
CMD ["python3", "/cluster_check.py"]

FROM ${BASE} AS runtime
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
       libgloo0 libgrpc++1.51 libhwy1 libprometheus-cpp-core1.0 libspdlog1.10 libssl3 libxxhash0 \
       >/dev/null \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin ferry \
    && install -d -o ferry -g ferry /run/ferry /var/lib/ferry
COPY --from=build /out/bin/ /usr/local/bin/
USER 10001:10001
ENV FERRY_SOCKET=/run/ferry/ferryd.sock FERRY_SOCKET_GROUP=10001
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["ferry", "health"]
CMD ["ferryd"]

FROM runtime AS nccl
COPY --from=build /out/nccl/ /opt/nccl/
ENV FERRY_NCCL_LIBRARY=/opt/nccl/libnccl.so.2 \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS daemon
