# Three replicas of one node's worth. docs/deploying.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lathe
spec:
  replicas: 3
  progressDeadlineSeconds: 7200 # as long as the startup probe allows
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there are no spare GPUs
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
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lathe
          image: lathe:0
          args: [zai-org/GLM-5.3, --tensor-parallel-size=8, --shutdown-timeout=5m, --log-format=json]
          envFrom:
            - secretRef: {name: lathe, optional: true} # VLLM_API_KEY and HF_TOKEN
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
        - name: cache # a persistent volume saves each new pod the download
          emptyDir: {}
        - name: shared-memory # for NCCL
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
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
