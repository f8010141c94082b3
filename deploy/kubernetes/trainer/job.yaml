apiVersion: batch/v1
kind: Job
metadata:
  name: cluster-check
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        # The daemon's --socket_group.
        supplementalGroups: [10001]
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaces: [tensorferry]
              labelSelector: {matchLabels: {app.kubernetes.io/component: node}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {batch.kubernetes.io/job-name: cluster-check}}
      containers:
        - name: trainer
          image: tensorferry-trainer
          imagePullPolicy: IfNotPresent
          env:
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ferry, readOnly: true}
      volumes:
        - {name: socket, hostPath: {path: /run/ferry, type: Directory}}
