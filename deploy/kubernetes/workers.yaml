# A pod for each GPU. There is no `replicas`, so that applying this does not undo any scaling.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-worker
spec:
  selector:
    matchLabels: { app: batchwell-worker }
  strategy:
    # A cluster with no spare GPU could never start the new pod first.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: batchwell-worker }
    spec:
      # On SIGTERM a worker finishes what its models have begun. A stream gets 15 s, and the
      # worker waits up to 20 s for Redis. Raise this if one chunk can take longer.
      terminationGracePeriodSeconds: 60
      # So that the worker is not process 1, which must reap a crashed predictor's children.
      shareProcessNamespace: true
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true }
      containers:
        - name: worker
          image: batchwell
          # Each pod sees its one card as the first, so all of them share the queue gpu0.
          command: [celery, -A, tasks, worker, -Q, gpu0]
          env:
            - name: BATCHWELL_REDIS_URL
              valueFrom:
                secretKeyRef: { name: batchwell, key: redis-url }
            # A pod that has no card then fails, where it would have run on its CPU.
            - { name: BATCHWELL_DEVICE, value: "cuda:0" }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          # This paces a rollout. It must not be a liveness probe, as it fails while Redis is away.
          readinessProbe:
            exec:
              command: [batchwell, ready, gpu0]
            periodSeconds: 15
            timeoutSeconds: 10
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      volumes:
        - name: models
          configMap: { name: batchwell-models }
        # Each new pod downloads its models. A shared volume here saves that.
        - name: cache
          emptyDir: {}
        # By a file here, a restarted worker knows at once that the work it held is free.
        - name: tmp
          emptyDir: {}
