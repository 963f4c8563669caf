# Before applying this, push the image, name it below, and make the secret:
#   kubectl create secret generic conformative --from-literal=api-key="$(openssl rand -hex 32)"
# For gated models, add --from-literal=hf-token="$HF_TOKEN".
apiVersion: v1
kind: Service
metadata:
  name: conformative
spec:
  selector: { app: conformative }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# A StatefulSet gives each replica its own cache, so any storage class will do.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: conformative
spec:
  serviceName: conformative
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: conformative }
  template:
    metadata:
      labels: { app: conformative }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150 # Running requests get 120 s.
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 0
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: registry.example.com/conformative:0.1.0
          args: [allenai/OLMo-2-1124-7B-Instruct, --max-model-len=2048]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: conformative, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: conformative, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: 4, memory: 32Gi }
            limits: { nvidia.com/gpu: 1 }
          startupProbe: # An hour, since the first start downloads the weights.
            httpGet: &health { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe: { httpGet: *health, periodSeconds: 5, timeoutSeconds: 5 }
          livenessProbe: { httpGet: *health, periodSeconds: 20, timeoutSeconds: 10 }
          lifecycle:
            preStop: # Lets the Service drop this pod before it refuses new requests.
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /home/vllm/.cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: conformative
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: conformative }
