# Prometheus reads the gateways' metrics, and KEDA scales the workers on them, from none and back.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: batchwell
spec:
  selector:
    matchLabels: { app: batchwell-gateway }
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: { name: batchwell, key: api-key }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: batchwell-worker
spec:
  scaleTargetRef: { name: batchwell-worker }
  minReplicaCount: 0
  maxReplicaCount: 8
  # The last worker stops once every query below has been 0 for this many seconds.
  cooldownPeriod: 600
  # Every gateway reports the whole cluster, so the first two take the `max` before the sum.
  triggers:
    # A worker for every 20 chunks or requests that wait in Redis.
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring:9090
        query: sum(max by (queue) (batchwell_queue_depth))
        threshold: "20"
    # Workers that keep up leave nothing waiting. This holds them at about 70% busy.
    - type: prometheus
      name: busy
      metadata:
        serverAddress: *prometheus
        query: sum(max by (worker) (max_over_time(batchwell_model_busy_ratio[1m])))
        threshold: "0.7"
    # With no worker up, the gateway refuses a request and queues nothing. This is 1 if it has
    # lately. A counter's first sample is already above 0, so a new counter counts too.
    - type: prometheus
      name: refused
      metadata:
        serverAddress: *prometheus
        query: >-
          group(
          batchwell_gateway_requests_total{status="503", route!~".*/ready"}
          unless batchwell_gateway_requests_total == batchwell_gateway_requests_total offset 2m
          )
        threshold: "1"
