# Adds SGLang on an NVIDIA GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# A project of its own, since a knowledge base belongs to one model.
name: ragcache-gpu

services:
  app:
    environment:
      RAGCACHE_BACKEND: http://sglang:30000
      RAGCACHE_BACKEND_API_KEY: ${RAGCACHE_BACKEND_API_KEY:-}
      RAGCACHE_MODEL: &model ${RAGCACHE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    depends_on:
      sglang:
        condition: service_healthy

  sglang:
    build:
      context: .
      dockerfile: Dockerfile.sglang
    command:
      - python3
      - -m
      - sglang.launch_server
      - --model-path
      - *model
      - --host=0.0.0.0
      - --port=30000
      - --radix-cache-backend=ragcache
      - --api-key=${RAGCACHE_BACKEND_API_KEY:-}
    environment:
      RAGCACHE_KV_DIR: /kv
      RAGCACHE_MEMORY_BUDGET: ${RAGCACHE_MEMORY_BUDGET:-}
      RAGCACHE_DISK_BUDGET: ${RAGCACHE_DISK_BUDGET:-}
      HF_HOME: /models
      HF_TOKEN: ${HF_TOKEN:-}
      HF_HUB_DISABLE_TELEMETRY: "1"
      DO_NOT_TRACK: "1"
      SGLANG_HOST_IP: 127.0.0.1 # or it asks a public address which its own is
    volumes:
      - kv:/kv
      - sglang-models:/models
    ipc: host
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
    healthcheck: # /health would generate a token each time
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:30000/ready')"]
      interval: 10s
      start_period: 60m
    restart: unless-stopped

volumes:
  kv:
  sglang-models:
