global:
  scrape_interval: 5s

scrape_configs:
  - job_name: conformative
    authorization:
      credentials_file: /etc/prometheus/key
    static_configs:
      - targets: ["server:8000"]
