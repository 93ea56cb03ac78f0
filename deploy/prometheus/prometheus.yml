# For a server on this machine. The alerts and the dashboard look for the job's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: headrace
    static_configs:
      - targets: ["127.0.0.1:30000"]
