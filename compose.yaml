# Set TOOLWAY_API_KEY and the LLM_* variables, in the shell or in .env, then: docker compose up --build --wait
name: toolway

services:
  gateway:
    build: .
    ports:
      - "${TOOLWAY_HOST:-127.0.0.1}:${TOOLWAY_PORT:-8000}:8000" # plain HTTP, so only for a proxy on this machine
    environment:
      TOOLWAY_API_KEY: ${TOOLWAY_API_KEY:?make the admin key with openssl rand -hex 32}
      LLM_BASE_URL: ${LLM_BASE_URL:-}
      LLM_API_KEY: ${LLM_API_KEY:-}
      LLM_MODEL: ${LLM_MODEL:-}
      LLM_CONTEXT_TOKENS: ${LLM_CONTEXT_TOKENS:-}
      TOOLWAY_REDIS_URL: redis://redis:6379
      TOOLWAY_QDRANT_URL: http://qdrant:6333
      TOOLWAY_LEDGER_URL: postgresql://toolway@postgres:5432/toolway
    volumes:
      - data:/app/.toolway
      - ${TOOLWAY_KNOWLEDGE:-knowledge}:/app/knowledge:ro
    networks: [default, stores]
    extra_hosts: ["host.docker.internal:host-gateway"] # for a model on the host
    depends_on:
      redis: {condition: service_healthy}
      qdrant: {condition: service_healthy}
      postgres: {condition: service_healthy}
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s # running turns have 30 s to finish
    restart: unless-stopped

  redis:
    image: redis:8
    command: redis-server --appendonly yes --appendfsync always
    volumes:
      - redis:/data
    networks: [stores]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  qdrant:
    image: qdrant/qdrant:v1.20.3
    environment:
      QDRANT__TELEMETRY_DISABLED: "true"
    volumes:
      - qdrant:/qdrant/storage
    networks: [stores]
    healthcheck:
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/6333"] # the image has no HTTP client
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: toolway
      POSTGRES_HOST_AUTH_METHOD: trust # like the other stores, it is reached only over the internal network
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [stores]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "toolway"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

networks:
  stores:
    internal: true

volumes:
  data:
  knowledge:
  redis:
  qdrant:
  postgres:
