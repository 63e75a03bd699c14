# The full checkpoint on one node of eight H200s. It passes a schema check, and has not run on a cluster.
#
#   docker build -t YOUR_REGISTRY/flashjax . && docker push YOUR_REGISTRY/flashjax   # Set `image` to it.
#   kubectl create secret generic flashjax --from-literal=api-key="$(openssl rand -hex 32)"
#   kubectl apply -f examples/operations/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: flashjax
data:
  serve.yaml: |
    model: deepseek-ai/DeepSeek-V4.1-Flash
    host: 0.0.0.0
    port: 8000
    tensor-parallel-size: 8
    log-format: json
    step-timeout: 120
    shutdown-timeout: 570
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flashjax
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 600Gi # The checkpoint's 510 GB, and compiled code.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flashjax
spec:
  replicas: 1
  strategy:
    type: Recreate # The old pod has the GPUs and the volume.
  progressDeadlineSeconds: 14400
  selector:
    matchLabels:
      app: flashjax
  template:
    metadata:
      labels:
        app: flashjax
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600 # Over the pause below and shutdown-timeout together.
      containers:
        - name: flashjax
          image: flashjax
          args: [serve, --config, /etc/flashjax/serve.yaml]
          env:
            - name: FLASHJAX_API_KEY
              valueFrom:
                secretKeyRef: {name: flashjax, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits:
              nvidia.com/gpu: 8
          # /live answers throughout the download and the compile, so this covers only the imports.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            # The Service stops sending requests during this pause. SIGTERM then drains the rest.
            preStop:
              exec:
                command: [sleep, "15"]
          volumeMounts:
            - {name: config, mountPath: /etc/flashjax}
            - {name: data, mountPath: /models, subPath: models}
            - {name: data, mountPath: /cache, subPath: cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: flashjax}
        - name: data
          persistentVolumeClaim: {claimName: flashjax}
        - name: shm # For NCCL.
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: flashjax
spec:
  selector:
    app: flashjax
  ports:
    - {name: http, port: 8000, targetPort: http}
