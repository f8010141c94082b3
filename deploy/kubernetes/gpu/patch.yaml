apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
  namespace: tensorferry
spec:
  template:
    spec:
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ferryd
          image: tensorferry-nccl
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a container's 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
