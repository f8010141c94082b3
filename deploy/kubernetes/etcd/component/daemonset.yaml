apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
spec:
  template:
    spec:
      containers:
        - name: ferryd
          volumeMounts:
            - {name: etcd, mountPath: /run/secrets/ferry-etcd, readOnly: true}
      volumes:
        - {name: etcd, secret: {secretName: ferry-etcd}}
