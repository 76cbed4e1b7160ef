# Two replicas that can be restarted without dropping a request. First make the key:
#   kubectl create secret generic jaxllm --from-literal=api-key=KEY
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxllm
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: jaxllm}
  template:
    metadata:
      labels: {app: jaxllm}
    spec:
      terminationGracePeriodSeconds: 140  # more than the delay and the timeout together
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: jaxllm
          image: jaxllm:cpu  # as you have pushed it
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --shutdown-delay=10, --shutdown-timeout=120]
          env:
            - name: JAXLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxllm, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "2", memory: 4Gi}  # with jaxllm:cuda, add nvidia.com/gpu: 1
          startupProbe:  # the port opens once the model has been loaded and compiled
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxllm
spec:
  selector: {app: jaxllm}
  ports:
    - {port: 8000, targetPort: http}
