# Set REDIS_PASSWORD, FLOWER_PASSWORD, and BATCHWELL_API_KEY for the gateway: see docs/deploying.md.
#   docker compose up                          two GPUs
#   docker compose up gpu0 flower gateway      one GPU
#   docker compose up cpu flower gateway       no GPU
name: batchwell

x-redis-url: &redis-url
  BATCHWELL_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env, with letters and digits only}@redis:6379/0

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis: { condition: service_healthy }

x-worker: &worker
  <<: *service
  hostname: compose
  stop_grace_period: 60s
  volumes:
    - model-cache:/cache
    - ${MODELS_FOLDER:-./examples/models}:/models:ro
  environment:
    <<: *redis-url
    # Each container is given one card, and sees it as the first.
    BATCHWELL_DEVICE: cuda:0

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 10m

services:
  redis:
    image: redis:7.4
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    healthcheck:
      test: ["CMD", "redis-cli", "-e", "ping"]
      interval: 2s
      retries: 60
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis-data:/data"]

  gpu0:
    <<: *worker
    command: celery -A tasks worker -Q gpu0
    healthcheck: { <<: *health, test: ["CMD", "batchwell", "ready", "gpu0"] }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  gpu1:
    <<: *worker
    command: celery -A tasks worker -Q gpu1
    healthcheck: { <<: *health, test: ["CMD", "batchwell", "ready", "gpu1"] }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]

  cpu:
    <<: *worker
    profiles: [cpu]
    command: celery -A tasks worker -Q cpu
    environment: *redis-url
    healthcheck: { <<: *health, test: ["CMD", "batchwell", "ready", "cpu"] }

  flower:
    <<: *service
    command: celery -A tasks flower
    environment:
      <<: *redis-url
      # Every interface of the container. The host publishes it on loopback alone.
      FLOWER_ADDRESS: 0.0.0.0
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:5555:5555"]

  gateway:
    <<: *service
    # It will not start on this address without a key.
    command: batchwell serve --host 0.0.0.0 --files /files
    volumes: ["files:/files"]
    stop_grace_period: 30s
    environment:
      <<: *redis-url
      BATCHWELL_API_KEY: ${BATCHWELL_API_KEY:-}
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')
    ports: ["127.0.0.1:8000:8000"]

volumes:
  files:
  model-cache:
  redis-data:
