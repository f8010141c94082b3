# The DaemonSet, whose daemons elect their coordinator through your etcd. Set etcd's address in
# component/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources: [../daemonset]
components: [component]
