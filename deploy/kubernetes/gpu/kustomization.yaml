# The DaemonSet on nodes with NVIDIA GPUs. The daemon sees them all through the image's
# NVIDIA_VISIBLE_DEVICES, and requests none, since trainers could then not have them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [../daemonset]
patches:
  - path: patch.yaml
