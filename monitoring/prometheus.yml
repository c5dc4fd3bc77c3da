global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts go by this name.
  - job_name: hone
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # With --api-key, and without --public-metrics:
    # authorization: {credentials_file: hone.key}
