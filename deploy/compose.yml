# --insecure holds only inside this network: every port is published on loopback.
x-lanescope: &lanescope
  build: { context: .., dockerfile: deploy/Dockerfile }
  volumes: [store:/data]
  restart: unless-stopped

services:
  collector:
    <<: *lanescope
    command: serve --no-ui --host 0.0.0.0 --insecure --retention 30d
    environment:
      LANESCOPE_TOKEN: ${LANESCOPE_TOKEN:?choose a token}
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    stop_grace_period: 30s
  dashboard:
    <<: *lanescope
    command: dashboard --host 0.0.0.0 --insecure
    environment:
      LANESCOPE_PASSWORD: ${LANESCOPE_PASSWORD:?choose a password}
    ports: ["127.0.0.1:8501:8501"]
    depends_on: [collector]
  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus, --enable-feature=exemplar-storage]
    configs:
      - { source: prometheus, target: /etc/prometheus/prometheus.yml }
    volumes: [../dashboard/prometheus/rules.yml:/etc/prometheus/rules.yml:ro, prometheus:/prometheus]
  grafana:
    image: grafana/grafana:12.1.1
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      LANESCOPE_URL: http://127.0.0.1:8501
      GF_SECURITY_ADMIN_PASSWORD: ${LANESCOPE_PASSWORD}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ../dashboard/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../dashboard/grafana/dashboards:/var/lib/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

configs:
  prometheus:
    content: |
      global: { scrape_interval: 15s }
      rule_files: [rules.yml]
      scrape_configs:
        - job_name: lanescope-collector
          authorization: { credentials: "${LANESCOPE_TOKEN}" }
          static_configs: [{ targets: ["collector:4318"] }]

volumes:
  store:
  prometheus:
