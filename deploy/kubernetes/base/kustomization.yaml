# What every form needs: the coordinator, the token, the daemons' flags and their network policy.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [namespace.yaml, coordinator.yaml, network-policy.yaml]
secretGenerator:
  - name: ferry-token
    files: [token]
configMapGenerator:
  - name: ferry-flags
    literals:
      # The nodes' --join. Not FERRY_JOIN, which the coordinator would read too.
      - JOIN=coordinator:7070
      - FERRY_TOKEN_FILE=/run/secrets/ferry/token
      - FERRY_LOG_FORMAT=json
      # The token encrypts all traffic but NCCL's. True gives that up, and allows RDMA.
      - FERRY_TRUSTED_NETWORK=false
