apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: tensorferry
      app.kubernetes.io/component: node
  # A restart ends the node's groups, so its moment is the operator's choice.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the host's folders for root.
        - name: own-folders
          image: tensorferry
          imagePullPolicy: IfNotPresent
          command: [chown, "10001:10001", /run/ferry, /var/lib/ferry]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/ferry}
            - {name: state, mountPath: /var/lib/ferry}
      containers:
        - name: ferryd
          image: tensorferry
          imagePullPolicy: IfNotPresent
          command:
            - ferryd
            - --node_name=$(NODE_NAME)
            - --listen=[$(POD_IP)]:7070
            - --metrics=[$(POD_IP)]:7071
            - --join=$(JOIN)
            - --state_dir=/var/lib/ferry
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          envFrom:
            - configMapRef: {name: ferry-flags}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 7071}
          readinessProbe: {exec: {command: [ferry, health]}, timeoutSeconds: 5}
          livenessProbe:
            {exec: {command: [ferry, health, --alive]}, failureThreshold: 6, timeoutSeconds: 10}
          # The node's tensors count against this, and may take half of it.
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/ferry}
            - {name: state, mountPath: /var/lib/ferry}
            - {name: token, mountPath: /run/secrets/ferry, readOnly: true}
      volumes:
        - {name: socket, hostPath: {path: /run/ferry, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/ferry, type: DirectoryOrCreate}}
        - {name: token, secret: {secretName: ferry-token}}
