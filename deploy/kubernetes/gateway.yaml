apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: batchwell-gateway }
  template:
    metadata:
      labels: { app: batchwell-gateway }
    spec:
      # The pause below, and then up to 25 s for the requests that are under way.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      containers:
        - name: gateway
          image: batchwell
          # For files and batches, add --files with a store that the gateways share.
          command: [batchwell, serve, --host, 0.0.0.0]
          env:
            - name: BATCHWELL_REDIS_URL
              valueFrom:
                secretKeyRef: { name: batchwell, key: redis-url }
            - name: BATCHWELL_API_KEY
              valueFrom:
                secretKeyRef: { name: batchwell, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          # Not /v2/health/ready, which fails while no worker is up. The gateway must still be
          # reached then, as its metrics are what starts the first worker.
          readinessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The Service goes on sending requests for a moment after a pod is told to stop.
            preStop:
              exec:
                command: [sleep, "5"]
---
apiVersion: v1
kind: Service
metadata:
  name: batchwell
  labels: { app: batchwell-gateway }
spec:
  selector: { app: batchwell-gateway }
  ports:
    - { name: http, port: 8000, targetPort: http }
