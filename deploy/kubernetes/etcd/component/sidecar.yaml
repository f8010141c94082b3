apiVersion: batch/v1
kind: Job
metadata:
  name: cluster-check
spec:
  template:
    spec:
      initContainers:
        - name: ferryd
          volumeMounts:
            - {name: etcd, mountPath: /run/secrets/ferry-etcd, readOnly: true}
      volumes:
        - {name: etcd, secret: {secretName: ferry-etcd}}
