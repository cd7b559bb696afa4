# A fleet on one machine, with its dashboard. docs/deploying.md says how to start it.
name: batchline

x-role: &role
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    BATCHLINE_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379
  depends_on:
    redis: {condition: service_healthy}
  restart: unless-stopped
  stop_grace_period: 45s  # Above --drain-timeout.
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck: &health
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8002/v2/health/ready')"]
    interval: 10s
    start_period: 10m

x-worker: &worker
  <<: *role
  command: [worker, /models]
  volumes:
    - type: bind
      source: ${MODELS:-../cli/starter}
      target: /models
      read_only: true

services:
  redis:
    image: redis:7.4
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it to letters and digits}
      - --appendonly
      - "yes"
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it to letters and digits}
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 5m
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped

  gateway:
    <<: *role
    command: [gateway]
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1}:8000:8000
      - ${GATEWAY_ADDRESS:-127.0.0.1}:8001:8001
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')"]

  # It advertises its container's host name, which Docker resolves for the others.
  coordinator:
    <<: *role
    command: [coordinator]

  worker:
    <<: *worker
    deploy: {replicas: 2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile.cuda}
    networks:
      default: {aliases: [worker]}  # The name that Prometheus looks up.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it, for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/batchline.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  redis:
  prometheus:
  grafana:
