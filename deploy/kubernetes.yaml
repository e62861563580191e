# Three replicas of one node's worth. docs/deploying.md says what to change.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lathe
spec:
  replicas: 3
  serviceName: lathe
  podManagementPolicy: Parallel # replicas start together; an update still replaces one at a time
  selector:
    matchLabels: {app: lathe}
  template:
    metadata:
      labels: {app: lathe}
    spec:
      terminationGracePeriodSeconds: 330 # more than preStop and --shutdown-timeout
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lathe
          image: lathe:0
          args: [zai-org/GLM-5.3, --tensor-parallel-size=8, --shutdown-timeout=5m, --log-format=json]
          env:
            - name: VLLM_API_KEY # without it, the container does not start
              valueFrom:
                secretKeyRef: {name: lathe, key: VLLM_API_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lathe, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "16", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe: # allows two hours for a first download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 1440
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # routers learn that the pod is going before its port closes
              sleep: {seconds: 10}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory # for NCCL
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache # each replica keeps its download across restarts
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti} # one revision of GLM-5.3 takes about 700 GiB
---
apiVersion: v1
kind: Service
metadata:
  name: lathe
spec:
  selector: {app: lathe}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lathe
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lathe}
