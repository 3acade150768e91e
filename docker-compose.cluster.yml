# Two SGLang workers on two GPUs behind SGLang's router, sharing KV: see docs/scaling.md.
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up
name: ragcache-cluster

x-shared: &shared
  RAGCACHE_SHARED_STORE: ${RAGCACHE_SHARED_STORE:-file:///shared/kv}

x-worker: &worker
  extends: { file: docker-compose.gpu.yml, service: sglang }
  environment:
    <<: *shared
    RAGCACHE_SHARED_BUDGET: ${RAGCACHE_SHARED_BUDGET:-200GiB}
    # For an s3:// store. Those that are not set are left out.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_REGION:
    AWS_ENDPOINT:

services:
  app:
    environment:
      <<: *shared
      RAGCACHE_BACKEND: http://router:30000
      RAGCACHE_BACKEND_API_KEY: ${RAGCACHE_BACKEND_API_KEY:-}
      RAGCACHE_MODEL: ${RAGCACHE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    depends_on:
      router:
        condition: service_healthy

  router:
    build:
      context: .
      dockerfile: Dockerfile.sglang
    command:
      - python3
      - -m
      - sglang_router.launch_router
      - --host=0.0.0.0
      - --port=30000
      - --prometheus-host=127.0.0.1
      - --policy=round_robin
      - --worker-urls
      - http://worker-0:30000
      - http://worker-1:30000
      - --api-key=${RAGCACHE_BACKEND_API_KEY:?set RAGCACHE_BACKEND_API_KEY in .env to a long random string}
    depends_on:
      worker-0:
        condition: service_healthy
      worker-1:
        condition: service_healthy
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:30000/readiness')"]
      interval: 10s
      start_period: 5m
    restart: unless-stopped

  worker-0:
    <<: *worker
    volumes: [kv-0:/kv, shared:/shared]
    deploy:
      resources:
        reservations:
          devices: !override
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  worker-1:
    <<: *worker
    volumes: [kv-1:/kv, shared:/shared]
    deploy:
      resources:
        reservations:
          devices: !override
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }

volumes:
  kv-0:
  kv-1:
  shared:
  sglang-models:
