# For exemplars, start Prometheus with --enable-feature=exemplar-storage.
global:
  scrape_interval: 15s
rule_files:
  - rules.yml
scrape_configs:
  # The collector's health, and the applications' metrics rebuilt from their spans.
  - job_name: lanescope-collector
    # authorization: { credentials_file: /path/to/token }
    static_configs:
      - targets: ["127.0.0.1:4318"]
  # A proxy that stays up has counts of its own requests.
  # - job_name: lanescope-proxy
  #   static_configs:
  #     - targets: ["127.0.0.1:8787"]
  # An application's own registry also counts the requests whose spans were not sampled.
  # If you scrape it, run the collector with --no-span-metrics, or never sum across jobs.
  # - job_name: my-app
  #   static_configs:
  #     - targets: ["127.0.0.1:8000"]
