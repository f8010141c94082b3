apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ferryd
spec:
  podSelector:
    matchLabels: &daemons {app.kubernetes.io/name: tensorferry}
  policyTypes: [Ingress]
  ingress:
    # Gloo and NCCL listen on ports that the kernel picks. NCCL admits anyone who gets there.
    - from:
        - podSelector: {matchLabels: *daemons}
      ports:
        - {protocol: TCP, port: 1024, endPort: 65535}
    # Remote clients, which need the token too.
    - from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {tensorferry/client: "true"}}
      ports:
        - {protocol: TCP, port: 7070}
    - from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      ports:
        - {protocol: TCP, port: 7071}
