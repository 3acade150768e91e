# Qdrant and the app on a CPU, with the sample documents: see docs/docker.md.
name: ragcache

services:
  app:
    build: .
    ports:
      - 127.0.0.1:${RAGCACHE_PORT:-8000}:8000
    environment:
      RAGCACHE_QDRANT: http://qdrant:6333
      RAGCACHE_API_KEY: ${RAGCACHE_API_KEY:-} # left empty, the first start makes one and logs it
      RAGCACHE_MODEL: ${RAGCACHE_MODEL:-}
      RAGCACHE_MEMORY_BUDGET: ${RAGCACHE_MEMORY_BUDGET:-}
      RAGCACHE_DISK_BUDGET: ${RAGCACHE_DISK_BUDGET:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - data:/data
      - models:/models
    networks: [default, private]
    depends_on:
      qdrant:
        condition: service_healthy
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 150s # running requests get 120 s
    restart: unless-stopped

  qdrant:
    image: qdrant/qdrant:v1.20.2
    environment:
      QDRANT__TELEMETRY_DISABLED: "true"
      QDRANT__SERVICE__ENABLE_CORS: "false"
    volumes:
      - qdrant:/qdrant/storage
    networks: [private]
    healthcheck: # the image has no curl
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/6333 && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && head -n1 <&3 | grep -q ' 200 '"]
      interval: 5s
      start_period: 2m
    restart: unless-stopped

networks:
  private: # the host has no address on it, so not even its other users can reach Qdrant
    internal: true
    driver_opts:
      com.docker.network.bridge.inhibit_ipv4: "true"

volumes:
  data:
  models:
  qdrant:
