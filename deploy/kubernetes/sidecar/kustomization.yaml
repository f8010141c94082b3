# The trainer's job with a daemon in each pod, for clusters that allow no hostPath. The daemon, and
# any weights that it holds, end with the pod. It needs Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [../base, ../trainer]
patches:
  - path: patch.yaml
