# One daemon on each node, shared by the pods there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [../base, daemonset.yaml]
