# The Service keeps its address while the pod comes and goes.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: tensorferry, app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
# A StatefulSet, so that two never run at once. It holds no tensors, and needs no disk.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  replicas: 1
  # With a new token or release before the others, it would refuse them all.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: tensorferry
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ferryd
          image: tensorferry
          imagePullPolicy: IfNotPresent
          command:
            - ferryd
            - --node_name=coordinator
            - --listen=[$(POD_IP)]:7070
            - --metrics=[$(POD_IP)]:7071
            - --gpus=none
            - --threads=1
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          envFrom:
            - configMapRef: {name: ferry-flags}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 7071}
          readinessProbe: {exec: {command: [ferry, health]}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe:
            {exec: {command: [ferry, health, --alive]}, failureThreshold: 6, timeoutSeconds: 10}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ferry}
            - {name: token, mountPath: /run/secrets/ferry, readOnly: true}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: token, secret: {secretName: ferry-token}}
