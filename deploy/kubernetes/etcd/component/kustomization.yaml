# Replaces the coordinator's pod and Service with an election through etcd, in daemonset, gpu or
# sidecar. The daemons wait for the Secret ferry-etcd; docs/deploying.md has the command for it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: ferry-flags
    namespace: tensorferry
    behavior: merge
    literals:
      # Edit this line: etcd://HOST:PORT[,HOST:PORT...]/CLUSTER
      - JOIN=etcd://etcd.example:2379/main
      - FERRY_ETCD_CA=/run/secrets/ferry-etcd/ca.crt
      - FERRY_ETCD_CERT=/run/secrets/ferry-etcd/tls.crt
      - FERRY_ETCD_KEY=/run/secrets/ferry-etcd/tls.key
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: coordinator, namespace: tensorferry}
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: coordinator, namespace: tensorferry}
  # A target that matches nothing is skipped, so each form gets only its own patch.
  - path: daemonset.yaml
    target: {kind: DaemonSet, name: ferryd}
  - path: sidecar.yaml
    target: {kind: Job, labelSelector: app.kubernetes.io/component=sidecar}
