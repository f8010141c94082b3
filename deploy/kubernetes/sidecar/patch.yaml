apiVersion: batch/v1
kind: Job
metadata:
  name: cluster-check
  namespace: tensorferry
  # etcd/component finds the Jobs that have a daemon by this label.
  labels: {app.kubernetes.io/component: sidecar}
spec:
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorferry
        app.kubernetes.io/component: sidecar
    spec:
      affinity: null
      initContainers:
        - name: ferryd
          image: tensorferry
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          command:
            - ferryd
            - --listen=[$(POD_IP)]:7070
            - --metrics=[$(POD_IP)]:7071
            - --join=$(JOIN)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          envFrom:
            - configMapRef: {name: ferry-flags}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 7071}
          # The trainer starts once this has passed.
          startupProbe:
            {exec: {command: [ferry, health]}, periodSeconds: 1, failureThreshold: 60, timeoutSeconds: 5}
          livenessProbe:
            {exec: {command: [ferry, health, --alive]}, failureThreshold: 6, timeoutSeconds: 10}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ferry}
            - {name: token, mountPath: /run/secrets/ferry, readOnly: true}
      volumes:
        - {name: socket, hostPath: null, emptyDir: {}}
        - {name: token, secret: {secretName: ferry-token}}
