# A job of two ranks on the DaemonSet's daemons.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [job.yaml]
