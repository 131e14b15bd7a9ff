# Serves the image that an artifact's Dockerfile builds. Set `image`, and first create the key:
#   kubectl create secret generic model --from-literal=api-key=KEY
# For the cpu target, ask for cpu in place of nvidia.com/gpu, and for memory that also holds the weights and the cache.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 1
  strategy:
    rollingUpdate: # needs no spare GPU
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app: model
  template:
    metadata:
      labels:
        app: model
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35 # open requests get 25 s after SIGTERM
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: qrun
          image: registry.example.com/model:TAG
          args: ["--host", "0.0.0.0", "--port", "8000", "--served-model-name", "model"]
          env:
            - name: QRUN_API_KEY
              valueFrom:
                secretKeyRef:
                  name: model
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          startupProbe: # /health answers once the self-test has passed
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 15
            timeoutSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector:
    app: model
  ports:
    - name: http
      port: 80
      targetPort: http
